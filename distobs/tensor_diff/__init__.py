"""Reads dumps and compares them, for `distobs diff` and `distobs dump show`. One thread does all of it.

`runs` lists records, `matching` pairs them, `compare` joins shards and measures, and `report` makes the document.
"""
