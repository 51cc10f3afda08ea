"""The process of an agent or of `distobs serve`: it wires the node, the job and the server together, and ends them.

All runs on one event loop. Only the console and the log write from threads of their own.
"""
