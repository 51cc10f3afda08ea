"""The code inside a rank. It writes the rank's file, and takes control messages on a handler's thread.

`session` owns its life in the process. Hooks run on the script's own threads, so docs/safety.md applies to all of it.
"""
