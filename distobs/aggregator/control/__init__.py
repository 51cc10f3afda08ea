"""Changes to a running job."""
