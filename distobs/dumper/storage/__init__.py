"""From a value to its file."""
