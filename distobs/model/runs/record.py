"""The record of a run, as it is stored. Add fields with defaults; never rename or retype one.

Times since 1970 are by the clock of the node that wrote the record. All others are in seconds.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct, field

from distobs.model.findings import Finding

FORMAT = "distobs run record"
VERSION = 1
WRITE_SECONDS = 30.0
LIVE_STATES = ("starting", "running")

# With these limits, and those on texts where the record is written, it stays under MAX_BYTES.
MAX_BYTES = 1_000_000
MAX_ATTEMPTS = 64  # the oldest are merged
MAX_POINTS = 256  # neighbours are merged
MAX_FINDINGS = 64
MAX_HOSTS = 4096
MAX_CULPRITS = 256
MAX_LINES = 8  # of each part


class Traits(Struct, kw_only=True, omit_defaults=True):
    """What was seen of how the script works, which the advice depends on."""

    on_device: bool = False  # training is split by a GPU's times
    loader_workers: int | None = None
    reductions_per_step: float = 0.0  # backward passes in which DDP reduced the gradients
    checkpoints: int = 0  # steps after which something was saved
    savers: list[str] = []  # such as `torch.save`
    saved_by_one: bool = False  # other ranks saved nothing
    evaluations: int = 0
    evaluated_by_one: bool = False
    compiles: int = 0
    recompiles: int = 0
    blind: list[str] = []  # sources that were off on some rank


class Attempt(Struct, kw_only=True, omit_defaults=True):
    """From one launch or restart until the next. Its time begins where that of the one before it ends."""

    key: str  # by which an aggregator that replaces another knows the attempt
    started: float  # since 1970
    state: str
    world_size: int
    count: int = 1  # how many attempts have been merged into this one
    seconds: dict[str, float] = {}  # by part; only the first attempt has start-up, and the others `restart`
    steps: int = 0  # all that it made, as with the next three
    samples: int | None = None
    tokens: int | None = None
    flops: float | None = None
    repeated_steps: int = 0  # those of its steps that an earlier attempt had made too
    lost_steps: int = 0  # those that it found to have been lost, whether or not it has made them again
    saved_step: int = 0  # its steps at its last checkpoint
    first_step: int | None = None  # the optimizer's own count before its first step
    first_weights: float | None = None  # a fingerprint
    traits: Traits = field(default_factory=Traits)

    @property
    def flops_per_rank(self) -> float | None:
        return None if self.flops is None else self.flops / max(1, self.world_size)


class Point(Struct, kw_only=True, omit_defaults=True):
    """The steps since the point before. An attempt's first step is in none."""

    at: float  # since the run began
    step: int  # as the trainer counts it, so it falls at a restart that loses work
    steps: int
    seconds: dict[str, float]  # that they took, by STEP_PARTS
    samples: int | None = None
    tokens: int | None = None
    loss: float | None = None  # the mean over ranks and readings; None also where it was not finite
    cpu_wait: float | None = None  # of `seconds`, a rank's mean wait for a free CPU; None if the kernel does not say


class Line(Struct, kw_only=True, omit_defaults=True):
    """A line at which sampled stacks were found."""

    file: str
    line: int
    function: str = ""
    text: str = ""
    share: float = 0.0  # of its part's samples
    samples: int = 0
    inside: str = ""  # the library's function that it had called, as `save_checkpoint (deepspeed/runtime/engine.py)`
    worker: bool = False  # in a DataLoader's worker; its share is of the workers' samples


class Mfu(Struct, kw_only=True):
    """What is needed, beside an attempt's FLOPs, to estimate the model's use of its devices."""

    peak_flops: float  # a second, of one device
    method: str  # a sentence on how the FLOPs were counted, and where the peak comes from


class PastFinding(Struct, kw_only=True, omit_defaults=True):
    """A finding, with its lists and texts cut short."""

    finding: Finding
    at: float  # when it first began, since the run began
    times: int = 1  # how often it came
    seconds: float = 0.0  # how long it lasted in all


class Culprit(Struct, kw_only=True, omit_defaults=True):
    """How often findings of one kind and cause have named a host. One about the whole job names none."""

    host: str
    kind: str
    cause: str | None = None
    times: int = 1
    critical: bool = False


class RunRecord(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    writer: str = ""  # the release of distobs
    run_id: str
    state: str  # one of JOB_STATES
    started: float  # since 1970
    updated: float  # since 1970; a live run's record is written every WRITE_SECONDS
    world_size: int
    attempts: list[Attempt] = []
    traits: Traits = field(default_factory=Traits)  # of all attempts together
    mfu: Mfu | None = None
    culprits: list[Culprit] = []
    findings: list[PastFinding] = []
    host_count: int = 0
    hosts: list[str] = []  # of all attempts
    command: list[str] = []  # rank 0's, masked
    versions: dict[str, str] = {}  # of Python, torch and NCCL, with settings such as the default dtype
    variables: dict[str, str] = {}  # rank 0's, masked; only those that may bear on speed
    lines: dict[str, list[Line]] = {}  # by part, the most frequent first
    history: list[Point] = []
    ray_job: str | None = None  # of which the run is one group
    restarts: int = 0  # also those of which only a launcher or a scheduler knows; see `restarts_of`


def restarts_after(ended: Sequence[Attempt]) -> int:
    """Of attempts that another has followed. What follows one that has finished is a further stage, and no restart."""
    return sum(attempt.count - 1 if attempt.state == "finished" else attempt.count for attempt in ended)


def restarts_of(record: RunRecord) -> int:
    """An earlier release's record has only its attempts to tell by."""
    return max(record.restarts, restarts_after(record.attempts[:-1]))
