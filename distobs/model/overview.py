"""The job at a glance: what `/api/v1/overview` gives, and what the overview page and `distobs top` show."""

from __future__ import annotations

from msgspec import Struct

from distobs.model.findings import Diagnosis
from distobs.model.ranks import Runs

NAMED = "!"
FAILED = "x"
STOPPED = "s"
SILENT = "?"
WAITING = "w"
ENDED = "e"
IDLE = "i"
RUNNING = "."
SEEN = "o"
# The most informative first. A rank that a finding names is NAMED, whatever else is true of it.
STATE_NAMES = {
    NAMED: "named by a finding",
    FAILED: "failed",
    STOPPED: "stopped",
    SILENT: "no report",
    WAITING: "waiting",
    ENDED: "ended",
    IDLE: "idle",  # a worker between calls
    RUNNING: "running",
    SEEN: "not named",  # seen only from outside, or in a dump
}
PHASE_NAMES = {"wait": "waiting for peers"}


class NodeStates(Struct):
    host: str  # empty for the ranks that have never reported
    ranks: Runs
    states: str  # a key of STATE_NAMES for each rank, in the order of `ranks`


class ProgressPoint(Struct):
    """The steps that ended since the point before."""

    age: float
    step: int
    step_seconds: float  # of the median rank
    samples_per_second: float | None  # trained on, by all ranks together
    loss: str | None  # of a step, the ranks' mean; text, as JSON has no NaN
    tokens_per_second: float | None = None
    mfu: float | None = None
    attempt: int = 0
    # The slowest of those steps, if it was much slower than is typical, on the rank where it took longest.
    slowest_step: int | None = None
    slowest_seconds: float | None = None

    @property
    def peak_seconds(self) -> float:
        return max(self.step_seconds, self.slowest_seconds or 0.0)


class Throughput(Struct):
    """Over the last minute of steps, with the evaluations and checkpoints between them."""

    seconds: float
    samples_per_second: float | None
    tokens_per_second: float | None
    mfu: float | None
    mfu_method: str = ""


class Caveat(Struct):
    """A reason not to take what is shown for the present."""

    kind: str  # ended or stale
    text: str


class Overview(Struct, kw_only=True):
    diagnosis: Diagnosis
    caveats: list[Caveat] = []
    partial: bool = False  # only one node's ranks
    nodes: list[NodeStates] = []
    uptime: float | None = None
    steps: tuple[int, int] | None = None  # the fewest and the most that a rank has completed
    step_age: float | None = None  # since any rank last completed one
    recent: list[ProgressPoint] = []  # oldest first
    throughput: Throughput | None = None
    phase_shares: dict[str, float] = {}  # of recent steps, in the order of a step; they add up to 1
