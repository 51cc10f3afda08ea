"""The facts that rules build on: an index of the snapshot, who waits for whom, and where ranks disagree."""
