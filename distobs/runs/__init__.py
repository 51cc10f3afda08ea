"""Runs as a whole: their records on disk, and the reports and comparisons that are made from those."""
