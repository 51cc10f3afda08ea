"""What is known about a job at one moment: the input of the rules, and the content of a bundle.

Bundles store these structures by field name. Add fields with defaults; never rename or retype one.
Every time here is an interval measured on the rank's own node, or an age at the moment of reading.
Those that a large job has for every rank are in no cycle, and are hidden from the garbage collector (`gc=False`).
"""

from __future__ import annotations

from msgspec import Struct, field

from distobs.model.device_times import DeviceWindow
from distobs.model.findings import Finding
from distobs.model.frames.frame import Frame as Frame
from distobs.model.frames.frame import Frames as Frames
from distobs.model.gpu_health import GpuHealth
from distobs.model.learning import Learning
from distobs.model.learning import NonFinite as NonFinite
from distobs.model.ranks import Runs
from distobs.model.runs.ledger import Ledger
from distobs.model.runs.work import Work, Workload
from distobs.model.scale import policy_for

GIL_HELD_SECONDS = 2.0  # the probe's thread asks for the GIL twice a second


class Error(Struct, frozen=True, omit_defaults=True):
    type: str
    message: str = ""
    frames: Frames = ()
    causes: tuple[str, ...] = ()  # the chained exceptions, as `Type: message`
    step: int = 0
    raised_in: str = ""  # as `DataLoader worker process 0`, if torch has only passed it on from there
    unused: tuple[str, ...] = ()  # the parameters that DDP says got no gradient
    cause_frames: tuple[Frames, ...] = ()  # for each of `causes`, the line that raised it, if that is known

    def __str__(self) -> str:
        first_line = self.message.strip().partition("\n")[0]
        return f"{self.type}: {first_line[:300]}" if first_line else self.type


class Call(Struct, frozen=True, omit_defaults=True):
    """One place that issues one kind of operation on one channel."""

    op: str
    channel: str
    peer: int | None = None  # the root, source or destination
    frames: Frames = ()
    via: str = ""  # DDP, FSDP, join, ... when torch issued it on the script's behalf
    api: str = ""  # the function that the script called, if its name is not `op`
    handling: Error | None = None  # the exception in flight at the first call
    reduction: str = ""  # SUM, MAX, ...; known where Python issues it

    @property
    def is_transfer(self) -> bool:
        return self.op in ("send", "recv")


class Op(Struct, frozen=True, array_like=True, gc=False):
    call: int  # key of RankDetail.calls
    seq: int  # its number on the channel, from 1
    step: int  # steps completed before it
    batch: int = 0  # training batches drawn before it
    elements: int = -1  # the count that must agree across ranks; -1 if none must
    dtype: str = ""
    shape: str = ""
    epochs: int = 0  # times that the training loader had run out
    background: bool = False  # issued by another thread than the one that trains
    on_device: bool = False
    reached: bool | None = None  # whether the device has got as far as this operation
    age: float = 0.0


class Splits(Struct, array_like=True, gc=False):
    """The elements that one all-to-all sends to each member of its group, and expects from each."""

    channel: str
    seq: int
    sends: list[int]
    receives: list[int]


class Channel(Struct, omit_defaults=True, gc=False):
    """An ordered stream of operations: a group's collectives, one direction of a pair, or a group's creation."""

    group: str
    kind: str  # collective, send, recv or create
    issued: int = 0
    checksum: int = field(default=0, name="fold")  # a running checksum of what must agree across ranks
    peer: int | None = None
    tag: int = 0


class Group(Struct, omit_defaults=True, gc=False):
    members: Runs
    label: str = ""
    prior: int = 0  # operations issued before the probe started
    frames: Frames = ()  # where it was created; in details only
    timeout: float | None = None  # after which the back end gives up on an operation


class Mark(Struct, omit_defaults=True, gc=False):
    """A sampled step. Ranks choose the same steps without talking to each other."""

    step: int
    counts: dict[str, tuple[int, int]] = {}  # channel: (issued, checksum)
    weights: tuple[float, float] | None = None  # a signed projection of the sampled values, and their size
    gradients: tuple[float, float] | None = None
    hyperparameters: dict[str, float] = {}
    balances: dict[str, int] = {}  # by channel, checksums of all-to-all splits; a group's sum to 0 if those fit


class Model(Struct, omit_defaults=True, gc=False):
    signature: str = ""  # equal on ranks whose parameters have the same shapes
    replica_group: str | None = None  # the group of its DDP wrapper
    reduces_gradients: bool = False  # it all-reduces as much as it trains, in every step
    reduces_weights: bool = False  # it has all-reduced the weights themselves, as local SGD does
    drifts_by_design: bool = False  # it uses join(), or torch's own local SGD
    frames: Frames = ()  # where the optimizer steps
    steps_locally: bool = False  # it has told DDP not to reduce the gradients of whole steps, as with no_sync()


class Recompiles(Struct, omit_defaults=True):
    frame: Frame
    count: int
    seconds: float
    reason: str = ""
    gave_up: bool = False
    first_step: int = 0
    last_step: int = 0
    age: float = 0.0
    frames: Frames = ()  # the caller


class Window(Struct, array_like=True, gc=False):
    """Where the time of some whole steps went."""

    steps: int
    seconds: float
    wait: float
    input: float = 0.0
    gc: float = 0.0
    compile: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    optimizer: float = 0.0
    paused: float = 0.0  # by how much a few long steps, such as those with a checkpoint, exceeded the typical one
    pauses: int = 0  # how many those were
    forwards: float = 0.0  # passes of the model
    samples: float = 0.0
    runnable: float = 0.0  # the training thread was ready to run, and had no CPU
    throttled: float = 0.0  # its cgroup had used up its quota of CPU
    evaluating: float = 0.0  # the part of `forward` that is evaluation
    saving: float = 0.0  # checkpoints, outside the phases
    idle: float = 0.0  # a worker's time between calls


class Past(Struct, omit_defaults=True, gc=False):
    """The run's own pace, to compare its recent windows with."""

    usual: Window  # the one at the lower quartile of the earlier windows
    lately: Window | None = None  # the median one of the last minutes, in a run that has lasted far longer


class Joining(Struct, omit_defaults=True, gc=False):
    """What a rank that is in `init_process_group` has been told."""

    store: str
    world_size: int
    connected: bool | None = None  # to that store
    launcher_store: str = ""  # the one that its launcher hosts, if any
    launched: int | None = None  # how many ranks its launcher has started in all
    # For each process of its node that claims this rank: its id, and the rank that its launcher gave it.
    claimants: list[tuple[int, int | None]] = []


class Writing(Struct, array_like=True, gc=False):
    """The bytes that go to files and pipes."""

    thread: float  # a second, lately, from the one that trains
    process: float  # the same from all threads
    since_step: float = 0.0  # from that thread since about its last step, beyond what it writes while it steps


class Memory(Struct, omit_defaults=True, gc=False):
    samples: list[tuple[float, float]]  # (age, bytes), oldest first, taken while the rank was stepping
    free_bytes: float | None = field(default=None, name="room")  # left below the limit
    limit: str = ""  # cgroup, machine or device

    @property
    def latest_bytes(self) -> float:
        return self.samples[-1][1]


class Ending(Struct, omit_defaults=True):
    """How a rank ended, or is ending."""

    gone: bool = True
    code: int | None = None
    signal: str | None = None
    error: Error | None = None
    exit_frames: Frames = ()  # where it called exit, or crashed in native code
    called_exit: bool = False
    orderly: bool = False  # the interpreter reached its exit handlers
    detached: bool = False  # distobs.stop()
    out_of_memory: bool = False  # the kernel's count of such kills rose
    watchdog_said: str = ""  # why torch's watchdog aborted it, if that could be read from its log
    alone: bool = False  # the other ranks of its node were untouched at that moment
    age: float = 0.0
    # Of a worker that was ended from outside. If it was idle, `code` is 0, and this has the real signal or status.
    dismissed_by: str = ""
    mid_call: bool = False
    cuda_core: str = ""  # of a rank that aborted with CUDA's core dumps on: where the file is, if a kernel failed


class WorkerState(Struct, frozen=True, omit_defaults=True):
    """Of a rank that a framework keeps alive and calls into, such as an actor."""

    between_calls: bool = False
    error: Error | None = None  # has left its latest call, and it has not trained since


class DeviceState(Struct, omit_defaults=True, gc=False):
    """What the probe's events show of a rank's GPU."""

    busy: bool | None = None  # it has work left; known only while the training thread stands still
    unchanged_for: float = 0.0  # how long it has had none, or has not got past the same point
    error: str = ""  # a sticky CUDA error, in the driver's words


class RankState(Struct, omit_defaults=True, gc=False):
    """The digest of a rank that its agent sends every second."""

    rank: int
    host: str = ""
    node: str = ""
    pid: int = 0
    uptime: float = 0.0
    membership: str = "alone"
    blind: list[str] = []  # sources that are off
    source_failures: dict[str, str] = {}  # why, for those of them that were not turned off by a setting
    stopped_for: float = 0.0
    ending: Ending | None = None
    steps: int = 0
    step_mode: str = "forward"
    step_seconds: float | None = None  # typical
    step_age: float | None = None
    batch: int = 0
    epochs: int = 0
    samples: int = 0
    loss: str | None = None  # text, as JSON has no NaN
    phase: str = "other"
    phase_seconds: dict[str, float] = {}
    idle: float = 0.0  # since the training thread last did anything that the probe sees, or a call began or ended
    waiting: tuple[str, int] | None = None  # the (channel, seq) that it is blocked on
    channels: dict[str, Channel] = {}
    groups: dict[str, Group] = {}
    windows: list[Window] = []
    rss: int | None = None
    memory: list[Memory] = []
    model: Model | None = None
    marks: list[Mark] = []
    non_finite: NonFinite | None = None
    learning: Learning | None = None
    recompiles: list[Recompiles] = []
    setup: dict[str, str] = {}  # versions and settings that should be the same on every rank
    from_recorder: bool = False  # its channels and operations are those of torch's flight recorder
    device: DeviceState | None = None
    device_windows: list[DeviceWindow] = []
    issues_on_device: bool = False  # its steps have operations on a device, which its host does not wait for
    gpu: GpuHealth | None = None
    past: Past | None = None
    joining: Joining | None = None
    forward_age: float | None = None  # since a forward pass last began or ended
    writing: Writing | None = None  # only while it takes no steps
    inspected: bool = False  # it was running until py-spy paused it
    prefetches: bool = False  # its training loader has workers
    ledger: Ledger | None = None
    work: Work | None = None
    workload: Workload | None = None
    worker: WorkerState | None = None

    @property
    def step_loss(self) -> float | None:
        """As a trainer would log it. Where the steps' losses are not known, as in an older bundle, the last pass's."""
        text = self.work.loss if self.work and self.work.loss is not None else self.loss
        return None if text is None else float(text)

    def why_off(self, source: str) -> str:
        return self.source_failures.get(source, f"DISTOBS_DISABLE turns the {source} source off")

    @property
    def alive(self) -> bool:
        return self.ending is None or not self.ending.gone

    @property
    def between_calls(self) -> bool:
        """It is a living worker that has nothing to do. People are told that it is idle."""
        return self.worker is not None and self.worker.between_calls and self.ending is None

    @property
    def was_aborted(self) -> bool:
        """It ended as a back end ends a rank whose operation has timed out or does not fit."""
        return self.ending is not None and self.ending.signal == "SIGABRT"

    @property
    def gpu_has_work(self) -> bool:
        return self.device is not None and self.device.busy is True

    @property
    def gpu_has_no_work(self) -> bool:
        """Not the opposite of `gpu_has_work`: both are false where it is not known."""
        return self.device is not None and self.device.busy is False

    @property
    def sticky_error(self) -> str:
        """The CUDA error that the probe has met, if any."""
        return self.device.error if self.device else ""


class Thread(Struct, omit_defaults=True, gc=False):
    name: str
    frames: Frames
    role: str = "other"  # training, other, loader or child
    pid: int = 0
    running: bool | None = None
    holds_gil: bool | None = None


class Stacks(Struct, omit_defaults=True, gc=False):
    threads: list[Thread] = []
    source: str = ""  # py-spy, handler or crash
    error: str = ""
    cpu: float | None = None  # share of a core that the training thread used lately
    in_io: bool = False  # the kernel shows it in a call on a file, pipe or socket
    gil_age: float = 0.0  # since the probe's thread last got the GIL
    file: str = ""  # the one that it reads or writes
    shared_memory_free: int | None = None  # bytes in /dev/shm, while it waits for input
    between_calls: bool = False
    raised: str = ""  # the type of the exception whose traceback stands in for the training thread

    @property
    def training_frames(self) -> Frames:
        return next((thread.frames for thread in self.threads if thread.role == "training"), ())


class Event(Struct, array_like=True):
    age: float
    kind: str
    name: str
    seconds: float
    step: int


class RankDetail(Struct, omit_defaults=True):
    """What is fetched only when a rule or a user needs it."""

    calls: dict[int, Call] = {}
    ops: list[Op] = []  # oldest first
    creations: dict[str, Group] = {}  # recent groups, those that it is no member of included
    incomplete: dict[str, int] | None = None  # per channel, how many of the last device operations are unfinished
    failure: Error | None = None  # the last exception that left a forward or backward pass, or a worker's call
    stacks: Stacks | None = None
    events: list[Event] = []
    hot_spots: list[Frames] = []  # of a slow rank: where sampling found it more often than a typical one
    splits: list[Splits] = []


class Thresholds(Struct, omit_defaults=False):
    hang_after: float = 600.0
    stall_after: float | None = None
    straggler_share: float = 0.2
    growth_after: float = 24.0


class LostNode(Struct):
    host: str
    ranks: list[int]
    silent_for: float


class SingledOut(Struct):
    """Ranks that the digests show to wait for nobody, and all that wait for them, directly or through others."""

    ranks: Runs
    waiting: Runs


class Habit(Struct):
    """A line at which ranks have stood still, and then gone on."""

    file: str
    line: int
    seconds: float  # how long that has lately taken


class Snapshot(Struct, omit_defaults=True):
    run_id: str
    world_size: int
    attempt: int = 0
    cancelled: bool = False
    partial: bool = False  # only some nodes' view
    ranks: dict[int, RankState] = {}
    details: dict[int, RankDetail] = {}
    lost: list[LostNode] = []
    thresholds: Thresholds | None = None
    proven: list[Finding] = []  # earlier findings that stay true, though their evidence may have left the rings
    recorded: bool = False  # made from flight-recorder dumps, which hold no steps, stacks or durations
    singled_out: list[SingledOut] = []  # if any, only these ranks and a few that wait for them have details
    habits: list[Habit] = []

    @property
    def details_are_scarce(self) -> bool:
        """With this many ranks, details cost much to fetch, and those of some ranks come too late."""
        return policy_for(len(self.ranks)).rations_details
