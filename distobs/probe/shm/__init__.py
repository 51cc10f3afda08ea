"""Writes the rank's file in shared memory."""
