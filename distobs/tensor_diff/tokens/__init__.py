"""Compares runs that put the same tokens into other batches or steps."""
