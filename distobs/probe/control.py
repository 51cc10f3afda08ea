"""A rank's part in running an action on every rank at the end of one step. See `aggregator/control/coordinator.py`.

Messages arrive on the worker server's threads. The training thread only looks at a queue, and never waits.
"""

from __future__ import annotations

import importlib
import json
from collections import deque
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts
from distobs.probe.log import warn
from distobs.probe.shm.live_slot import LiveSlot
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.handlers.handler_server import HandlerReply
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout, slots
from distobs.protocol.control import (
    CAPTURE,
    DUMPER,
    KNOB,
    REFUSED,
    Announcement,
    ControlMessage,
    ControlReply,
    Decision,
)
from distobs.protocol.slots import ChangeOutcome

MAX_OPEN = 32
KEPT_OUTCOMES = 160
UNDECIDED_SECONDS = 30.0
OVERDUE_SECONDS = 0.25
# The module that carries out each action. It is imported at the first message for it.
ACTIONS = {
    KNOB.name: "distobs.probe.knobs",
    DUMPER.name: "distobs.dumper.sglang.remote",
    CAPTURE.name: "distobs.dumper.live.action",
}


class ActionModule(Protocol):
    """`protocol/control.py` has the types for each action. A module may also have `count(outcome)`, for a metric."""

    def check(self, payload: Any) -> None:
        """On a handler's thread. Raises ValueError to refuse. Must change nothing: the rest may be called off."""

    def run(self, payload: Any) -> None:
        """On the training thread at the step's end. On a handler's thread if the aggregator says `now`."""

    def answer(self, question: Any) -> Any:
        """On a handler's thread. Needed only if the aggregator has questions for this action."""


def _action(name: str) -> ActionModule:
    if name not in ACTIONS:
        raise ValueError(f"this rank's distobs does not know the action {name!r}")
    return importlib.import_module(ACTIONS[name])


@dataclass
class _PendingChange:
    id: str
    name: str
    action: ActionModule
    payload: Any
    step: int
    due_since: float | None = None  # when it was first seen waiting past its step
    overdue: bool = False


class Control:
    """Owns the changes that this rank has heard of, and their outcomes.

    Handlers' threads add changes, the training thread runs them, and the heartbeat thread looks for stuck ones.
    """

    def __init__(self) -> None:
        self._announced: dict[str, _PendingChange] = {}
        self._committed: dict[str, _PendingChange] = {}  # in the order in which they must run
        self._outcomes: deque[ChangeOutcome] = deque(maxlen=KEPT_OUTCOMES)
        self._slot = LiveSlot(self._publish)
        attachment.periodic_tasks.extend((self._look_for_undecided, self._look_for_overdue))

    def forget(self) -> None:
        self._announced = {}
        self._committed = {}
        clock.after_step.pop(self._step_ended, None)

    def receive(self, body: bytes | str) -> HandlerReply:
        """Every message may carry decisions, so that none is overtaken by a later change."""
        message: ControlMessage = json.loads(body)
        for id, decision in message.get("verdicts", ()):
            self._decide(id, decision)
        try:
            if "announce" in message:
                self._announce(message["announce"])
            answer = _action(message["ask"]).answer(message["question"]) if "ask" in message else None
        except ValueError as error:
            return HandlerReply(REFUSED, str(error).encode(errors="replace"))
        steps = clock.steps
        reply: ControlReply = {
            "steps": steps,
            "pace": recorder.cells[layout.STEP_SECONDS] / steps if steps else None,
            "mode": layout.STEP_MODES[clock.mode] if clock.is_counting else None,
            "last_due": max((change.step for change in list(self._committed.values())), default=0),
            "answer": answer,
        }
        return HandlerReply(200, json.dumps(reply).encode())

    def _announce(self, announced: Announcement) -> None:
        action = _action(announced["name"])
        if len(self._committed) >= MAX_OPEN:
            raise ValueError(f"{MAX_OPEN} changes are already waiting for their step")
        action.check(announced["payload"])
        for old in list(self._announced)[:-MAX_OPEN]:
            self._announced.pop(old, None)
        self._announced[announced["id"]] = _PendingChange(action=action, **announced)

    def _decide(self, id: str, decision: Decision) -> None:
        change = self._announced.pop(id, None)
        if decision == "drop":
            return
        if change is not None:
            self._committed[id] = change
            clock.after_step[self._step_ended] = None
        if decision == "now":
            change = self._committed.pop(id, None)
            if change:
                self._run(change, "applied")

    def _step_ended(self) -> None:
        for change in list(self._committed.values()):
            if change.step > clock.steps:
                return
            # A commit that came too late still runs: the ranks then differ for some steps rather than for good.
            if self._committed.pop(change.id, None):
                self._run(change, "applied" if change.step == clock.steps else "missed")
        clock.after_step.pop(self._step_ended, None)
        if self._committed:  # one has arrived meanwhile
            clock.after_step[self._step_ended] = None

    def _run(self, change: _PendingChange, outcome: str) -> None:
        trouble = ""
        try:
            change.action.run(change.payload)
        except BaseException as error:
            if interrupts.is_interruption(error):  # the peers have made this change, so try again after the next step
                self._committed = {change.id: change, **self._committed}
                raise
            outcome = "missed"
            trouble = ascii(error)[:100]
        self._outcomes.append(ChangeOutcome(change.id, outcome, clock.steps, trouble))
        self._slot.refresh()
        if count := getattr(change.action, "count", None):
            count(outcome)

    def _publish(self) -> None:
        outcomes = list(self._outcomes)
        while not recorder.publish(slots.CONTROL, outcomes):
            del outcomes[: 1 + len(outcomes) // 8]

    def _look_for_overdue(self) -> None:
        """A missed commit can itself hang the job, and then no step ends at which to report it."""
        for change in list(self._committed.values()):
            if 0 < change.step <= clock.steps and not change.overdue:
                change.due_since = change.due_since or monotonic()
                if monotonic() - change.due_since > OVERDUE_SECONDS:
                    change.overdue = True
                    self._outcomes.append(ChangeOutcome(change.id, "overdue", clock.steps, ""))
                    self._slot.refresh()

    def _look_for_undecided(self) -> None:
        """If the aggregator died halfway through a commit, nobody else is left to say so."""
        for change in list(self._announced.values()):
            if clock.steps >= change.step:
                change.due_since = change.due_since or monotonic()
                if monotonic() - change.due_since > UNDECIDED_SECONDS:
                    message = (
                        f"rank {attachment.rank} never heard whether the {change.name} change after "
                        f"step {change.step} was committed, and has not made it. Other ranks may have."
                    )
                    warn(change.id, message)


control = Control()
