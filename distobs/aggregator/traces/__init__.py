"""The whole job's traces: chooses steps and ranks, and makes each step's root span. It runs on the event loop."""
