"""Rules for a job that still takes steps."""
