"""One rank, as its agent reads it."""
