"""What the aggregator can ask of a node. Each class has a request's arguments, its result and what counts as failure.

`method` and the fields, in their order, go over the wire to agents of other releases. `agent/node.py` answers each.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from itertools import chain
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

import msgspec

from distobs.model.frames.stacks import StackGroup
from distobs.model.runs.ledger import RankWays
from distobs.model.snapshot import Frames, RankDetail, RankState
from distobs.model.spans import RankSpans, StepBlame
from distobs.protocol import validation
from distobs.protocol.dump_listing import DumpListing
from distobs.protocol.validation import UnsoundError
from distobs.protocol.wire import Answer, Piece, Profile

R = TypeVar("R")
T = TypeVar("T")
REQUESTS: dict[str, type[NodeRequest[Any]]] = {}  # by method; a class is entered as it is declared


class NodeRequest(msgspec.Struct, Generic[R], frozen=True, forbid_unknown_fields=True):
    """A request about some ranks, to which each node replies with an R."""

    method: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "method" in vars(cls):
            REQUESTS[cls.method] = cls

    @classmethod
    def reply_type(cls) -> Any:
        """R, as the class statement gives it."""
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]

    @property
    def endpoint(self) -> str:
        """Its label in the metrics and spans of a fan-out."""
        return self.method

    def read_reply(self, encoded: msgspec.Raw, asked: list[int]) -> R:
        """Raises ValueError if it is not a valid reply about those ranks."""
        reply: R = _reply_decoder(self.method).decode(encoded)
        self.check(reply, asked)
        return reply

    def check(self, reply: R, asked: list[int]) -> None:
        """Raises UnsoundError if a reply from another process breaks what its readers take for granted."""

    def merge(self, replies: list[R]) -> R:
        """All nodes' replies as one."""
        raise NotImplementedError

    def take_failures(self, result: R) -> dict[int, Answer]:
        """The ranks that failed although their node replied. Their entries may be taken out of the result."""
        return {}

    def left_out(self, result: R, asked: list[int]) -> set[int]:
        """The ranks that should be in the result, and are not."""
        return set()


@cache
def _reply_decoder(method: str) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(REQUESTS[method].reply_type())


def read_request(method: str, arguments: object) -> NodeRequest[Any]:
    """Raises ValueError for one that this release does not know."""
    if method not in REQUESTS:
        raise ValueError(f"this agent does not know the request {method!r}")
    request: NodeRequest[Any] = msgspec.convert(arguments, REQUESTS[method])
    return request


class ListRequest(NodeRequest[list[T]], frozen=True):
    """Each node replies with a list, and the result has the items of all."""

    @classmethod
    def reply_type(cls) -> Any:
        return list[super().reply_type()]  # type: ignore[misc]

    def merge(self, replies: list[list[T]]) -> list[T]:
        return list(chain.from_iterable(replies))


class PerRankRequest(NodeRequest[dict[int, T]], frozen=True):
    """Each rank gives a T. A rank that was asked is either in the result or among the failures."""

    @classmethod
    def reply_type(cls) -> Any:
        return dict[int, super().reply_type()]  # type: ignore[misc]

    def check(self, reply: dict[int, T], asked: list[int]) -> None:
        if not reply.keys() <= set(asked):
            raise UnsoundError("it speaks for a rank that was not asked")

    def merge(self, replies: list[dict[int, T]]) -> dict[int, T]:
        merged: dict[int, T] = {}
        for reply in replies:
            merged |= reply
        return merged

    def left_out(self, result: dict[int, T], asked: list[int]) -> set[int]:
        return set(asked).difference(result)


class _AnswerRequest(PerRankRequest[Answer], frozen=True):
    def take_failures(self, result: dict[int, Answer]) -> dict[int, Answer]:
        failed = [rank for rank, answer in result.items() if answer.reason]
        return {rank: result.pop(rank) for rank in failed}


class Metrics(ListRequest[Piece], frozen=True):
    """The ranks' series, rendered."""

    method = "metrics"
    openmetrics: bool
    node: bool  # also the series of the node and its agent


class States(ListRequest[RankState], frozen=True):
    """The ranks' whole states, of which a delta has only a part."""

    method = "states"

    def check(self, reply: list[RankState], asked: list[int]) -> None:
        validation.check_ranks(reply)


class Details(ListRequest[tuple[RankState, RankDetail]], frozen=True, omit_defaults=True):
    """What the rules need in order to explain a stall."""

    method = "details"
    with_stacks: bool
    among: int = 0  # how many ranks are asked in all; 0 for the whole job

    def check(self, reply: list[tuple[RankState, RankDetail]], asked: list[int]) -> None:
        for state, detail in reply:
            validation.check_state(state)
            validation.check_detail(detail)


class ReadRecorders(PerRankRequest[bool], frozen=True):
    """Has the next states and details say what torch's flight recorders say. True for the ranks where they will."""

    method = "recorders"


class TakeStacks(ListRequest[StackGroup], frozen=True):
    """The stacks of all threads. Each node groups its own ranks that stand at the same lines."""

    method = "stacks"

    def take_failures(self, result: list[StackGroup]) -> dict[int, Answer]:
        """They stay in the result too, since a rank that has crashed still has stacks."""
        failures: dict[int, Answer] = {}
        for ranks, stacks in result:
            if stacks.error or not stacks.threads:  # an older agent gives no reason for a rank that is exiting
                reason = "dead" if stacks.source == "crash" else "error"
                failures |= dict.fromkeys(ranks, Answer.failure(reason, stacks.error or "it has no Python stack"))
        return failures


class SampleStacks(PerRankRequest[list[Frames]], frozen=True):
    """The training thread's stack, several times over."""

    method = "samples"
    count: int


class Flame(PerRankRequest[Profile], frozen=True):
    """Where the training thread spends the next few seconds."""

    method = "flame"
    seconds: int

    def check(self, reply: dict[int, Profile], asked: list[int]) -> None:
        super().check(reply, asked)
        for profile in reply.values():
            validation.check_profile(profile)

    def take_failures(self, result: dict[int, Profile]) -> dict[int, Answer]:
        failures = {rank: profile.failure for rank, profile in result.items() if profile.failure}
        for rank in failures:
            del result[rank]
        return failures


class CallHandler(_AnswerRequest, frozen=True):
    """What a handler of torch's worker server says."""

    method = "handler"
    name: str
    query: str = ""
    body: bytes = b""

    @property
    def endpoint(self) -> str:
        return self.name


class SendControl(_AnswerRequest, frozen=True):
    """Hands a `control.ControlMessage` to the ranks. The agent passes it on unread, so that it drops no key."""

    method = "control"
    message: Mapping[str, object]


class ReadSlot(PerRankRequest[object], frozen=True):
    """One of `slots.py`, or None until it is written. `read_slots` checks each, so a bad one costs only its rank."""

    method = "slot"
    name: str

    @property
    def endpoint(self) -> str:
        return self.name


class ListDumps(PerRankRequest[DumpListing], frozen=True):
    """The latest tensors that the ranks have dumped."""

    method = "dumps"
    capture: str | None  # None for the script's own dumper
    containing: str


class RankEnvironment(NamedTuple):
    command: list[str]
    variables: dict[str, str]


class ReadEnvironment(PerRankRequest[RankEnvironment], frozen=True):
    """The command line and the variables, masked."""

    method = "environment"


class ReadWays(PerRankRequest[RankWays], frozen=True):
    """The lines at which the ranks' time has gone, and how they work. Has a slow loader's workers sampled for later."""

    method = "ways"

    def check(self, reply: dict[int, RankWays], asked: list[int]) -> None:
        super().check(reply, asked)
        for ways in reply.values():
            validation.check_ways(ways)


class StderrTail(NamedTuple):
    ranks: list[int]  # that write to this file
    path: str
    text: str  # or, in brackets, why there is none


class ReadStderr(ListRequest[StderrTail], frozen=True):
    """The last lines of each file that is a rank's stderr, masked. A pipe or a terminal gives none."""

    method = "stderr"

    def check(self, reply: list[StderrTail], asked: list[int]) -> None:
        if not all(tail.ranks and set(tail.ranks) <= set(asked) for tail in reply):
            raise UnsoundError("it speaks for a rank that was not asked")


class SilentStoreError(Exception):
    """The node has answered, and the store has not. It travels as a reply's error, which every release can read."""


TORCHRUN_HOSTS_STORE = "torchrun hosts the job's store in its own process: see whether that is running."
StoreKeys = list[tuple[str, str]] | str | None  # keys and values; or why they cannot be had; or there is no TCPStore


class ListStore(NodeRequest[StoreKeys], frozen=True):
    """The keys of the job's store."""

    method = "store"

    def merge(self, replies: list[StoreKeys]) -> StoreKeys:
        return replies[0] if replies else None


class StepSpans(ListRequest[RankSpans], frozen=True, omit_defaults=True):
    """The spans of some steps."""

    method = "spans"
    ids: tuple[str, int, str]  # the fields of StepIds
    steps: list[int]
    unended: str | None
    export: bool
    blames: tuple[StepBlame, ...] = ()
    most_bytes: int = 0  # for each rank and step; 0 for an even share of a trace
    whole: bool = False  # only those bytes limit the ranks' spans

    def check(self, reply: list[RankSpans], asked: list[int]) -> None:
        if not all(spans for rank in reply for spans in rank.steps.values()):
            raise UnsoundError("a step has no span of its own")


class BusyRank(NamedTuple):
    seconds: float
    rank: int


class Busiest(ListRequest[BusyRank], frozen=True):
    """The ranks of each node that were busy for longest in one step."""

    method = "busiest"
    step: int
