"""Reads dumps, and compares them."""
