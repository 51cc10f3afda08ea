"""From the clues of one attempt to its finding, with the kinds, causes and advice of the rules. Pure functions."""
