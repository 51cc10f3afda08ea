"""A rank's steps as spans."""
