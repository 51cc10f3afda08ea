"""Captures of modules from a running job, which a control action starts and the rank's `dumper` slot reports."""
