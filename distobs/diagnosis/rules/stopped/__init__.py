"""Rules for a job that stands still or has ended. Most read who waits for whom."""
