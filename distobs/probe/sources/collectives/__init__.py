"""Collectives, sends and receives, and the waits for them. Its hooks run on any thread that issues an operation."""
