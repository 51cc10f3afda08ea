"""The `distobs` command: `commands` has the subcommands, and the modules here are what they share.

It runs in the main thread, and keeps no state between calls.
"""
