"""Steps and their phases."""
