"""Ranks that a framework keeps alive: what an exception in a call, and an end from outside, mean for the job."""
