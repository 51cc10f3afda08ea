"""The part of a node's agent that reads its ranks, from their files and from outside their processes.

`RankTracker` owns the ranks, and `Node` answers for them. All of it runs on the agent's event loop.
"""
