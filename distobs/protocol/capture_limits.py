"""What a live capture may ask for. The aggregator checks it for a clear refusal, and each rank for its own safety."""

from __future__ import annotations

import re
from typing import Any

from distobs.protocol.control import CaptureRequest

MAX_STEPS = 1000
MAX_PATTERNS = 16
MAX_PATTERN = 200
OPEN_STATES = ("waiting", "capturing", "writing")


def check(request: CaptureRequest | dict[str, Any]) -> None:  # SHIM: the dict
    """Raises ValueError."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", request["name"], re.ASCII):
        raise ValueError("a capture's name has up to 100 letters, digits, underscores, and inner dots or dashes")
    if not 1 <= request["steps"] <= MAX_STEPS:
        raise ValueError(f"steps must be from 1 to {MAX_STEPS}")
    if request["at"] is not None and not 1 <= request["at"] < 1 << 32:
        raise ValueError("at must be a step's number; the first is 1")
    if not 1 <= len(request["modules"]) <= MAX_PATTERNS or not all(
        0 < len(p) <= MAX_PATTERN for p in request["modules"]
    ):
        raise ValueError(f"modules takes 1 to {MAX_PATTERNS} patterns of 1 to {MAX_PATTERN} characters")
