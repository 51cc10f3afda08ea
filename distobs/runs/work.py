"""How much a job has trained on, from its ranks' states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distobs.model.runs.record import Mfu
from distobs.model.snapshot import RankState


class JobWork(NamedTuple):
    """Of the current attempt. What is not known is None."""

    steps: int = 0  # when the counts were taken
    samples: int | None = None  # each once, however many ranks see it
    tokens: int | None = None
    flops: float | None = None  # of all ranks together
    mfu: Mfu | None = None
    loss: float | None = None  # of the latest step, as a trainer would log it


def job_work(states: Sequence[RankState], world_size: int) -> JobWork:
    losses = [float(state.loss) for state in states if state.loss is not None]
    return JobWork(
        steps=max((state.steps for state in states), default=0),
        samples=sum(state.samples for state in states) or None if len(states) == world_size else None,
        loss=sum(losses) / len(losses) if losses else None,
    )
