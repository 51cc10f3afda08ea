"""A node's metrics."""
