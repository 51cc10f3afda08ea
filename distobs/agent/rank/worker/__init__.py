"""A rank that a framework keeps alive and calls into."""
