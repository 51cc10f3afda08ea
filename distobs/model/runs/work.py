"""What one rank has trained on, and how that adds up. Both are stored by position: add fields at the end."""

from __future__ import annotations

from msgspec import Struct


class Work(Struct, array_like=True, gc=False):
    """Totals at the end of a step. What is not known is 0."""

    steps: int
    samples: int
    tokens: int = 0
    flops: float = 0.0  # this rank's own share
    loss: str | None = None  # of the latest step whose passes are all known; text, as JSON has no NaN


class Workload(Struct, array_like=True, gc=False):
    """What seldom changes."""

    # The job's data-parallel replicas, if other ranks see this one's samples. 0 if none does; None if not known.
    replicas: int | None = 0
    context: int = 1  # ranks that each have a part of the same sequences
    has_attention: bool = False  # among the FLOPs
    has_frozen: bool = False  # weights
    precision: str = "16-bit"  # of its matrix products; else tf32 or float32
    device: str = ""  # the GPU's name
    peak_flops: float | None = None  # DISTOBS_PEAK_FLOPS
