"""What agents and the aggregator say to each other, as MessagePack over one WebSocket; and to `distobs run`."""

from __future__ import annotations

from typing import TypedDict

from msgspec import UNSET, Raw, Struct, UnsetType, field

from distobs.model.runs.work import Work
from distobs.model.snapshot import Channel, Ending, Frame, NonFinite, RankDetail, RankState
from distobs.model.spans import SlowStep

PROTOCOL = 1
LINK_ROUTE = "/api/v1/link"
MAX_MESSAGE_BYTES = 256 << 20
JOB_STATES = ("starting", "running", "finished", "failed", "cancelled")


class Digest(Struct, tag=True):
    """Agent to aggregator, every second and whenever a rank ends."""

    node: str
    host: str
    port: int
    generation: str = field(name="epoch")  # changes when the node's ranks are restarted
    world_size: int
    ranks: list[RankState]
    job: str = ""  # tells two jobs apart
    run_id: str | None = None
    cancelled: bool = False
    supervised: bool = False  # a `distobs run` is there to end the node's command
    protocol: int = PROTOCOL
    slow_steps: list[int] = []  # recent ones, if traces are exported
    details: dict[int, RankDetail] = {}  # the node's last evidence, once a rank has failed
    resumes: tuple[str, int] | None = None  # the run id and attempt that an aggregator last gave these ranks
    restarts: int | UnsetType = UNSET  # as the scheduler counts them; left out if there were none
    log: str | UnsetType = UNSET  # `own`, or `shared` with the other nodes; left out by agents that take no Verdict
    peaks: list[SlowStep] | UnsetType = UNSET  # the slow steps of the last few seconds; left out if there were none


class Position(Struct, array_like=True, gc=False):
    """The fields of a RankState that a delta carries."""

    uptime: float
    stopped_for: float
    ending: Ending | None
    steps: int
    step_seconds: float | None
    step_age: float | None
    batch: int
    epochs: int
    samples: int
    loss: str | None
    phase: str
    idle: float
    waiting: tuple[str, int] | None
    channels: dict[str, Channel]
    non_finite: NonFinite | None
    work: Work | None = None  # left out where there is none


class Delta(Struct, tag="Pulse"):  # the tag that released agents send
    """Agent to aggregator in a large job, in place of a digest whose other fields are those of the last one."""

    longest_idle: float = field(name="stillness")  # the longest time for which one of its ranks has made no progress
    positions: Raw  # a list of Position, which is decoded only if someone looks at the ranks
    slow_steps: list[int] = []
    peaks: list[SlowStep] | UnsetType = UNSET


class Reply(Struct, tag=True):
    """Agent to aggregator: the encoded result of the Request with this id, or why there is none."""

    id: int
    result: Raw = Raw(b"\xc0")
    error: str = ""


class Welcome(Struct, tag=True):
    """Aggregator to agent, on its first digest and whenever one of these changes."""

    run_id: str
    attempt: int
    read_token: str
    host: str
    ranks: list[int]  # those on the aggregator's own node


class Refusal(Struct, tag=True):
    reason: str


class Request(Struct, tag=True):
    id: int
    method: str
    ranks: list[int]
    arguments: object  # a class of requests.py when it is sent, and a dict of its fields when it arrives
    timeout: float
    traceparent: str = ""


class Notice(Struct, tag=True):
    """Aggregator to agent: `say` these lines, `abort` the job, or it is `over`, and these lines sum it up."""

    what: str  # an agent prints the lines of one that only a later release knows
    lines: list[str] = []
    linger: bool = False


class Verdict(Struct, tag=True):
    """Aggregator to agent, when the findings change: what a node says if it ends before the job, or outlives it."""

    state: str
    lines: list[str] = []  # the summary's, about findings
    evidence: str = ""  # the path of the latest bundle


Upward = Digest | Delta | Reply
Downward = Welcome | Refusal | Request | Notice | Verdict


class Answer(Struct):
    """One rank's reply to a request for a handler or a dump."""

    status: int
    body: bytes
    content_type: str = "text/plain"
    reason: str = ""  # empty on success; else absent, timeout, dead, busy, unreachable, missing or error

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @staticmethod
    def failure(reason: str, message: str) -> Answer:
        status = {"absent": 404, "timeout": 408, "error": 502}.get(reason, 503)
        return Answer(status, message.encode(errors="replace"), reason=reason)


class Profile(Struct, omit_defaults=True):
    """Where one rank's training thread was found during a few seconds."""

    frames: list[Frame] = []
    stacks: list[tuple[list[int], int]] = []  # places in `frames`, innermost first, and the number of samples
    source: str = ""  # py-spy or handler
    failure: Answer | None = None


class Piece(Struct, array_like=True, gc=False):
    """One node's share of a metric family, rendered."""

    name: str
    header: bytes
    samples: bytes


class RunMessage(TypedDict, total=False):
    """A line of JSON from an agent, or from a rank that starts one, to `distobs run`."""

    expect: str
    agent: str
    folder: str
    say: str
    summary: list[str] | None
    quiet: bool  # another node prints the summary to the log that both write to
    done: bool
    stays: bool
    linger: float
    abort: bool
    patience: float  # how long its summary may take after the command's end, if that is longer than usual
    ray: object  # only to a Ray job's hub, which stands in for `distobs run`; see service/ray/messages.py


class RunNews(TypedDict, total=False):
    """A line of JSON from `distobs run` to an agent."""

    keeps_pages: bool  # the agent is to stay after the job, until this is taken back
    launched_at: float  # when the command began, or its previous job ended; by the monotonic clock
    is_piped: bool  # its stderr is no file
    cancelled: bool
    status: int | None  # a hub may not know it
    pid: int
    ray: object
