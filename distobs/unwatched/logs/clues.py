"""What the lines of a log say, as plain data, and the bounded store that holds it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from distobs.model.snapshot import Error, Frames

MAX_CLUE_BYTES = 48 << 20
MAX_SPEAKERS = 1 << 16
MAX_TEXT = 1500  # characters of a message. Less is shown, and that is cut after masking
_BYTES_PER_CLUE = 700
_BYTES_PER_FRAME = 250


class Speaker(NamedTuple):
    """The process that wrote a line, or that it is about, as far as the line tells."""

    source: str  # the file, or the folder of one torchrun
    host: str = ""
    task: int | None = None  # Slurm's
    pid: int | None = None
    local_rank: int | None = None
    rank: int | None = None

    @property
    def node(self) -> Speaker:
        return Speaker(self.source, self.host, self.task)


class Moment(NamedTuple):
    file: int
    line: int  # counts the lines that were read, through all files
    attempt: int  # within its file
    progress: int  # how often training has been seen to advance in its file
    chatter: int  # how many of its file's lines have told nothing
    time: str = ""  # ISO 8601, if the line has one


@dataclass(slots=True)
class Clue:
    speaker: Speaker
    at: Moment
    rank: int | None = field(default=None, init=False)  # worked out once all is read

    def identity(self) -> Hashable:
        """Equal for clues of one speaker that say the same again."""
        return ()

    def size(self) -> int:
        return _BYTES_PER_CLUE


class Blame(Enum):
    """What an error says about whose fault it is."""

    OWN = auto()
    MISMATCH = auto()  # the ranks disagree, and any of them may be the one to notice
    TIMED_OUT = auto()
    LOST_PEER = auto()
    INTERRUPTED = auto()
    ECHO = auto()  # a parent process reports that its child has failed
    CUT_OFF = auto()  # the log lacks the exception's own line


class Printed(Enum):
    """How an error came to be in the log, which tells whether it ended its process."""

    FATAL = auto()  # by torch's excepthook, a launcher or the C++ runtime
    FROM_THE_TOP = auto()  # it begins at the process's first frame
    LOGGED = auto()  # it begins further in, so something has caught it
    BARE = auto()  # with no frames
    ASIDE = auto()  # by a thread, a destructor or a warning


@dataclass(slots=True)
class Raised(Clue):
    error: Error  # the real one of its chain
    blame: Blame
    printed: Printed
    led_to: Error | None = None  # the last of its chain, if that is another
    op: str = ""  # the call of torch.distributed that it came out of
    is_excused: bool = False  # the line before it speaks of retrying or skipping
    is_native: bool = False  # a C++ exception, which ends in SIGABRT
    of_launcher: bool = False
    times: int = 1
    begins_at_top: bool = False

    def identity(self) -> Hashable:
        return (self.error.type, self.error.frames[:1] or self.error.message[:80], self.blame, self.printed)

    def size(self) -> int:
        errors = (self.error, self.led_to) if self.led_to else (self.error,)
        texts = sum(len(text) for error in errors for text in (error.message, *error.causes))
        return _BYTES_PER_CLUE + texts + sum(_size_of(error.frames) for error in errors)


@dataclass(slots=True)
class DumpedStack(Clue):
    """What faulthandler printed, at a crash or on request."""

    signal: str | None
    frames: Frames = ()

    def identity(self) -> Hashable:
        return self.signal

    def size(self) -> int:
        return _BYTES_PER_CLUE + _size_of(self.frames)


@dataclass(slots=True)
class ProcessExit(Clue):
    told_by: str  # torchrun, srun, ...
    code: int | None = None
    signal: str | None = None
    host: str = ""
    is_first: bool = True  # as far as its launcher saw
    out_of_memory: bool = False

    def identity(self) -> Hashable:
        return (self.told_by, self.host)


@dataclass(slots=True)
class WatchdogTimeout(Clue):
    group: str | None
    group_rank: int | None
    seq: int | None = None
    op: str = ""
    elements: tuple[int, int] | None = None  # in and out
    seconds: float = 0.0
    frames: Frames = ()

    def identity(self) -> Hashable:
        return (self.group_rank, self.seq)

    def size(self) -> int:
        return _BYTES_PER_CLUE + _size_of(self.frames)


@dataclass(slots=True)
class GroupStatus(Clue):
    """How far a rank had got in one group when it, or another rank, failed."""

    group: str | None
    group_rank: int | None
    enqueued: int
    completed: int
    failed_seq: int | None = None  # set if an operation of its own has failed
    alarmed_by: int | None = None  # the rank that has timed out; it may be this one

    def identity(self) -> Hashable:
        return (self.group, self.group_rank, self.failed_seq)


class Topic(Enum):
    SIGNALLED = auto()  # a launcher has told the speaker to end
    CANCELLED = auto()  # the job was asked to end
    TORN_DOWN = auto()  # the scheduler ends what is left of a job
    NODE_FAILURE = auto()
    OOM_KILL = auto()
    STUCK_WATCHDOG = auto()
    GIL_HELD = auto()
    DID_NOT_JOIN = auto()  # torch's desync report
    STORE_LOST = auto()
    DEVICE_DETAIL = auto()  # says more about an error, and is none by itself


@dataclass(slots=True)
class Statement(Clue):
    topic: Topic
    text: str = ""
    detail: str = ""

    def identity(self) -> Hashable:
        return (self.topic, self.detail)

    def size(self) -> int:
        return _BYTES_PER_CLUE + len(self.text) + len(self.detail)


def _size_of(frames: Frames) -> int:
    return sum(_BYTES_PER_FRAME + len(frame.file) + len(frame.function) + len(frame.text) for frame in frames)


class ClueStore:
    """All that the logs have told. When it is full, the clues in the middle go: a cause is early, or near the end."""

    def __init__(self) -> None:
        self._clues: dict[tuple[object, ...], Clue] = {}
        self._bytes = 0
        self.overflowed = False
        self.speakers: set[Speaker] = set()
        self.hosts: dict[int, str] = {}  # by rank
        self.pids: dict[tuple[str, int], int] = {}  # the rank, by host and pid
        self.last_steps: dict[int, int] = {}  # the last line with progress that a rank's own prefix stands before
        self.world_size = 0  # the largest that a line has stated
        self.node_sizes: dict[Speaker, int] = {}  # how many workers a launcher had at least
        self.has_launcher = False  # then Slurm's tasks are launchers, and no ranks
        self.is_deduplicated = False  # Ray has left out lines that several workers printed

    def add(self, clue: Clue) -> Clue:
        """Returns the one that is kept."""
        key = (type(clue), clue.speaker, clue.at.file, clue.at.attempt, clue.identity())
        known = self._clues.get(key)
        if isinstance(known, Raised) and isinstance(clue, Raised):
            # Of an error that comes again and again, only the last can have ended its process.
            known.times = known.times + clue.times if known.at.progress == clue.at.progress else clue.times
            if known.printed is not Printed.FATAL or known.at.progress != clue.at.progress:
                known.at = clue.at
        if known:
            return known
        self._clues[key] = clue
        self._bytes += clue.size()
        if self._bytes > MAX_CLUE_BYTES:
            self._drop_the_middle()
        return clue

    def _drop_the_middle(self) -> None:
        entries = list(self._clues.items())
        quarter = len(entries) // 4 + 1
        self._clues = dict(entries[:quarter] + entries[-quarter:])
        self._bytes = sum(clue.size() for clue in self._clues.values())
        self.overflowed = True

    def meet(self, speaker: Speaker) -> None:
        if len(self.speakers) < MAX_SPEAKERS:
            self.speakers.add(speaker)

    def locate(self, rank: int, host: str, pid: int | None = None) -> None:
        if len(self.hosts) < MAX_SPEAKERS and rank not in self.hosts:
            self.hosts[rank] = host
            if pid is not None:
                self.pids[host, pid] = rank

    def in_order(self) -> list[Clue]:
        return sorted(self._clues.values(), key=lambda clue: clue.at.line)
