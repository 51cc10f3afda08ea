"""What a live capture may ask for. The aggregator checks it for a clear refusal, and each rank for its own safety."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # every start of the command line imports this module
    from distobs.protocol.control import CaptureRequest

MAX_STEPS = 1000
MAX_PATTERNS = 16
MAX_PATTERN = 200
OPEN_STATES = ("waiting", "capturing", "writing")


def check(request: CaptureRequest) -> None:
    """Raises ValueError."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", request["name"], re.ASCII):
        raise ValueError("a capture's name has up to 100 letters, digits, underscores, and inner dots or dashes")
    if not 1 <= request["steps"] <= MAX_STEPS:
        raise ValueError(f"steps must be from 1 to {MAX_STEPS}")
    if request["at"] is not None and not 1 <= request["at"] < 1 << 32:
        raise ValueError("at must be a step's number; the first is 1")
    patterns = request["modules"]
    if not 1 <= len(patterns) <= MAX_PATTERNS or not all(0 < len(pattern) <= MAX_PATTERN for pattern in patterns):
        raise ValueError(f"modules takes 1 to {MAX_PATTERNS} patterns of 1 to {MAX_PATTERN} characters")
