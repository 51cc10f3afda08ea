"""Where one rank's time has gone since its process began. Bundles store it by position: add fields at the end."""

from __future__ import annotations

from operator import attrgetter

from msgspec import Struct

from distobs.model.runs.record import Line, Traits


class Ledger(Struct, array_like=True, gc=False):
    """In seconds. The fields of OWN_PARTS add up to the age of the process."""

    # The rank's `uptime` where this ends, or if it is gone, its ending's `age`. A delta brings those, and no ledger.
    clock: float
    launch: float  # from its launcher's start to its own
    imports: float
    rendezvous: float
    setup: float
    compute: float
    wait: float  # for other ranks, whatever those were doing
    input: float
    compile: float
    checkpoint: float
    evaluation: float
    evaluation_wait: float  # for other ranks, between an evaluation's start and the next step
    gc: float
    script: float
    exit: float
    unseen: float
    now_in: str  # the field that is growing
    on_device: bool
    steps: int
    stepped: float  # from the first step's end to the latest one's
    saved_step: int
    first_step: int | None
    cpu_wait: float = 0.0  # its training thread was ready to run and had no CPU; this is within the other fields
    idle: float = 0.0  # a worker's time between calls, from its first step on


OWN_PARTS = (
    "imports", "rendezvous", "setup", "compute", "wait", "input", "compile", "checkpoint", "evaluation",
    "evaluation_wait", "gc", "script", "exit", "unseen", "idle",
)  # fmt: skip
own_seconds = attrgetter(*OWN_PARTS)
LARGEST_AMOUNT = 1e10  # of seconds, steps or anything else that is counted here


class RankWays(Struct, omit_defaults=True):
    """What is asked of a few ranks now and then: where their time goes, and how they work."""

    traits: Traits
    lines: dict[str, list[Line]] = {}  # by part
    command: list[str] = []  # its parent's, masked, if multiprocessing has started it
