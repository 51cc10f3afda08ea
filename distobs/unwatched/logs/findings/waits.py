"""Who waited in what when the job failed, from the watchdog's messages and the back ends' exceptions."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from distobs.diagnosis.wording import at, own_frames, table, where
from distobs.model.findings import NO_RANK, Place
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Frames
from distobs.model.text import duration, plural
from distobs.unwatched.logs.clues import Blame, GroupStatus, Raised, WatchdogTimeout
from distobs.unwatched.logs.findings.scene import OF_VICTIMS, Scene
from distobs.unwatched.logs.formats.tracebacks import op_at
from distobs.unwatched.logs.formats.watchdog import DEFAULT_GROUP

TRANSFERS = ("send", "recv", "isend", "irecv", "batch_isend_irecv", "coalesced", "recvanysource")


@dataclass
class LoggedWait:
    rank: int | None
    op: str = ""
    has_timed_out: bool = True
    frames: Frames = ()
    group: str | None = None  # this and the rest are known on NCCL alone
    group_rank: int | None = None
    seq: int | None = None
    elements: tuple[int, int] | None = None
    seconds: float = 0.0

    @property
    def is_transfer(self) -> bool:
        return self.op in TRANSFERS

    @property
    def name(self) -> str:
        op = self.op or "an operation"
        numbered = op if self.seq is None else f"{self.op or 'operation'} #{self.seq}"
        group = "" if self.group in (None, DEFAULT_GROUP) else f" in group {self.group}"
        return numbered + group

    @property
    def line(self) -> Hashable:
        return tuple((os.path.basename(frame.file), frame.line) for frame in own_frames(self.frames))


def waits_of(scene: Scene) -> list[LoggedWait]:
    """One for each rank, and those of processes that have no known rank."""
    failed = {(each.rank, each.failed_seq): each for each in scene.statuses if each.failed_seq}
    waits = [_of_watchdog(each, failed.get((each.rank, each.seq or 0))) for each in scene.timeouts]
    if all(each.group is None and each.group_rank == each.rank and each.seq is not None for each in waits):
        for wait in waits:
            wait.group = DEFAULT_GROUP if len(waits) > 1 or wait.rank else None
    waits += [_of_exception(each) for each in scene.with_blame(*OF_VICTIMS)]
    waits += [_of_exception(each) for each in scene.with_blame(Blame.CUT_OFF) if each.op and waits]
    waits += [LoggedWait(each.rank, group=each.group, seq=each.failed_seq) for each in failed.values()]
    awaited = {(wait.group, wait.seq): wait for wait in reversed(waits) if wait.seq is not None}
    for status in scene.statuses:
        if status.completed < status.enqueued:
            same = awaited.get((status.group, status.completed + 1))
            waits.append(
                LoggedWait(status.rank, same.op if same else "", False, (), status.group, None, status.completed + 1)
            )
    waits += [LoggedWait(each.alarmed_by) for each in scene.statuses if each.alarmed_by is not None]
    by_rank: dict[int, LoggedWait] = {}
    for wait in waits:
        if wait.rank is not None:
            first = by_rank.setdefault(wait.rank, wait)
            first.frames = first.frames or wait.frames
    return [*by_rank.values(), *(wait for wait in waits if wait.rank is None)]


def _of_watchdog(timeout: WatchdogTimeout, status: GroupStatus | None) -> LoggedWait:
    group = timeout.group or (status.group if status else None)
    op = timeout.op or next(filter(None, map(op_at, reversed(timeout.frames))), "")
    return LoggedWait(
        timeout.rank,
        op,
        True,
        timeout.frames,
        group,
        timeout.group_rank,
        timeout.seq,
        timeout.elements,
        timeout.seconds,
    )


def _of_exception(raised: Raised) -> LoggedWait:
    return LoggedWait(raised.rank, raised.op, raised.blame is Blame.TIMED_OUT, raised.error.frames)


def ranks_of(waits: Iterable[LoggedWait]) -> list[int]:
    return sorted({wait.rank for wait in waits if wait.rank is not None})


def grouped(waits: Iterable[LoggedWait], key: Callable[[LoggedWait], Hashable]) -> list[list[LoggedWait]]:
    """The smallest group first."""
    groups: dict[Hashable, list[LoggedWait]] = defaultdict(list)
    for wait in waits:
        groups[key(wait)].append(wait)
    return sorted(groups.values(), key=len)


def minority(groups: list[list[int]]) -> list[int]:
    """All but the largest group; in a tie, all."""
    by_size = sorted(groups, key=len)
    has_majority = len(by_size) > 1 and len(by_size[-1]) > len(by_size[-2])
    return sorted(rank for group in (by_size[:-1] if has_majority else by_size) for rank in group)


def wait_table(waits: list[LoggedWait], first_rows: Iterable[tuple[str, str, str]] = ()) -> list[str]:
    rows = list(first_rows)
    named = [wait for wait in waits if wait.rank is not None] or waits
    for group in grouped(named, lambda wait: (wait.name, wait.elements, wait.has_timed_out, wait.line)):
        wait = group[0]
        ranks = ranks_of(group)
        if wait.has_timed_out:
            what = f"timed out{f' after {duration(wait.seconds)}' if wait.seconds else ''} in {wait.name}"
        else:
            what = f"lost a peer in {wait.name}" if wait.seq is None else f"had not completed {wait.name}"
        size = f", {plural(wait.elements[0], 'element')}" if wait.elements else ""
        place = at(wait.frames) if own_frames(wait.frames) else ""
        rows.append((name_ranks(ranks) if ranks else "some rank", what + size, place))
    return table(rows)


def places(waits: list[LoggedWait]) -> list[Place]:
    sites = [group[0] for group in grouped(waits, lambda wait: wait.line)]
    return where(*((NO_RANK if wait.rank is None else wait.rank, wait.frames) for wait in sites[:4]))
