"""Ranks whose process a framework keeps alive and calls into: when they are idle, and what their calls raise."""
