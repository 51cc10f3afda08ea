"""What crosses a border between two processes, declared once for both sides. It holds no state of a job.

A rank imports `layout`, `slots`, `records`, `control` and what those import, so they use only the standard library.
"""
