"""Whether a step's loss is the sum of its passes' losses, or their mean: whether the script has divided them."""

from __future__ import annotations

import math
import sys
from types import FrameType

from distobs.probe.attachment import attachment
from distobs.probe.sources.work.graphs import Divisor

_MOST_FRAMES = 16


def is_under_trainer() -> bool:
    """Hugging Face's Trainer logs the sum of what it calls backward on, however that was divided."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == "training_step" and frame.f_code.co_filename.endswith("transformers/trainer.py"):
            return True
        frame = frame.f_back
    return False


def is_divided(first: list[Divisor], last: list[Divisor], passes: int, samples: int, tokens: int) -> bool:
    """From the divisors of a step's first and last loss, and the step's counts.

    A mean over one batch ends in a division too, so the divisor must be one that belongs to the whole step.
    """
    ranks = attachment.identity["world_size"] if attachment.identity else 1
    for one, other in zip(first, last, strict=False):
        if one.value is None or other.value is None:
            # One count on the device for all passes; or this torch does not show the divisor.
            if one.tensor is other.tensor:
                return True
        elif one.value == other.value:
            is_count = any(math.isclose(one.value, count, rel_tol=1e-3) for count in (passes, samples))
            if is_count or tokens / passes < one.value <= tokens * ranks:  # its tokens, with or without padding
                return True
    return False
