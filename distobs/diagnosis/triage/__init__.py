"""Decides from the digests alone whether the details of ranks are worth fetching, and whose."""
