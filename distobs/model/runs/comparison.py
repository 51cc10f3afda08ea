"""What `distobs report --against` adds to a report. The JSON has both at its top level, so no names may clash."""

from __future__ import annotations

from msgspec import Struct

from distobs.model.runs.record import Line

VERDICTS = ("slower", "faster", "same", "unknown")


class PartChange(Struct, kw_only=True):
    """A part of the step that differs beyond the noise. Times are for as much work as one of the other run's steps."""

    cause: str  # one of STEP_PARTS
    seconds_per_step: float  # `after` less `before`
    before: float
    after: float
    where: list[Line] = []  # this run's lines that grew, the most first


class Difference(Struct, kw_only=True):
    """Something in which the set-ups differ. A side is None where it is not set."""

    kind: str  # world_size, batch, version, hosts, command or variable
    name: str  # for people: `world size`, `torch`, `OMP_NUM_THREADS`
    before: str | None
    after: str | None


class Comparison(Struct, kw_only=True):
    against: str  # the other run's id
    verdict: str  # one of VERDICTS
    summary: str
    compared_per: str = "step"  # or `sample` or `token`, where the steps differ in size
    changes: list[PartChange] = []  # the largest first
    differences: list[Difference] = []
    remarks: list[str] = []  # what else changed much, or limits the comparison; none bears on the verdict
