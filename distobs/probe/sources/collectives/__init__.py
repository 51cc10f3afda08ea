"""Collectives, sends and receives, and the waits for them."""
