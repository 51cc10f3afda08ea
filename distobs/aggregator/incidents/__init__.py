"""Incident bundles: their format, gathering one from the live job, and finding one in what people pass on.

Gathering runs on the event loop. What reads or writes files blocks, and is for a thread or a command.
"""
