"""A rank's steps as spans, made from its ring when they are asked for. Only the slowest steps are kept beyond it."""
