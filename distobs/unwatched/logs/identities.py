"""Works out the rank and the host of each speaker, from the lines that give two of a process's names at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from distobs.unwatched.logs.clues import Clue, ClueStore, ProcessExit, Speaker
from distobs.unwatched.logs.files import JobLog
from distobs.unwatched.logs.formats.slurm import SRUN

MAX_NODE_SIZE = 256


class Identities:
    """Who is who in one job's logs. It gives None or an empty string where they do not tell."""

    def __init__(self, store: ClueStore, clues: list[Clue], files: list[JobLog]) -> None:
        self._store = store
        self._by_node: dict[Speaker, set[int]] = defaultdict(set)
        self._by_label: dict[Speaker, set[int]] = defaultdict(set)
        self._offsets: dict[Speaker, set[int]] = defaultdict(set)  # the ranks of local rank 0
        self._sizes: dict[Speaker, int] = defaultdict(int, store.node_sizes)
        self._found_offsets: dict[Speaker, int | None] = {}
        self._by_pid: dict[int, dict[str, int]] = defaultdict(dict)
        self.has_taken_local_ranks = False  # for global ones, as they are on one node
        for (host, pid), rank in store.pids.items():
            self._by_pid[pid][host] = rank
        speakers = store.speakers | {clue.speaker for clue in clues}
        for speaker in speakers:
            self._learn(speaker)
        self._reconcile_sizes(speakers)
        self._by_file = self._ranks_in_names(files)
        self.has_file_per_rank = len(set(self._by_file.values())) > 1
        exits = [clue for clue in clues if isinstance(clue, ProcessExit)]
        self._task_hosts = {each.speaker.task: each.host for each in exits if each.told_by == SRUN}
        self.tasks_are_ranks = self._are_tasks_ranks()
        self.present = set(self._by_file.values())  # the ranks whose lines would be in these logs
        self._hosts: dict[int, str] = {}
        for speaker in sorted(speakers, key=str):
            if (known := self.rank_of(speaker)) is not None:
                self.present.add(known)
                self._hosts[known] = self._hosts.get(known) or self.node_host(speaker)
        self._place_nodes(exits)
        self.present.update(store.hosts)
        self.world_size = max(store.world_size, max(self.present, default=-1) + 1)

    def _learn(self, speaker: Speaker) -> None:
        node = speaker.node
        if speaker.local_rank is not None:
            self._sizes[node] = max(self._sizes[node], speaker.local_rank + 1)
        if speaker.rank is None:
            return
        self._by_node[node].add(speaker.rank)
        # A collector's prefix before a launcher's lines has the launcher's pid.
        if speaker.pid is not None and (speaker.local_rank is not None or not self._store.has_launcher):
            self._by_label[node._replace(pid=speaker.pid)].add(speaker.rank)
        if speaker.local_rank is not None and speaker.local_rank <= speaker.rank:
            self._offsets[node].add(speaker.rank - speaker.local_rank)

    def _reconcile_sizes(self, speakers: set[Speaker]) -> None:
        """Where several launchers write to one file, their workers cannot overlap."""
        highest: dict[Speaker, int] = defaultdict(int)
        for speaker in speakers:
            highest[speaker.node] = max(highest[speaker.node], speaker.local_rank or 0)
        for node, offsets in self._offsets.items():
            gap = min((later - earlier for earlier, later in pairwise(sorted(offsets))), default=self._sizes[node])
            if gap > highest[node]:
                self._sizes[node] = min(gap, self._sizes[node])
            else:
                offsets -= {offset for offset in offsets if offset % self._sizes[node]}

    def _ranks_in_names(self, files: list[JobLog]) -> dict[str, int]:
        """A file such as rank_1.log may be that of node 1, with all of its ranks."""
        others = {node.source for node, size in self._sizes.items() if size}
        by_source: dict[str, set[int]] = defaultdict(set)
        for node, ranks in self._by_node.items():
            by_source[node.source] |= ranks
        named = {file.node: file.rank for file in files if file.rank is not None and file.node not in others}
        if not named:  # any number in the names will do, once two files bear it out
            numbered = {file.node: file.number for file in files if file.number is not None}
            is_borne_out = sum(by_source[source] == {number} for source, number in numbered.items()) >= 2
            named = {source: number for source, number in numbered.items() if is_borne_out and source not in others}
        return named if all(by_source[source] <= {rank} for source, rank in named.items()) else {}

    def _are_tasks_ranks(self) -> bool:
        labelled = {node.task: ranks for node, ranks in self._by_node.items() if node.task is not None}
        has_workers = self._store.has_launcher or any(self._sizes.values())
        return not has_workers and all(ranks == {task} for task, ranks in labelled.items())

    def _place_nodes(self, exits: list[ProcessExit]) -> None:
        """A launcher's workers have consecutive ranks, so one of them places the others, also the silent ones."""
        for node in [node for node, size in self._sizes.items() if size]:
            inferred = self._offset(node)
            for offset in self._offsets.get(node) or ([] if inferred is None else [inferred]):
                for rank in range(offset, offset + min(self._sizes[node], MAX_NODE_SIZE)):
                    self.present.add(rank)
                    self._hosts[rank] = self._hosts.get(rank) or self.node_host(node)
        self._hosts |= self._store.hosts
        for each in exits:
            about = each.speaker
            if each.host and about.rank is not None and about.local_rank is not None:
                first = about.rank - about.local_rank
                mates = range(max(0, first), first + min(self._sizes[about.node], MAX_NODE_SIZE))
                self._hosts |= dict.fromkeys(mates, each.host)
            elif each.host and (own := self.rank_of(about)) is not None:
                self._hosts[own] = each.host

    def rank_of(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        if speaker.pid is not None:
            on_hosts = self._by_pid.get(speaker.pid, {})
            ranks = self._by_label.get(speaker.node._replace(pid=speaker.pid)) or {
                rank for host, rank in on_hosts.items() if speaker.host in ("", host)
            }
            if len(ranks) == 1:
                return min(ranks)
        if speaker.local_rank is not None:
            offset = self._offset(speaker.node)
            return None if offset is None else offset + speaker.local_rank
        if speaker.task is not None and self.tasks_are_ranks:
            return speaker.task
        return self._by_file.get(speaker.source)

    def _offset(self, node: Speaker) -> int | None:
        if node not in self._found_offsets:
            self._found_offsets[node] = self._find_offset(node)
        return self._found_offsets[node]

    def _find_offset(self, node: Speaker) -> int | None:
        """The rank of its local rank 0. Nodes have equally many workers, so theirs begin at multiples of that."""
        if offsets := self._offsets.get(node):
            return min(offsets) if len(offsets) == 1 else None
        seen = self._by_node.get(node)
        if not seen:
            is_only_node = not self._by_node and len(self._sizes) == 1 and not node.task
            self.has_taken_local_ranks |= is_only_node
            return 0 if is_only_node else None
        size = self._store.node_sizes.get(node, 0)
        if size > 1 and size >= self._sizes[node] and min(seen) // size == max(seen) // size:
            return min(seen) // size * size
        return 0 if min(seen) < max(self._sizes[node], max(seen) - min(seen) + 1) else None

    def node_host(self, speaker: Speaker) -> str:
        return speaker.host or self._task_hosts.get(speaker.task, "")

    def hosts_of(self, ranks: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self._hosts.get, ranks))))

    def ranks_on(self, host: str) -> list[int]:
        """Slurm has a host's short name, and torchrun may have its long one."""
        return sorted(rank for rank, own in self._hosts.items() if host in (own, own.partition(".")[0]))

    @property
    def is_world_size_stated(self) -> bool:
        return self._store.world_size == self.world_size > 0
