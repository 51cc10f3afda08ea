"""What a rank trains on: its samples, tokens and FLOPs, and how they and its losses add up to the job's."""
