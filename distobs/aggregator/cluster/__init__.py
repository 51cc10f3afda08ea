"""The job's nodes: who they are (roster), the way to each (links), and asking many at once (fanout)."""
