"""A rank's steps as spans, made from its ring when they are asked for. Nothing here keeps state."""
