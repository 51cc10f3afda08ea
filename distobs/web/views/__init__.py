"""Turns a job's evidence into what templates draw: trees, lanes, maps and charts. No I/O, so any thread may call."""
