"""One rank on this node: its file, its process, and what has been seen of them."""

from __future__ import annotations

import os
import time
from collections import deque
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from distobs.agent.handler_client import NATIVE_HANDLERS, Worker, queries_device
from distobs.agent.rank import ending as rank_ending
from distobs.agent.rank.file import RankFile
from distobs.agent.rank.trends import Growth, Pace
from distobs.export.prometheus import Exemplars
from distobs.host import source_text
from distobs.host.process import Process, memory_of
from distobs.model import secrets
from distobs.model.catalogue import STEP_BUCKETS
from distobs.model.origin import USER, origin
from distobs.model.snapshot import GIL_HELD_SECONDS, Ending, Error, Frames, Mark, Model, Stacks, Thread
from distobs.protocol import layout
from distobs.protocol.slots import RankIdentity
from distobs.protocol.wire import Answer

_CHILDREN_SECONDS = 5.0


class Rank:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = RankFile(path)
        self.cells = self.file.cells
        self.process = Process(self.identity["process"])
        # A rank that is already dead shows no environment, but the agent has inherited one of its node's.
        self.secrets = secrets.secret_values(os.environ | self.process.environ)
        self.secrets += secrets.secret_arguments(self.process.command)
        secrets.remember(self.secrets)
        self.pace = Pace()
        self.exemplars = Exemplars(STEP_BUCKETS)
        self.rss: int | None = None
        self.children_rss = 0
        self.incomplete: tuple[float, dict[str, int]] | None = None
        self._worker = Worker(path)
        self.growth, self.device_growth = Growth(), Growth()
        self._children: tuple[float, list[int]] = (0.0, [])
        self._cpu: deque[tuple[float, float]] = deque(maxlen=3)
        self.stopped_at: float | None = None
        self._death: tuple[float, Ending] | None = None
        self._stacks: tuple[float, Stacks] | None = None
        self._marks: tuple[object, list[Mark]] = (None, [])
        self._calls_seen = 0
        self.wait_counters = (0.0, b"")  # when they were read, and the answer

    @property
    def identity(self) -> RankIdentity:
        identity: RankIdentity = self.file.slot("identity")
        return identity

    @property
    def number(self) -> int:
        return int(self.identity["rank"])

    @property
    def gone(self) -> bool:
        return self._death is not None

    @property
    def died_at(self) -> float | None:
        return self._death[0] if self._death else None

    @property
    def marks(self) -> list[Mark]:
        # A slot gives the same object until it has a new document.
        if (raw := self.file.slot("marks")) is not self._marks[0]:
            self._marks = (raw, msgspec.convert(raw or [], list[Mark]))
        return self._marks[1]

    @property
    def model(self) -> Model | None:
        raw = self.identity.get("model")
        return msgspec.convert({**raw, "frames": self.frames(raw["frames"])}, Model) if raw else None

    @property
    def thread(self) -> int:
        return int(self.cells[layout.THREAD]) or self.process.pid

    @property
    def gil_age(self) -> float:
        return max(0.0, time.monotonic() - self.cells[layout.HEARTBEAT])

    @property
    def last_sign_at(self) -> float:
        return max(self.cells[layout.HEARTBEAT], self.cells[layout.PROGRESS_AT])

    @property
    def cpu_share(self) -> float | None:
        now, used = time.monotonic(), self.process.thread_cpu_seconds(self.thread)
        if used is None or not self._cpu or now - self._cpu[0][0] < 0.5:
            return None
        return max(0.0, (used - self._cpu[0][1]) / (now - self._cpu[0][0]))

    @property
    def waits_on_device(self) -> bool:
        return self.cells[layout.DEVICE_STEPS] > 0 and self.cells[layout.DEVICE_PHASE_SECONDS + layout.WAIT] > 0

    def frames(self, raw: Any) -> Frames:
        return source_text.frames(raw or (), self.process)

    def _read_sources_early(self) -> None:
        """The script may be edited during a long run, and its file system may be what the job later hangs on."""
        calls = self.file.records("call")
        for call in islice(calls.values(), self._calls_seen, None):
            self.frames([frame for frame in call["frames"] if origin(frame[0]) == USER])
        self._calls_seen = len(calls)

    def error(self, raw: dict[str, Any] | None) -> Error | None:
        if raw is None:
            return None
        message, *causes = (secrets.mask_text(text, self.secrets) for text in (raw["message"], *raw["causes"]))
        return Error(raw["type"], message, self.frames(raw["frames"]), tuple(causes), raw["step"])

    def observe(self, now: float) -> None:
        """Take the samples that trends are made of. Called once a second."""
        if self.gone:
            return
        self._read_sources_early()
        fields = self.process.stat()
        stopped = bool(fields) and fields[0] in "Tt"
        self.stopped_at = (self.stopped_at or now) if stopped else None
        if (used := self.process.thread_cpu_seconds(self.thread)) is not None:
            self._cpu.append((now, used))
        if now - self._children[0] >= _CHILDREN_SECONDS:
            self._children = (now, self.process.children())
        own, children = memory_of(self.process.pid), [size for pid in self._children[1] if (size := memory_of(pid))]
        self.rss, self.children_rss = own[0] if own else None, sum(size[0] for size in children)
        if self.pace.update(self.cells, now, self.waits_on_device) and own:
            self.growth.add(now, own[1] + sum(size[1] for size in children))
            if device := self.file.slot("device"):
                self.device_growth.add(now, device.get("cuda_allocated_bytes", 0))

    def has_left(self) -> bool:
        return bool((self.file.slot("ending") or {}).get("detached")) or not self.process.is_alive()

    def note_death(self, status: int | None, alone: bool, out_of_memory: bool) -> None:
        self._death = (time.monotonic(), rank_ending.at_death(self, status, alone, out_of_memory))
        self.rss = None
        self._worker.close()

    def date_death(self, at: float) -> None:
        assert self._death
        self._death = (at, self._death[1])

    def note_status(self, status: int | None) -> None:
        assert self._death
        rank_ending.add_status(self._death[1], status)

    def ending(self) -> Ending | None:
        if self._death is None:
            return rank_ending.announced(self, for_good=False)
        died_at, ending = self._death
        ending.exit_frames = source_text.completed(ending.exit_frames, self.process)
        if ending.error is not None:
            frames = source_text.completed(ending.error.frames, self.process)
            ending.error = msgspec.structs.replace(ending.error, frames=frames)
        return msgspec.structs.replace(ending, age=ending.age + time.monotonic() - died_at)

    def remember_stacks(self, taken: Stacks, progress: float) -> None:
        self._stacks = (progress, taken)

    def last_stacks(self) -> Stacks:
        """Of a rank that has ended: where it crashed or raised, or where it stood if it did not move again."""
        ending = self.ending()
        if self._stacks and self._stacks[0] == self.cells[layout.PROGRESS_AT]:
            return self._stacks[1]
        frames = (ending.error.frames if ending.error else ending.exit_frames) if ending else ()
        threads = [Thread("At its end", frames, "training", self.process.pid)] if frames else []
        return Stacks(threads, "crash", error="" if frames else "the rank has ended")

    def lacks(self, feature: str) -> str | None:
        """The reason, if its torch cannot give that. The names are those of the probe's `absent_features`."""
        reason: str | None = self.identity.get("absent", {}).get(feature)
        return reason

    async def call(self, name: str, query: str, timeout: float, body: bytes = b"") -> Answer:
        if self.gone or self.cells[layout.EXITING]:
            return Answer.failure("dead", "the rank has ended" if self.gone else "the rank is exiting")
        if "handlers" in self.identity.get("blind", ()):
            why_off = self.identity.get("failures", {}).get("handlers", "the rank's handlers are turned off")
            return Answer.failure("absent", secrets.mask_text(why_off, self.secrets))
        if reason := self.lacks(name):
            return Answer.failure("absent", reason)
        if self.identity.get("capturing") and queries_device(name, query):
            return Answer.failure("busy", "the rank is capturing a CUDA graph")
        if self.process.stat()[:1] == ["T"]:
            return Answer.failure("timeout", "the rank's process is stopped")
        if name not in NATIVE_HANDLERS and self.gil_age > GIL_HELD_SECONDS:
            return Answer.failure("timeout", f"the rank has held the GIL for {self.gil_age:.0f} s")
        return await self._worker.call(name, query, timeout, body)

    def remove(self) -> None:
        self._worker.close()
        self.process.close()
        sockets = (layout.TORCH_HANDLERS_SUFFIX, layout.OWN_HANDLERS_SUFFIX, ".pages")
        for suffix in (layout.RANK_SUFFIX, ".crash", *sockets):
            self.path.with_suffix(suffix).unlink(missing_ok=True)
