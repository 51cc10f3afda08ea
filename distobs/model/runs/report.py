"""The report of a run: what `distobs report --json` and `/api/v1/report` give."""

from __future__ import annotations

from msgspec import Struct

from distobs.model.findings import Finding
from distobs.model.runs.record import Line, Point

VERSION = 1


class Bottleneck(Struct, kw_only=True):
    """A steady cost that no rank is to blame for."""

    cause: str  # input, communication, checkpoint, evaluation, compile, gc or script
    seconds: float
    share: float  # of the wall time
    most_saved: float  # the seconds that the advice could save at best
    summary: str
    where: list[Line] = []
    advice: str = ""


class Report(Struct, kw_only=True):
    version: int = VERSION
    run_id: str
    state: str  # one of JOB_STATES, or `lost` if the record says that it runs and is no longer written
    world_size: int
    started: float  # since 1970
    attempts: int
    restarts: int = 0  # an attempt that follows a finished one is a further stage, and none
    wall_seconds: float
    steps: int  # without those that were done again, as with samples and tokens
    repeated_steps: int = 0
    samples: int | None = None
    tokens: int | None = None
    # These three, and `mfu`, are over all the time but start-up, restarts and shutting down.
    step_seconds: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    goodput: float | None = None  # None if steps were not watched
    mfu: float | None = None
    mfu_method: str | None = None
    seconds: dict[str, float] = {}  # by category
    parts: dict[str, dict[str, float]] = {}  # of the categories that have several
    bottlenecks: list[Bottleneck] = []  # the largest first
    findings: list[Finding] = []
    notes: list[str] = []  # what could not be seen
    host_count: int = 0
    hosts: list[str] = []
    command: list[str] = []
    versions: dict[str, str] = {}
    variables: dict[str, str] = {}
    lines: dict[str, list[Line]] = {}  # by part
    history: list[Point] = []
