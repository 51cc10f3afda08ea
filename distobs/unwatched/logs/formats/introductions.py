"""What a job says about itself as it starts: how many ranks it has, and where they run."""

from __future__ import annotations

import re

from distobs.unwatched.logs.clues import ClueStore
from distobs.unwatched.logs.formats.patterns import LogLine, PatternReader, on


class IntroductionReader(PatternReader):
    """Keeps the size of NCCL's largest communicator, in which a rank's number is its global one."""

    def __init__(self, store: ClueStore) -> None:
        super().__init__(store)
        self._largest = 0

    @on(
        " nranks ",
        r"(?<![\w.-])([\w.-]{1,253}):(\d{1,9}):\d+ \[\d+\] NCCL INFO .{0,80}?rank (\d{1,6}) nranks (\d{1,6})",
    )
    def _communicator(self, line: LogLine, found: re.Match[str]) -> None:
        size = int(found[4])
        if size > self._store.world_size and self._largest:
            self._store.hosts.clear()
            self._store.pids.clear()
        self._largest = max(self._largest, size)
        if size >= self._store.world_size:
            self._store.world_size = size
            self._store.locate(int(found[3]), found[1], int(found[2]))

    @on("world_rank=", r"ip=([\w.:-]{1,64}), pid=(\d{1,9})\) world_rank=(\d{1,6})")
    def _ray_worker(self, line: LogLine, found: re.Match[str]) -> None:
        self._store.locate(int(found[3]), found[1], int(found[2]))
        self._store.world_size = max(self._store.world_size, int(found[3]) + 1)

    @on("[Gloo] Rank ", r"Expected number of connected peer ranks is : (\d{1,6})(?![\d\[])")
    def _gloo(self, line: LogLine, found: re.Match[str]) -> None:
        # Ranks print this number and its line's end apart, so two ranks' numbers can run together.
        if f"is connected to {found[1]} peer" in line.text:
            self._store.world_size = max(self._store.world_size, int(found[1]) + 1)

    @on("orld", r"(?<![\w-])(?<!local )(?<!parallel )[Ww]orld[_ ][Ss]ize['\"]?(?: ?[=:] ?| \.+ | is | )(\d{1,6})\b")
    @on("WORLD_SIZE", r"(?<!\w)WORLD_SIZE['\"]? ?[=:] ?['\"]?(\d{1,6})\b")
    @on("MEMBER: ", r"GLOBAL_RANK: \d+, MEMBER: \d+/(\d{1,6})\b")
    def _world_size(self, line: LogLine, found: re.Match[str]) -> None:
        self._store.world_size = max(self._store.world_size, int(found[1]))
        if placed := re.search(
            r"(?<![\w-])rank[ =:]{1,2}(\d{1,6})\b.{0,60}?host(?:name)?[=:] ?([\w.-]{1,253})", line.text, re.A
        ):
            self._store.locate(int(placed[1]), placed[2])
