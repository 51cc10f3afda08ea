"""Which details are worth fetching."""
