"""One rank on this node: its file, its process, and what has been seen of them."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from distobs.agent.accounts.accountant import Accountant
from distobs.agent.accounts.sampled_lines import SampledLines
from distobs.agent.handler_client import NATIVE_HANDLERS, HandlerClient, queries_device
from distobs.agent.rank.device_pace import DevicePace
from distobs.agent.rank.ending import add_status, read_crash, settle_worker
from distobs.agent.rank.file import RankFile
from distobs.agent.rank.learning import LearningRecord
from distobs.agent.rank.recorded import Recorded
from distobs.agent.rank.signs_of_work import SignsOfWork
from distobs.agent.rank.stderr_file import StderrFile
from distobs.agent.rank.trends import CpuDelays, Growth, Pace
from distobs.agent.rank.worker.calls import Calls
from distobs.export.prometheus import Exemplars
from distobs.host import procfs, source_text
from distobs.host.process import RankProcess, memory_of
from distobs.model.catalogue import STEP_BUCKETS
from distobs.model.frames.last_stacks import with_ending
from distobs.model.frames.origin import USER, origin
from distobs.model.frames.worker_errors import worker_error
from distobs.model.gpu_health import GpuHealth
from distobs.model.masking import secrets
from distobs.model.snapshot import (
    GIL_HELD_SECONDS,
    DeviceState,
    Ending,
    Error,
    Frames,
    Mark,
    Model,
    Stacks,
    WorkerState,
)
from distobs.protocol import dump_mark, layout, records, slots
from distobs.protocol.shapes import RawError, RawFrame
from distobs.protocol.slots import RankIdentity
from distobs.protocol.wire import Answer

_CHILDREN_SECONDS = 5.0


class _CpuSample(NamedTuple):
    at: float
    seconds: float


class Rank:
    """Owns a rank's file, its process and the way to its handlers, and keeps its trends and its ending."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = RankFile(path)
        self.cells = self.file.cells
        self.process = RankProcess(self.identity["process"])
        # A rank that is already dead shows no environment, but the agent has inherited one of its node's.
        self.secrets = secrets.secret_values(os.environ | self.process.environ)
        self.secrets += secrets.secret_arguments(self.process.command)
        secrets.remember(self.secrets)
        self.pace = Pace(lambda: (step.value for step in self.file.steps()))
        self.signs = SignsOfWork(self.process, self.cells)
        self.calls = Calls(self.cells)
        self.rivals: list[Rank] = []  # other processes that have joined under its number
        self.connected_store = ""
        self.device_pace = DevicePace()
        self.learning = LearningRecord(self.file, self.frames)
        self.sampled = SampledLines()
        self.accountant = Accountant(self.cells, self.process.started_at, self.identity)
        self.exemplars = Exemplars(STEP_BUCKETS)
        self.gpu: GpuHealth | None = None
        self.recorded = Recorded()
        self.rss: int | None = None
        self.children_rss = 0
        self._worker = HandlerClient(path)
        self.growth = Growth()
        self.device_growth = Growth()
        self._has_ended_an_epoch = False
        self.died_at: float | None = None
        self._final_ending: Ending | None = None
        self.stderr_file = StderrFile(self.process.pid)
        self._children: list[int] = []
        self._children_at = 0.0
        self._cpu: deque[_CpuSample] = deque(maxlen=3)
        self._stacks: dict[float, Stacks] = {}  # the latest, under the PROGRESS_AT at which they were taken
        self._raw_marks: list[slots.RawMark] | None = None
        self._marks: list[Mark] = []
        self._calls_seen = 0
        self.wait_counters = (0.0, b"")  # when they were read, and the answer

    @property
    def identity(self) -> RankIdentity:
        identity = self.file.slot(slots.IDENTITY)
        if identity is None:
            raise ValueError(f"{self.path} does not say which rank it is")
        return identity

    @property
    def number(self) -> int:
        return self.identity["rank"]

    @property
    def gone(self) -> bool:
        return self._final_ending is not None

    @property
    def stopped_at(self) -> float | None:
        return self.signs.stopped_at

    @property
    def marks(self) -> list[Mark]:
        raw = self.file.slot(slots.MARKS)
        if raw is not self._raw_marks:  # a slot gives the same object until it has a new document
            self._raw_marks = raw
            self._marks = msgspec.convert(raw or [], list[Mark])
        return self._marks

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
        now = time.monotonic()
        used = self.process.thread_cpu_seconds(self.thread)
        if used is None or not self._cpu or now - self._cpu[0].at < 0.5:
            return None
        return max(0.0, (used - self._cpu[0].seconds) / (now - self._cpu[0].at))

    @property
    def waits_on_device(self) -> bool:
        return self.cells[layout.DEVICE_STEPS] > 0 and self.cells[layout.DEVICE_PHASE_SECONDS + layout.WAIT] > 0

    @property
    def device(self) -> DeviceState | None:
        """None until the probe has found that the rank uses a GPU."""
        said = self.file.slot(slots.DEVICE_STATE)
        if said is None:
            return DeviceState() if self.file.slot(slots.DEVICE) else None
        error = secrets.mask_text(said["error"], self.secrets)
        if said["busy"] is None or said["progress_at"] != self.cells[layout.PROGRESS_AT] or self.stopped_at:
            return DeviceState(error=error)
        # The probe's threads see no change while another keeps the GIL.
        seen_until = self.died_at or time.monotonic()
        if seen_until - self.cells[layout.HEARTBEAT] > GIL_HELD_SECONDS:
            return DeviceState(error=error)
        return DeviceState(said["busy"], max(0.0, seen_until - said["changed_at"]), error)

    def frames(self, raw: Sequence[RawFrame] | None) -> Frames:
        return source_text.frames(raw or (), self.process)

    def _read_sources_early(self) -> None:
        """The script may be edited during a long run, and its file system may be what the job later hangs on."""
        calls = self.file.records(records.CALL)
        for call in islice(calls.values(), self._calls_seen, None):
            self.frames([frame for frame in call["frames"] if origin(frame[0]) == USER])
        self._calls_seen = len(calls)

    def error(self, raw: RawError | None) -> Error | None:
        if raw is None:
            return None
        message, *causes = (secrets.mask_text(text, self.secrets) for text in (raw["message"], *raw["causes"]))
        frames = self.frames(raw["frames"])
        lines = tuple(map(self.frames, raw.get("cause_frames", ())))
        if inner := worker_error(message):
            frames = self.frames(inner.frames) + frames
            return Error(
                inner.type, inner.message, frames, tuple(causes), raw["step"], inner.raised_in, cause_frames=lines
            )
        unused = tuple(secrets.mask_text(name, self.secrets) for name in raw.get("unused", ()))
        return Error(raw["type"], message, frames, tuple(causes), raw["step"], unused=unused, cause_frames=lines)

    @property
    def _worker_kind(self) -> float:
        return layout.NO_WORKER if "workers" in self.identity.get("blind", ()) else self.cells[layout.WORKER]

    def worker_state(self, now: float) -> WorkerState | None:
        if not self._worker_kind:
            return None
        is_idle = self.calls.is_idle(now, has_ended=self.gone)
        return WorkerState(is_idle, self._call_error() if is_idle else None)

    def _call_error(self) -> Error | None:
        return self.error(self.file.slot(slots.FAILURE)) if self.calls.raised_at else None

    def observe(self, now: float, throttled_seconds: float = 0.0) -> None:
        """Take the samples that trends are made of. Called once a second."""
        if self.gone:
            return
        self._read_sources_early()
        self.learning.observe(now)
        self.sampled.observe(self.file)
        used = self.process.thread_cpu_seconds(self.thread)
        if used is not None:
            self._cpu.append(_CpuSample(now, used))
        if now - self._children_at >= _CHILDREN_SECONDS:
            self._children_at = now
            self._children = self.process.children()
        own = memory_of(self.process.pid)
        children = list(filter(None, map(memory_of, self._children)))
        self.rss = own.resident if own else None
        self.children_rss = sum(child.resident for child in children)
        delays = CpuDelays(procfs.runnable_seconds(self.process.pid, self.thread), throttled_seconds)
        self.accountant.cpu_wait = max(self.accountant.cpu_wait, delays.runnable)
        has_stepped = self.pace.update(self.cells, now, self.waits_on_device, delays)
        self.signs.observe(now, self.thread, has_stepped)
        if self.cells[layout.EPOCHS] and not self._has_ended_an_epoch:  # what grew until now may have been a cache
            self._has_ended_an_epoch = True
            self.growth.restart()
            self.device_growth.restart()
        if has_stepped and own:
            self.device_pace.update(self.file)
            self.accountant.observe(now, self.device_pace.windows)
            self.growth.add(now, own.anonymous + sum(child.anonymous for child in children))
            if device := self.file.slot(slots.DEVICE):
                self.device_growth.add(now, device["cuda_allocated_bytes"])

    def has_left(self) -> bool:
        said = self.file.slot(slots.ENDING)
        return bool(said and (said.get("detached") or said.get("waits"))) or not self.process.is_alive()

    def announced_ending(self, for_good: bool) -> Ending | None:
        """What the rank wrote about its end, if that still holds. `for_good` says that it has left."""
        said = self.file.slot(slots.ENDING)
        if not said:
            return None
        if not said.get("orderly") and not said.get("detached") and said["at"] < self.cells[layout.PROGRESS_AT]:
            return None  # it carried on afterwards
        if not for_good and "code" in said and not said.get("orderly"):
            return None  # a call to exit can be caught
        return Ending(
            gone=for_good,
            code=said.get("code"),
            error=self.error(said.get("error")),
            exit_frames=self.frames(said.get("exit_frames")),
            called_exit=said.get("called_exit", False),
            orderly=said.get("orderly", False),
            detached=said.get("detached", False),
            age=time.monotonic() - said["at"],
        )

    def note_death(self, status: int | None, alone: bool, out_of_memory: bool) -> None:
        died_at = time.monotonic()
        ending = self.announced_ending(for_good=True) or Ending()
        ending.alone = alone
        if not ending.detached:
            own_code = ending.code if ending.called_exit else None
            add_status(ending, status)
            ending.out_of_memory = out_of_memory and ending.signal in ("SIGKILL", None) and ending.code is None
            crash = read_crash(self.path)
            ending.exit_frames = self.frames(crash.frames) or ending.exit_frames
            if crash.signal and status is None:
                ending.code = None
                ending.signal = crash.signal
            if ending.signal == "SIGABRT":
                ending.cuda_core = secrets.mask_text(self.identity.get("cuda_core", ""), self.secrets)
                self.stderr_file.find_watchdogs_reason(self.number, partial(self._note_watchdogs_reason, ending))
            has_exited = bool(own_code) and own_code == ending.code
            if self._worker_kind == layout.KEPT_ALIVE and not has_exited:
                error_age = died_at - (self.calls.raised_at or died_at)
                settle_worker(ending, self.calls.is_idle(died_at, has_ended=True), self._call_error(), error_age)
        self.died_at = died_at
        self._final_ending = ending
        self.rss = None
        self._worker.close()

    def _note_watchdogs_reason(self, ending: Ending, reason: str) -> None:
        ending.watchdog_said = secrets.mask_text(reason, self.secrets)

    def note_status(self, status: int | None) -> None:
        assert self._final_ending
        if not self._final_ending.dismissed_by:
            add_status(self._final_ending, status)

    def ending(self) -> Ending | None:
        ending = self._final_ending
        if ending is None or self.died_at is None:
            return self.announced_ending(for_good=False)
        ending.exit_frames = source_text.completed(ending.exit_frames, self.process)
        if ending.error is not None:
            frames = source_text.completed(ending.error.frames, self.process)
            lines = tuple(source_text.completed(each, self.process) for each in ending.error.cause_frames)
            ending.error = msgspec.structs.replace(ending.error, frames=frames, cause_frames=lines)
        return msgspec.structs.replace(ending, age=ending.age + time.monotonic() - self.died_at)

    def remember_stacks(self, taken: Stacks, progress: float) -> None:
        self._stacks = {progress: taken}

    def last_stacks(self) -> Stacks:
        """Of a rank that has ended: where it crashed or raised, or where it stood if it did not move again."""
        if taken := self._stacks.get(self.cells[layout.PROGRESS_AT]):
            return taken
        return with_ending(Stacks(), self.ending() or Ending(), self.process.pid)

    def lacks(self, feature: str) -> str | None:
        """The reason, if its torch cannot give that. The names are those of the probe's `absent_features`."""
        return self.identity.get("absent", {}).get(feature)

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
        if self.process.state() == "T":
            return Answer.failure("timeout", "the rank's process is stopped")
        if name not in NATIVE_HANDLERS and self.gil_age > GIL_HELD_SECONDS:
            return Answer.failure("timeout", f"the rank has held the GIL for {self.gil_age:.0f} s")
        return await self._worker.call(name, query, timeout, body)

    def remove(self) -> None:
        self._worker.close()
        self.process.close()
        sockets = (layout.TORCH_HANDLERS_SUFFIX, layout.OWN_HANDLERS_SUFFIX, ".pages")
        for suffix in (layout.RANK_SUFFIX, layout.SIGNALS_SUFFIX, ".crash", dump_mark.SUFFIX, *sockets):
            self.path.with_suffix(suffix).unlink(missing_ok=True)
