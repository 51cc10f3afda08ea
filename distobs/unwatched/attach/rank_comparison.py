"""The ranks side by side, and how a finding shows them. No I/O."""

from __future__ import annotations

from collections.abc import Iterable

from distobs.diagnosis.analysis.view import group_by
from distobs.diagnosis.rule import Cause
from distobs.diagnosis.wording import Site, at, own_frames, table, where
from distobs.model.findings import Finding
from distobs.model.frames.stacks import SameFrames
from distobs.model.ranks import name_ranks
from distobs.model.text import duration
from distobs.unwatched.attach.evidence import Observation
from distobs.unwatched.attach.rank_behaviour import behaviour_of, outer_lines


class RankComparison:
    """Each rank's behaviour, and which ranks have waited for `patience` seconds. It never changes once made."""

    def __init__(self, observation: Observation, patience: float) -> None:
        self.observation = observation
        self.patience = patience
        self.ranks = {rank: behaviour_of(rank, watched) for rank, watched in observation.ranks.items()}
        self.read = [rank for rank, each in self.ranks.items() if each.frames]
        self.unknown = sorted(set(range(observation.world_size)) - set(self.read))
        self.waiting = [rank for rank in self.read if self.ranks[rank].wait and self.ranks[rank].still_for >= patience]
        self.on_device = any(each.on_device for each in self.ranks.values())
        same = SameFrames()
        self._places = {
            rank: (each.wait, outer_lines(each.frames, same), each.arguments.members)
            for rank, each in self.ranks.items()
        }

    def sides(self, ranks: Iterable[int]) -> list[list[int]]:
        """Grouped by place, the largest group first."""
        return group_by(ranks, lambda rank: self._places[rank])

    def call(self, rank: int) -> str:
        wait = self.ranks[rank].wait
        arguments = self.ranks[rank].arguments
        if wait is None:
            return "stopped" if self.ranks[rank].stopped_for else self.ranks[rank].cause.name or "unknown"
        if wait.kind == "transfer" and arguments.peer is not None:
            return f"{wait.name} {'to' if wait.name == 'send' else 'from'} rank {arguments.peer}"
        return f"{wait.name}({arguments.members})" if arguments.members else wait.name

    def line(self, rank: int) -> str:
        return at(self.ranks[rank].frames)

    def finding(
        self, cause: Cause, ranks: list[int], summary: str, *remarks: str, proven: bool = False, advice: str = ""
    ) -> Finding:
        """`advice` replaces the cause's own, where that speaks of a job under distobs."""
        groups = group_by(self.ranks, lambda rank: (self._places[rank], self.call(rank)))
        groups.sort(key=lambda group: (group[0] not in ranks, len(group)))
        sites: list[Site] = []
        held_by: dict[str, None] = {}
        for each in (self.ranks[group[0]] for group in groups):
            holders = [thread for thread in each.holders if each.rank in ranks and own_frames(thread.frames)][:2]
            sites += [*((each.rank, thread.frames) for thread in holders), (each.rank, each.frames)]
            held_by |= {f"Rank {each.rank}'s {thread.name} is at {at(thread.frames)}.": None for thread in holders}
        still = [self.ranks[rank].still_for for rank in self.waiting or self.read]
        finding = cause.finding(
            critical=proven,
            ranks=sorted(ranks),
            waiting_ranks=[rank for rank in self.waiting if rank not in ranks],
            summary=summary,
            evidence=[*table(map(self._row, groups)), *held_by, *filter(None, remarks)],
            where=where(*sites[:4]),
            lost_share=1.0,
            seconds=round(max([*still, *(each.stopped_for for each in self.ranks.values())]), 1),
        )
        finding.advice = advice or finding.advice
        return finding

    def _row(self, group: list[int]) -> list[str]:
        still = min(self.ranks[rank].still_for for rank in group)
        pid = f" (pid {self.ranks[group[0]].pid})" if len(group) == 1 else ""
        lasting = f", for {duration(still)} or more" if still >= 1 else ""
        return [name_ranks(group) + pid, self.call(group[0]), self.line(group[0]) + lasting]
