"""The whole job's traces."""
