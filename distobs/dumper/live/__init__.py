"""Captures from a running job."""
