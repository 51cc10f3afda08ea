"""Splits a rank's steps by its GPU's times. The host's phases mislead there, as it runs ahead and waits in any sync."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from distobs.model.device_times import MICROSECOND, WORK_PHASES, DeviceWindow

_PARTS = ("input", "wait", "script", "compute")  # in the order in which a pause is laid at their door
_UNUSUAL = 3.0  # times the median: such a timed step had a checkpoint or an evaluation in it
_PAUSE_FACTOR = 1.5
# In its first steps the host waits for the GPU, as CUDA loads kernels, and so has no lead that would hide input.
_WARM_UP = 2


def _usual_step(windows: list[DeviceWindow]) -> dict[str, float]:
    """Input and the script's lines cost only as much as they leave the GPU idle."""
    longest = _UNUSUAL * statistics.median_low(window.length for window in windows)
    usual = [window for window in windows if window.length <= longest]

    def idle(phase: str) -> int:
        at = WORK_PHASES.index(phase)
        return sum(max(0, window.work[at] - window.busy[at]) for window in usual)

    totals = {"input": idle("input"), "wait": sum(window.wait for window in usual), "script": idle("other")}
    totals["compute"] = sum(window.length for window in usual) - sum(totals.values())
    return {part: total * MICROSECOND / len(usual) for part, total in totals.items()}


class DeviceSplit:
    """Owns what must be added to each of the host's parts to give the GPU's. The corrections add up to nothing."""

    def __init__(self) -> None:
        self.corrections: dict[str, float] = {}
        self._corrected = dict.fromkeys(_PARTS, 0.0)  # the host's totals so far
        self._steps = 0

    def update(self, host: Mapping[str, float], steps: int, windows: list[DeviceWindow]) -> None:
        """Until a step has been timed, the time waits for one."""
        plain = [window for window in windows if window.step > _WARM_UP and window.length and not window.compile]
        if not plain:
            return
        spent = {part: host[part] - self._corrected[part] for part in _PARTS}
        for part, seconds in _by_device(spent, steps - self._steps, _usual_step(plain)).items():
            self.corrections[part] = self.corrections.get(part, 0.0) + seconds - spent[part]
        self._corrected = {part: host[part] for part in _PARTS}
        self._steps = steps


def _by_device(spent: dict[str, float], steps: int, usual: dict[str, float]) -> dict[str, float]:
    """Only some steps are timed. A pause that those do not show goes where the host has spent it."""
    total = sum(spent.values())
    length = sum(usual.values())
    pause = total - steps * length if total > _PAUSE_FACTOR * (steps + 1) * length else 0.0
    split = {part: (total - pause) * seconds / length for part, seconds in usual.items()}
    for part in _PARTS:
        share = min(pause, max(0.0, spent[part] - split[part]))
        split[part] += share
        pause -= share
    return split
