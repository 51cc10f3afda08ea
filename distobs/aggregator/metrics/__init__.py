"""The whole job's metrics."""
