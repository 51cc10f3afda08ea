"""What a live capture may ask for. The aggregator checks it for a clear refusal, and each rank for its own safety."""

from __future__ import annotations

import re
from typing import Any

MAX_STEPS = 1000
MAX_PATTERNS = 16
MAX_PATTERN = 200
OPEN_STATES = ("waiting", "capturing", "writing")


def check(wish: dict[str, Any]) -> None:
    """Raises ValueError."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", wish["name"], re.ASCII):
        raise ValueError("a capture's name has up to 100 letters, digits, underscores, and inner dots or dashes")
    if not 1 <= wish["steps"] <= MAX_STEPS:
        raise ValueError(f"steps must be from 1 to {MAX_STEPS}")
    if wish["at"] is not None and not 1 <= wish["at"] < 1 << 32:
        raise ValueError("at must be a step's number; the first is 1")
    if not 1 <= len(wish["modules"]) <= MAX_PATTERNS or not all(0 < len(p) <= MAX_PATTERN for p in wish["modules"]):
        raise ValueError(f"modules takes 1 to {MAX_PATTERNS} patterns of 1 to {MAX_PATTERN} characters")
