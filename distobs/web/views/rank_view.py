"""What is said of one rank, on its page and in an incident's file. A figure that it has not shown is left out."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from distobs.aggregator.overview import stands_still
from distobs.diagnosis.analysis.view import Issued
from distobs.diagnosis.wording import name_op, own_frames, step_of
from distobs.model.overview import RUNNING, WAITING
from distobs.model.snapshot import Ending, Frame, Op, RankDetail, RankState
from distobs.model.text import duration, size
from distobs.web.views.charts import say_loss
from distobs.web.views.figures import per_step
from distobs.web.views.rank_map import CLASSES

MOST_OPERATIONS = 12
IDLE_SECONDS = 2.0
_DOING = {"input": "loading input", "forward": "in forward", "backward": "in backward", "optimizer": "in the optimizer"}
_WAITING = {"send": "in a send", "recv": "in a receive", "create": "in a group's creation"}


def activity(state: RankState | None) -> str:
    if state is None:
        return "no report"
    if state.ending is not None and (state.ending.gone or state.ending.error):
        return _ending(state.ending)
    if state.stopped_for:
        return "stopped"
    if not state.uptime:
        return ""
    if state.between_calls and state.worker:
        lasted = f" for {duration(state.idle)}" if state.idle >= IDLE_SECONDS else ""
        return f"idle{lasted}" + (f", after {state.worker.error.type}" if state.worker.error else "")
    doing = _DOING.get(state.phase, "running")
    if state.waiting or state.phase == "wait":
        channel = state.channels.get(state.waiting[0]) if state.waiting else None
        doing = _WAITING.get(channel.kind if channel else "", "in a collective")
    if state.idle < IDLE_SECONDS or (doing == "running" and not stands_still(state)):
        return doing
    return f"{'no step or collective' if doing == 'running' else doing} for {duration(state.idle)}"


def on_tile(state: RankState | None, look: str) -> str:
    """A healthy rank's tile does not change in the course of a step, however long that takes."""
    if state is not None and look == CLASSES[RUNNING]:
        if not stands_still(state):
            return "running"
        if not state.steps and "steps" not in state.blind:
            return "running; no step has ended yet"
    doing = activity(state)
    return f"waiting {doing}" if look == CLASSES[WAITING] and doing.startswith("in ") else doing


def _ending(ending: Ending) -> str:
    if ending.detached:
        return "no longer watched"
    if ending.error:
        return f"raised {ending.error.type}"
    if ending.mid_call and not ending.signal:
        return "ended in the middle of a call"
    if ending.out_of_memory:
        return "killed for want of memory"
    if ending.signal:
        return f"ended by {ending.signal}"
    return "ended" if ending.code is None else f"exited with status {ending.code}"


def figures(state: RankState) -> dict[str, str]:
    def time(seconds: float | None, suffix: str = "") -> str:
        return "" if seconds is None else duration(seconds) + suffix

    samples = state.work.samples if state.work else state.samples
    known = {
        "Steps": f"{state.steps:,}" if state.steps or (state.uptime and "steps" not in state.blind) else "",
        "Step time": time(state.step_seconds),
        "Last step": time(state.step_age, " ago") if state.alive else "",
        "Input wait": time(per_step(state, "input"), " a step"),
        "Wait for peers": time(per_step(state, "wait"), " a step"),
        "Loss": "" if state.step_loss is None else say_loss(state.step_loss),
        "Samples": f"{samples:,}" if samples else "",
        "Tokens": f"{state.work.tokens:,}" if state.work and state.work.tokens else "",
        "Memory": "" if state.rss is None else size(state.rss),
    }
    return {name: text for name, text in known.items() if text}


def say_tensor(op: Op) -> str:
    count = f"[{op.elements}]" if op.elements >= 0 else ""
    return op.dtype + (op.shape or count) if op.dtype else ""


@dataclass
class Operation:
    name: str
    group: str
    number: int
    step: int | None
    tensor: str
    where: Frame | None
    age: float
    note: str


def last_operations(state: RankState, detail: RankDetail) -> list[Operation]:
    """The newest first; also the one that it waits for, however old."""
    unfinished = Counter(detail.incomplete)
    rows = []
    for place, op in enumerate(reversed(detail.ops)):
        call = detail.calls[op.call]
        note = "unfinished" if unfinished[call.channel] > 0 else ""
        note = "waiting" if state.waiting == (call.channel, op.seq) else note
        unfinished[call.channel] -= 1
        if place < MOST_OPERATIONS or note == "waiting" or (note and not unfinished[call.channel]):
            issued = Issued(state.rank, op, call)
            channel = state.channels.get(call.channel)
            where = next(iter(own_frames(call.frames)), None)
            group = channel.group if channel else call.channel
            rows.append(Operation(name_op(issued), group, op.seq, step_of(issued), say_tensor(op), where, op.age, note))
    return rows
