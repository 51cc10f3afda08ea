"""Which ranks are on this node: finds their files, and notices their deaths and restarts."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from distobs.agent import stacks
from distobs.agent.gpu.node_gpus import NodeGpus
from distobs.agent.rank.ending import read_crash
from distobs.agent.rank.rank import Rank
from distobs.host import tasks
from distobs.host.log import log
from distobs.host.process import CpuQuota, FreeMemory, MemoryLimits
from distobs.host.py_spy import Spy
from distobs.protocol import layout, slots

_LAST_STACKS_SECONDS = 2.0
_POST_MORTEM_SECONDS = 2.0
_A_MOMENT = 0.5


class _Claim(NamedTuple):
    """Of the processes that give the same rank, the one with the greatest claim counts."""

    confirmed: bool
    alive: bool
    precedence: float  # the first of the living, and the last of the dead

    @staticmethod
    def of(rank: Rank) -> _Claim:
        started = rank.identity["started_at"]
        return _Claim(rank.identity["confirmed"], not rank.gone, started if rank.gone else -started)


class RankTracker:
    """Owns a `Rank` for each file in the node's folder, and chooses those that count as the job's ranks."""

    def __init__(self, folder: Path, on_change: Callable[[], None], warn: Callable[[str], None]) -> None:
        self.folder = folder
        self.generation = ""  # changes when the node's ranks are restarted
        self.cancelled = False
        self.ranks: dict[int, Rank] = {}
        self.free_memory: FreeMemory | None = None
        self.gpus = NodeGpus()
        self._known: dict[str, Rank | None] = {}
        self._on_change = on_change
        self._warn = warn
        self._spy = Spy()
        self._limits = MemoryLimits()
        self._cpu_quota = CpuQuota()
        self._kills = deque([self._limits.kills()], maxlen=3)
        self._died_at = 0.0

    @property
    def processes(self) -> list[Rank]:
        """Also those that are not counted as ranks, such as a parent that trained alone before it spawned them."""
        return [rank for rank in self._known.values() if rank is not None]

    @property
    def world_size(self) -> int:
        return max((rank.identity["world_size"] for rank in self.ranks.values()), default=0)

    def fact(self, name: Literal["store", "job", "job_key", "launcher"]) -> str | None:
        """What the ranks' identities say, those that are in a process group first."""
        ranks = sorted(self.ranks.values(), key=lambda rank: not rank.identity["confirmed"])
        return next((rank.identity[name] for rank in ranks if rank.identity.get(name)), None)

    def scan(self, patient: bool = True) -> None:
        for rank in self.processes:
            if rank.gone:
                continue
            # A descriptor tells of a death by itself, but not of a rank that has called `distobs.stop`.
            if (rank.process.descriptor is None or rank.file.slot(slots.ENDING) is not None) and rank.has_left():
                self._died(rank)
        self.gpus.update(self.processes)
        fresh = [path for path in self.folder.glob(f"*{layout.RANK_SUFFIX}") if path.name not in self._known]
        if fresh and patient and self._has_just_failed():
            return
        opened = list(filter(None, map(self._open, fresh)))
        for rank in sorted(opened, key=lambda rank: rank.identity["started_at"]):
            self._admit(rank)
        _date_deaths([rank for rank in opened if rank.gone and rank.path.name in self._known])
        before = {number: rank.path for number, rank in self.ranks.items()}
        self._choose_ranks()
        if before != {number: rank.path for number, rank in self.ranks.items()}:
            self._on_change()

    def _has_just_failed(self) -> bool:
        """A quick restart must not replace the ranks before the aggregator has seen how they ended."""
        endings = (rank.ending() for rank in self.ranks.values())
        failed = any(ending and ending.gone and ending.code != 0 for ending in endings)
        ended = not any(rank.process.is_alive() for rank in self.ranks.values())
        return failed and ended and time.monotonic() - self._died_at < _POST_MORTEM_SECONDS

    def _open(self, path: Path) -> Rank | None:
        self._known[path.name] = None
        try:
            return Rank(path)
        except (OSError, ValueError, TypeError, KeyError) as error:
            log.info("%s cannot be read", path, exc_info=error)
            self._warn(f"a rank's file cannot be read: {error}")
            path.unlink(missing_ok=True)
            return None

    def _admit(self, new: Rank) -> None:
        for rank in self.ranks.values():
            if not rank.gone and rank.has_left():
                self._died(rank)
        old = list(self.ranks.values())
        ended = bool(old) and all(rank.gone for rank in old)
        if ended and (all(_is_before(rank, new) for rank in old) or any(_restarts(new, rank) for rank in old)):
            for rank in old:
                self._forget(rank)
            self.generation = ""
            self.cancelled = False
        self.generation = self.generation or new.path.stem
        self._known[new.path.name] = new
        log.info("rank %s is process %s", new.number, new.process.pid)
        if new.has_left():
            self._died(new)
        elif new.process.descriptor is not None:
            asyncio.get_running_loop().add_reader(new.process.descriptor, self._died, new)
        new.observe(time.monotonic())
        self._choose_ranks()

    def _choose_ranks(self) -> None:
        processes = self.processes
        parents = {rank.identity["parent"] for rank in processes}
        candidates = [rank for rank in processes if rank.identity["confirmed"] or rank.process.key not in parents]
        placed = [rank for rank in candidates if not rank.identity["lone"] or rank.identity["confirmed"]]
        by_number = {rank.number: rank for rank in sorted(placed or candidates, key=_Claim.of)}
        self.ranks = dict(sorted(by_number.items()))
        for rank in processes:
            rank.rivals = []
        for rank in placed:
            if rank.identity["confirmed"] and rank is not by_number[rank.number]:
                by_number[rank.number].rivals.append(rank)

    def _died(self, rank: Rank) -> None:
        status = None if rank.process.is_alive() else rank.process.wait_status()
        if rank.process.descriptor is not None:
            asyncio.get_running_loop().remove_reader(rank.process.descriptor)
        others = [other for other in self.ranks.values() if other is not rank]
        alone = bool(others) and all(not other.gone and other.process.is_untouched() for other in others)
        rank.note_death(status, alone, self._limits.kills() > self._kills[0])
        log.info("process %s has left, with wait status %s", rank.process.pid, status)
        rank.process.close()
        self._died_at = time.monotonic()
        self.gpus.update(self.processes)
        if alone and status != 0:
            # The launcher is about to end them, and one of them may be what this one timed out on.
            for other in others:
                tasks.spawn(stacks.take(other, self._spy, _LAST_STACKS_SECONDS))
        self._on_change()

    def _forget(self, rank: Rank) -> None:
        if rank.process.descriptor is not None:
            asyncio.get_running_loop().remove_reader(rank.process.descriptor)
        del self._known[rank.path.name]
        rank.remove()

    def remove_files(self) -> None:
        for rank in self.processes:
            self._forget(rank)

    def observe(self) -> None:
        now = time.monotonic()
        self._kills.append(self._limits.kills())
        self.free_memory = self._limits.free()
        throttled_seconds = self._cpu_quota.throttled_seconds()
        for rank in self.ranks.values():
            rank.observe(now, throttled_seconds)


def _date_deaths(found_dead: list[Rank]) -> None:
    """The order in which ranks were found dead says nothing. Those that left no trace follow the first that did."""
    traced = []
    silent = []
    for rank in found_dead:
        if said := rank.announced_ending(for_good=True):
            if said.error or said.code:
                traced.append(time.monotonic() - said.age)
        elif read_crash(rank.path).signal:
            rank.died_at = rank.last_sign_at
            traced.append(rank.last_sign_at)
        else:
            silent.append(rank)
    if traced:
        for rank in silent:
            rank.died_at = min(min(traced) + _A_MOMENT, time.monotonic())


def _restarts(new: Rank, old: Rank) -> bool:
    """Whether `new` begins another attempt. A helper that ran before the real rank is simply replaced."""
    tried = old.identity["confirmed"] or old.identity["lone"]
    ending = old.ending()
    failed = ending is not None and ending.code != 0
    return old.identity["restart"] != new.identity["restart"] or (old.number == new.number and (tried or failed))


def _is_before(old: Rank, new: Rank) -> bool:
    """Of an earlier attempt. A rank can die before its sibling has a file, or before there is an agent."""
    siblings = old.process.key != new.process.key and old.identity["world_size"] == new.identity["world_size"]
    return old.identity["confirmed"] and not (siblings and new.process.started_at <= old.last_sign_at)
