"""One file for each subcommand. All load at each start, so each imports what is slow to load inside its function."""
