"""Works out a rank's ledger from its cells."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

from distobs.agent.accounts.device_split import DeviceSplit
from distobs.host import runtime
from distobs.host.process import started_at
from distobs.model.device_times import DeviceWindow
from distobs.model.runs.ledger import LARGEST_AMOUNT, OWN_PARTS, Ledger
from distobs.model.snapshot import RankState
from distobs.protocol import layout
from distobs.protocol.layout import ASIDES, CHECKPOINT, EVALUATION, OTHER, PHASES, WAIT
from distobs.protocol.slots import RankIdentity

_PART_OF_PHASE = ("script", "input", "compute", "compute", "compute", "wait")
_PART_OF_ASIDE = ("unseen", "setup", "evaluation", "checkpoint", "compile", "gc")


def _bounded(amount: float) -> float:
    """The cells are read while the rank writes them, and a damaged file may hold anything."""
    return round(min(max(0.0, amount), LARGEST_AMOUNT), 4)


def _launch_seconds(identity: RankIdentity, began_at: float) -> float:
    """Any other parent, such as a notebook, may have done anything before it started this job."""
    is_torchrun = bool(identity["restart"]) and runtime.is_alive(identity["launcher"])
    return began_at - started_at(identity["launcher"]) if is_torchrun else 0.0


class Accountant:
    """One for each rank, on the agent's event loop. Only the split by a GPU's times has any memory."""

    def __init__(self, cells: Sequence[float], began_at: float, identity: RankIdentity) -> None:
        self._cells = cells
        self._began_at = began_at
        self._launch = _launch_seconds(identity, began_at)
        self._device = DeviceSplit()
        self.cpu_wait = 0.0  # see `Ledger`

    def note_launch(self, at: float) -> None:
        """When `distobs run` started the command, which may be long before the launcher."""
        self._launch = max(self._launch, self._began_at - at)

    @property
    def input_seconds(self) -> float:
        return self._by_host(time.monotonic(), has_ended=False)["input"]

    def observe(self, now: float, windows: list[DeviceWindow]) -> None:
        """Called when steps have ended."""
        if windows:
            self._device.update(self._by_host(now, has_ended=False), int(self._cells[layout.STEPS]), windows)

    def ledger(self, state: RankState, now: float, samples: Counter[str]) -> Ledger:
        cells = self._cells
        seconds = self._by_host(now, has_ended=state.ending is not None)
        for part, correction in self._device.corrections.items():
            seconds[part] += correction
        _sort_out_by_samples(seconds, samples)
        self._split_start_up(seconds, now)
        seconds = _without_debts(seconds)
        if "steps" in state.blind:
            rest = "script" if state.steps else "setup"
            seconds["unseen"] += seconds[rest]
            seconds[rest] = 0.0
        ending = state.ending
        return Ledger(
            clock=ending.age - (time.monotonic() - now) if ending and ending.gone else state.uptime,
            launch=_bounded(self._launch),
            now_in="unseen" if "steps" in state.blind else self._now_in(),
            on_device=bool(self._device.corrections),
            steps=int(_bounded(state.steps)),
            stepped=_bounded(cells[layout.STEP_AT] - cells[layout.FIRST_STEP_AT]) if state.steps else 0.0,
            saved_step=int(_bounded(cells[layout.SAVED_STEP])),
            first_step=int(_bounded(cells[layout.RESUMED_STEP] - 1)) if cells[layout.RESUMED_STEP] else None,
            cpu_wait=_bounded(self.cpu_wait),
            **{part: _bounded(spent) for part, spent in seconds.items()},
        )

    @property
    def _has_stepped(self) -> bool:
        return bool(self._cells[layout.STEPS] and self._cells[layout.FIRST_STEP_AT])

    def _now_in(self) -> str:
        if aside := int(self._cells[layout.ASIDE]):
            return _PART_OF_ASIDE[aside]
        return _PART_OF_PHASE[int(self._cells[layout.PHASE])] if self._has_stepped else "setup"

    def _by_host(self, now: float, has_ended: bool) -> dict[str, float]:
        """All of start-up is in `setup`."""
        cells = self._cells
        seconds = dict.fromkeys(OWN_PARTS, 0.0)
        phases_from = cells[layout.FIRST_PHASE_AT] or now
        seconds["compile"] = cells[layout.EARLY_COMPILE_SECONDS]
        seconds["setup"] = phases_from - self._began_at - seconds["compile"]
        ended = cells[layout.PHASE_SECONDS : layout.PHASE_SECONDS + len(PHASES)]
        current = int(cells[layout.PHASE])
        totals = list(ended)
        totals[current] += now - phases_from - sum(ended)
        booked = cells[layout.ASIDE_FROM : layout.ASIDE_FROM + len(PHASES)]
        asides = list(cells[layout.ASIDE_SECONDS : layout.ASIDE_FROM])
        under_way = int(cells[layout.ASIDE])
        for phase, total in enumerate(totals):
            own = asides[phase :: len(PHASES)]
            # What follows an evaluation's last pass belongs to it only if training goes on afterwards.
            if under_way == CHECKPOINT or (under_way == EVALUATION and phase != OTHER):
                own[under_way] += max(0.0, total - booked[phase])
            elif under_way == EVALUATION:
                own[under_way] += max(0.0, ended[phase] - booked[phase])
            for kind in range(len(ASIDES)):
                is_waiting = kind == EVALUATION and phase == WAIT
                seconds["evaluation_wait" if is_waiting else _PART_OF_ASIDE[kind]] += own[kind]
            seconds[_PART_OF_PHASE[phase] if self._has_stepped else "setup"] += total - sum(own)
        # What follows an evaluation's last pass has been booked with it, a worker's wait for its next call too.
        for part in ("script", "evaluation"):
            idle = max(0.0, min(seconds[part], cells[layout.IDLE_SECONDS] - seconds["idle"]))
            seconds["idle"] += idle
            seconds[part] -= idle
        if has_ended and self._has_stepped and current == OTHER:
            since = min(totals[OTHER] - max(ended[OTHER], booked[OTHER]), now - cells[layout.IDLE_SEEN_AT])
            seconds["exit"] = max(0.0, min(seconds["script"], since))
            seconds["script"] -= seconds["exit"]
        return seconds

    def _split_start_up(self, seconds: dict[str, float], now: float) -> None:
        cells = self._cells
        meeting_since = cells[layout.RENDEZVOUS_SINCE]
        until_torch = max(0.0, (cells[layout.TORCH_IMPORTED_AT] or now) - self._began_at)
        for part, spent in (
            ("rendezvous", cells[layout.RENDEZVOUS_SECONDS] + (now - meeting_since if meeting_since else 0.0)),
            ("imports", until_torch + cells[layout.LATER_IMPORT_SECONDS]),
        ):
            seconds[part] = max(0.0, min(spent, seconds["setup"]))
            seconds["setup"] -= seconds[part]


def _without_debts(seconds: dict[str, float]) -> dict[str, float]:
    """If two asides claim the same moment, their phase comes out negative. The whole must stay the process's age."""
    positive = {part: max(0.0, spent) for part, spent in seconds.items()}
    scale = sum(seconds.values()) / (sum(positive.values()) or 1.0)
    return {part: spent * scale for part, spent in positive.items()}


def _sort_out_by_samples(seconds: dict[str, float], samples: Counter[str]) -> None:
    """Outside the phases, only samples tell the script's own lines from a framework's saving or a loss function."""
    for activity, part in (("saving", "script"), ("gathering", "wait")):
        saving = max(0.0, min(seconds[part], samples[activity] * layout.HEARTBEAT_SECONDS))
        seconds["checkpoint"] += saving
        seconds[part] -= saving
    if samples["computing"]:
        computing = seconds["script"] * samples["computing"] / (samples["computing"] + samples["script"])
        seconds["compute"] += computing
        seconds["script"] -= computing
