"""Inside a rank: what is needed, beyond the phases of a step, to account for all of its time."""
