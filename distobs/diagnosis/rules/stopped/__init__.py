"""Rules that explain why a job has stopped."""
