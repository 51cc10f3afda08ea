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

from distobs.probe.hooks import interrupts
from distobs.probe.log import warn
from distobs.probe.session import session
from distobs.probe.shm.live_slot import LiveSlot
from distobs.probe.shm.metrics import record_metric
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout

MAX_OPEN = 32
KEPT_OUTCOMES = 160
UNDECIDED_SECONDS = 30.0
OVERDUE_SECONDS = 0.25
# An action's name: its module, imported at the first announcement, and the counter of its outcomes, if it has one.
ACTIONS: dict[str, tuple[str, str | None]] = {
    "knob": ("distobs.probe.knobs", "knob_changes_total"),
    "dumper": ("distobs.dumper.sglang.remote", None),
    "capture": ("distobs.dumper.live.action", None),
}


class Action(Protocol):
    def check(self, payload: Any) -> None:
        """On a handler's thread. Raises ValueError to refuse. Must change nothing: the rest may be called off."""

    def run(self, payload: Any) -> None:
        """On the training thread at the step's end. On a handler's thread if the aggregator says `now`."""

    def answer(self, question: Any) -> Any:
        """On a handler's thread. Needed only if the aggregator has questions for this action."""


def _action(name: str) -> Action:
    if name not in ACTIONS:
        raise ValueError(f"this rank's distobs does not know the action {name!r}")
    action: Any = importlib.import_module(ACTIONS[name][0])
    return action  # type: ignore[no-any-return]


@dataclass
class _Change:
    id: str
    name: str
    action: Action
    payload: Any
    step: int
    due_since: float | None = None  # when it was first seen waiting past its step
    overdue: bool = False


class Control:
    def __init__(self) -> None:
        self._announced: dict[str, _Change] = {}
        self._committed: dict[str, _Change] = {}  # in the order in which they must run
        self._outcomes: deque[tuple[str, str, int, str]] = deque(maxlen=KEPT_OUTCOMES)
        self._slot = LiveSlot(self._publish)
        session.chores.extend((self._look_for_undecided, self._look_for_overdue))

    def forget(self) -> None:
        self._announced, self._committed = {}, {}
        clock.after_step.pop(self._step_ended, None)

    def receive(self, body: bytes | str) -> tuple[int, bytes]:
        """Every message may carry verdicts, so that none is overtaken by a later change."""
        message = json.loads(body)
        for id, verdict in message.get("verdicts", ()):
            self._decide(id, verdict)
        try:
            if "announce" in message:
                self._announce(**message["announce"])
            answer = _action(message["ask"]).answer(message["question"]) if "ask" in message else None
        except ValueError as error:
            return 422, str(error).encode(errors="replace")
        steps, counting = clock.steps, Source.all.get("steps")
        position = {
            "steps": steps,
            "pace": recorder.cells[layout.STEP_SECONDS] / steps if steps else None,
            "mode": layout.STEP_MODES[clock.mode] if counting and counting.on else None,
            "last_due": max((change.step for change in list(self._committed.values())), default=0),
            "answer": answer,
        }
        return 200, json.dumps(position).encode()

    def _announce(self, id: str, name: str, payload: Any, step: int) -> None:
        action = _action(name)
        if len(self._committed) >= MAX_OPEN:
            raise ValueError(f"{MAX_OPEN} changes are already waiting for their step")
        action.check(payload)
        for old in list(self._announced)[:-MAX_OPEN]:
            self._announced.pop(old, None)
        self._announced[id] = _Change(id, name, action, payload, step)

    def _decide(self, id: str, verdict: str) -> None:
        change = self._announced.pop(id, None)
        if verdict == "drop":
            return
        if change is not None:
            self._committed[id] = change
            clock.after_step[self._step_ended] = None
        if verdict == "now" and (change := self._committed.pop(id, None)):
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

    def _run(self, change: _Change, outcome: str) -> None:
        trouble = ""
        try:
            change.action.run(change.payload)
        except BaseException as error:
            if interrupts.is_interruption(error):  # the peers have made this change, so try again after the next step
                self._committed = {change.id: change, **self._committed}
                raise
            outcome, trouble = "missed", ascii(error)[:100]
        self._outcomes.append((change.id, outcome, clock.steps, trouble))
        self._slot.refresh()
        if counter := ACTIONS[change.name][1]:
            record_metric(counter, outcome=outcome)

    def _publish(self) -> None:
        outcomes = list(self._outcomes)
        while not recorder.publish("control", outcomes):
            del outcomes[: 1 + len(outcomes) // 8]

    def _look_for_overdue(self) -> None:
        """A missed commit can itself hang the job, and then no step ends at which to report it."""
        for change in list(self._committed.values()):
            if 0 < change.step <= clock.steps and not change.overdue:
                change.due_since = change.due_since or monotonic()
                if monotonic() - change.due_since > OVERDUE_SECONDS:
                    change.overdue = True
                    self._outcomes.append((change.id, "overdue", clock.steps, ""))
                    self._slot.refresh()

    def _look_for_undecided(self) -> None:
        """If the aggregator died halfway through a commit, nobody else is left to say so."""
        for change in list(self._announced.values()):
            if clock.steps >= change.step:
                change.due_since = change.due_since or monotonic()
                if monotonic() - change.due_since > UNDECIDED_SECONDS:
                    message = (
                        f"rank {session.identity.get('rank')} never heard whether the {change.name} change after "
                        f"step {change.step} was committed, and has not made it. Other ranks may have."
                    )
                    warn(change.id, message)


control = Control()
