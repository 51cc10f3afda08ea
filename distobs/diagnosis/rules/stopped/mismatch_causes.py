"""SHIM"""

from distobs.diagnosis.analysis.source_lines import is_outside_loop

__all__ = ["is_outside_loop"]
