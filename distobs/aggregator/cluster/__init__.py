"""The job's nodes, and how they are asked."""
