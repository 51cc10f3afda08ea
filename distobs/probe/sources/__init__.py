"""The kinds of evidence that a rank records. Each is a `base.Source`, with one line in `source_list.py`.

A source owns its hooks into torch or Python, which run on whichever thread calls the hooked function.
"""
