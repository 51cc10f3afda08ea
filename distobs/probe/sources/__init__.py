"""The kinds of evidence that a rank records."""
