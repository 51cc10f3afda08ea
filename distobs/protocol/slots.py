"""The documents that a rank keeps up to date in its file: `recorder.publish` writes one, `RankFile.slot` reads it.

To add a slot, declare its document and its `Slot` here, and put it last in `ALL`.
"""

from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

from distobs.protocol.compile_report import CompileReport
from distobs.protocol.learning import RawData, RawLosses, RawUpdates
from distobs.protocol.learning import RawNonFinite as RawNonFinite
from distobs.protocol.shapes import Bounds, Count, Int64, RawError, RawFrame, Seconds

Document = TypeVar("Document")


class Slot(Generic[Document]):
    """A slot's name, the bytes that it holds with its header, and the type of its document."""

    def __init__(self, name: str, shape: type[Document], kib: int) -> None:
        self.name = name
        self.shape = shape
        self.size = 1024 * kib


class RawModel(TypedDict):
    """See `snapshot.Model`."""

    signature: str
    replica_group: str | None
    reduces_gradients: bool
    drifts_by_design: bool
    reduces_weights: bool
    steps_locally: bool
    frames: list[RawFrame]


class RayGroup(TypedDict):
    """What a Ray worker is part of. Rank 0's word counts for its group."""

    job: str  # Ray's own ids, for a job that has no hub to name it
    name: str  # the actor's class, the task's function, or the name of the Train run or Tune trial
    key: str  # the same in every attempt of the group, and in no other group
    is_final: bool  # else Ray may yet tell the process more


class IdentityFacts(TypedDict, total=False):
    """What a rank adds to its identity as it runs."""

    blind: list[str]  # the sources that are off
    failures: dict[str, str]  # why, for those that were not turned off by a setting
    absent: dict[str, str]  # why its torch lacks a feature
    setup: dict[str, str]  # versions and settings that should be the same on every rank
    capturing: bool  # a CUDA graph
    cuda_core: str  # the file to which CUDA would dump its core, with `*` for the time; empty if it would not
    model: RawModel
    timeouts: dict[str, Seconds]  # by group
    ray: RayGroup


class RankIdentity(IdentityFacts):
    rank: int
    world_size: int
    local_rank: int | None
    all_local: bool  # the launcher says that the whole job is on this node
    confirmed: bool  # it has entered a process group
    lone: bool  # nothing gave it a rank
    process: str  # this, `launcher` and `parent` are keys of `runtime.process_key`, or empty
    launcher: str
    parent: str  # the nearest ancestor that is a rank
    restart: str  # torchrun's count
    store: str
    job: str | None  # the scheduler's name for it
    job_key: str  # tells two jobs apart
    run_socket: str
    started_at: float


class _EndingDetails(TypedDict, total=False):
    error: RawError
    code: int
    exit_frames: list[RawFrame]
    called_exit: bool
    orderly: bool
    detached: bool
    waits: bool  # it has ended but for its wait for the agent, whose container would end with it


class RawEnding(_EndingDetails):
    """See `snapshot.Ending`."""

    at: float


class _MarkDetails(TypedDict, total=False):
    counts: dict[str, tuple[int, int]]
    weights: tuple[float, float] | None
    gradients: tuple[float, float] | None
    hyperparameters: dict[str, float]
    balances: dict[str, Int64]


class RawMark(_MarkDetails):
    """See `snapshot.Mark`."""

    step: int


class _RecompileReason(TypedDict, total=False):
    reason: str


class RawRecompiles(_RecompileReason):
    """See `snapshot.Recompiles`."""

    frame: RawFrame
    count: int
    seconds: float
    gave_up: bool
    first_step: int
    last_step: int
    at: float
    frames: list[RawFrame]


class _DeviceName(TypedDict, total=False):
    name: str


class DeviceMemory(_DeviceName):
    uuid: str
    total: int
    cuda_allocated_bytes: int


class RawDeviceState(TypedDict):
    """See `snapshot.DeviceState`."""

    busy: bool | None
    progress_at: float  # `busy` holds until the training thread moves on from this moment
    changed_at: float
    error: str


class RawDeviceWindow(NamedTuple):
    """See `device_times.DeviceWindow`."""

    step: Count
    ended: Count
    wait: Count
    work: tuple[Count, Count, Count, Count, Count]
    busy: tuple[Count, Count, Count, Count, Count]
    gc: Count
    compile: Count


class CopiedFamily(NamedTuple):
    """A metric of the script's prometheus_client registry."""

    name: str
    kind: str
    help: str
    samples: list[tuple[str, dict[str, Any], str]]  # name, the labels as its collector gave them, and the value as text


# Parts of `model/runs/parts.py`, and what a library does outside the phases: `saving` a checkpoint, waiting for the
# `gathering` of its state, or `computing`.
Activity = Literal[
    "imports", "setup", "compute", "communication", "input", "compile", "checkpoint", "evaluation", "gc", "script",
    "saving", "gathering", "computing",
]  # fmt: skip
RawSite = list[RawFrame]  # the user's innermost line, and then the library's function that it is in, if any


class RawSample(NamedTuple):
    number: Count
    activity: Activity
    site: RawSite


class _Sites(TypedDict, total=False):
    evaluation: RawSite
    checkpoint: RawSite


class RawAsideSites(_Sites):
    """Where evaluations and checkpoints are called. Either may be too short to be sampled."""

    savers: list[str]


class FrontendRequest(TypedDict):
    """What the script has asked of `start_debug_server`."""

    port: int
    worker_port: int
    fetch_timeout: float
    dump_dir: str | None
    dump_interval: float
    dumps: list[str]
    own_dumps: list[str]  # those that the script's own handlers make
    socket: str | None  # where those handlers are served
    routes: list[str]
    links: list[tuple[str, str]]  # path and label


class KnobRow(NamedTuple):
    name: str
    kind: str | None  # the name of its type; None if it has been set but not read
    value: bool | int | float | str
    source: str
    problem: str


class KnobTable(TypedDict):
    rows: list[KnobRow]
    left_out: Count


class ChangeOutcome(NamedTuple):
    id: str
    outcome: str  # applied, missed or overdue
    step: Count
    trouble: str


class DumpCounts(TypedDict):
    dumps: Count
    bytes: Count
    errors: Count


class DumperStatus(DumpCounts):
    enabled: bool
    folder: str | None
    step: Count
    dropped: Count
    queued: int
    stopped: str | None


CaptureState = Literal["waiting", "capturing", "writing", "cancelled", "failed", "done"]


class CaptureStatus(DumpCounts):
    name: str
    folder: str
    state: CaptureState
    first_step: Count | None
    steps: Count
    steps_done: Count
    trouble: str
    not_called: Count
    not_called_names: list[str]


class DumpersReport(TypedDict):
    port: int | None  # 0: the script wants the routes, on no port of its own
    own: DumperStatus | None  # the script's dumper, if it uses one
    captures: list[CaptureStatus]


Precision = Literal["16-bit", "tf32", "float32"]


class RawWorkload(TypedDict):
    """See `work.Workload`."""

    replicas: Count | None
    context: Count
    sums_losses: bool  # the script has divided them, so a step's loss is their sum and not their mean
    has_attention: bool
    has_frozen: bool
    precision: Precision
    peak_flops: Annotated[float, Bounds(1, 1e21)] | None


IDENTITY = Slot("identity", RankIdentity, kib=48)
ENDING = Slot("ending", RawEnding, kib=32)
FAILURE = Slot("failure", RawError, kib=8)  # the last exception that left a pass, or a worker's call
MARKS = Slot("marks", list[RawMark], kib=32)
NON_FINITE = Slot("non_finite", RawNonFinite, kib=8)
RECOMPILES = Slot("compile", list[RawRecompiles], kib=32)
DEVICE = Slot("device", DeviceMemory, kib=2)
REGISTRY = Slot("registry", list[CopiedFamily], kib=128)
FRONTEND = Slot("frontend", FrontendRequest, kib=16)
COMPILE_REPORT = Slot("compile_report", CompileReport, kib=64)
KNOBS = Slot("knobs", KnobTable, kib=32)
CONTROL = Slot("control", list[ChangeOutcome], kib=8)
DUMPER = Slot("dumper", DumpersReport, kib=16)
DEVICE_STATE = Slot("device_state", RawDeviceState, kib=4)
DEVICE_WINDOWS = Slot("device_windows", list[RawDeviceWindow], kib=2)
UPDATES = Slot("updates", RawUpdates, kib=8)
DATA = Slot("data", RawData, kib=8)
LOSSES = Slot("losses", RawLosses, kib=16)
SAMPLES = Slot("samples", list[RawSample], kib=5)
ASIDE_SITES = Slot("aside_sites", RawAsideSites, kib=3)
WORKLOAD = Slot("workload", RawWorkload, kib=1)
SUSPENDED = Slot("suspended", list[RawFrame], kib=4)  # where a worker's only call waits in an `await`

# In the order in which they lie in the file.
ALL: tuple[Slot[Any], ...] = (
    IDENTITY, ENDING, FAILURE, MARKS, NON_FINITE, RECOMPILES, DEVICE, REGISTRY, FRONTEND, COMPILE_REPORT, KNOBS,
    CONTROL, DUMPER, DEVICE_STATE, DEVICE_WINDOWS, UPDATES, DATA, LOSSES, SAMPLES, ASIDE_SITES, WORKLOAD,
    SUSPENDED,
)  # fmt: skip
