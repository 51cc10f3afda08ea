"""This machine: its folders, processes, files and sockets. Both ranks and agents use it.

Ranks import `runtime`, `procfs`, `launchers` and `agent_starter`, which therefore need only the standard library.
"""
