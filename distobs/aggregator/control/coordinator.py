"""Runs an action on every rank at the end of one step, with no collective. The ranks' part is `probe/control.py`.

The ranks say where they are. The action is announced for a step well ahead of them. If every rank acknowledges
it with most of that lead still left, it is committed; else it is dropped. Each rank writes the outcome to its file.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypedDict

from distobs.aggregator.cluster.fanout import FanOut
from distobs.aggregator.cluster.slot_reading import read_slots, unreadable
from distobs.host import tasks
from distobs.model.ranks import name_ranks
from distobs.protocol import slots
from distobs.protocol.control import (
    REFUSED,
    Announcement,
    Answered,
    Asked,
    ControlAction,
    ControlMessage,
    ControlQuestion,
    ControlReply,
    Decision,
    Payload,
)
from distobs.protocol.conversion import convert
from distobs.protocol.requests import SendControl
from distobs.protocol.wire import Answer

ANSWER_SECONDS = 3.0
ASKING_SECONDS = 8.0  # a first question makes the rank import the action
LEAD_SECONDS = 1.0
LEAD_ROUND_TRIPS = 10
TRIES = 3
KEPT_CHANGES = 50
MAX_WAITING = 8
_MOST_NAMED = 8  # groups of ranks in one message


class RefusedError(Exception):
    """The request itself is wrong, so asking again would not help."""


class SilenceError(RefusedError):
    """Some ranks are frozen, dead or out of reach."""


class _CalledOffError(Exception):
    """The ranks could not agree on a step. `ranks` are those to blame."""

    def __init__(self, reason: str, ranks: list[int]) -> None:
        super().__init__(reason)
        self.ranks = ranks


class ChangeDocument(TypedDict):
    state: str
    first_step: int | None
    ranks: list[int]
    message: str


@dataclass
class Change:
    """One proposal of an action, and how far it has come. Only its coordinator alters it."""

    action: str
    payload: Any  # of that action's type; `Coordinator.changes_of` gives it typed
    title: str  # for people, as in "knob lr = 0.1"
    attempt: int
    id: str = ""
    step: int = 0  # it runs at this step's end
    state: str = "announced"  # then called_off, or committed; then applied, missed or abandoned
    message: str = ""
    ranks: list[int] = field(default_factory=list)  # those that the message blames
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self, seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.settled.wait(), seconds)

    def document(self) -> ChangeDocument:
        first_step = self.step + 1 if self.step and self.state != "called_off" else None
        return {"state": self.state, "first_step": first_step, "ranks": self.ranks, "message": self.message}


@dataclass
class Proposed(Generic[Payload]):
    change: Change
    payload: Payload


@dataclass
class RankAnswer(Generic[Answered]):
    position: ControlReply
    answer: Answered


@dataclass
class _Unconfirmed:
    decision: Decision
    ranks: set[int]


class Coordinator:
    """Agrees on one change at a time. Owns a job's recent changes, and the decisions that ranks have yet to confirm."""

    def __init__(self, fan_out: FanOut, say: Callable[[str], None]) -> None:
        self.changes: deque[Change] = deque(maxlen=KEPT_CHANGES)
        self.roster = fan_out.roster
        self.say = say
        self.knobs_set: dict[int, set[str]] = {}  # names, by attempt
        self.starting_capture = asyncio.Lock()  # from the check that none is open until the new one is
        self._fan_out = fan_out
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._unconfirmed: dict[str, _Unconfirmed] = {}  # by the ids of changes
        self._proposals: set[asyncio.Task[Change]] = set()

    async def propose(self, action: ControlAction[Payload], payload: Payload, title: str, now: bool = False) -> Change:
        """Returns once it is committed or called off. With `now`, it runs on a handler's thread, at no step."""
        if self._waiting >= MAX_WAITING:
            raise RefusedError(f"{MAX_WAITING} other changes are being announced; try again")
        self._waiting += 1
        # A caller that goes away must not leave a change half committed.
        proposing = asyncio.create_task(self._propose(Change(action.name, payload, title, self.roster.attempt), now))
        self._proposals.add(proposing)
        proposing.add_done_callback(self._proposals.discard)
        return await asyncio.shield(proposing)

    def changes_of(self, action: ControlAction[Payload]) -> list[Proposed[Payload]]:
        return [Proposed(change, change.payload) for change in self.changes if change.action == action.name]

    async def ask(self, question: ControlQuestion[Asked, Answered], asked: Asked) -> dict[int, RankAnswer[Answered]]:
        """Raises RefusedError unless every rank answers."""
        answers = await self._send(self._all, {"ask": question.action.name, "question": asked}, ASKING_SECONDS)
        if not answers:
            raise RefusedError("the job is starting or restarting")
        silent = _silent_ranks(answers)
        answered = {}
        for rank in sorted(answers.keys() - silent.keys()):
            reply = _reply(answers[rank])
            try:
                answered[rank] = RankAnswer(reply, convert(reply["answer"], question.answer))
            except ValueError as error:
                silent[rank] = unreadable(error).text[:200]
        if silent:
            raise SilenceError(_by_text(silent, "{ranks} did not answer ({text})"))
        return answered

    async def hurry(self, change: Change) -> None:
        """Run a committed change at once on the ranks that have not reached its step, as in a job that hangs."""
        if change.state == "committed":
            await self._decide(change, "now")

    async def _propose(self, change: Change, now: bool) -> Change:
        try:
            async with self._turn:
                await self._agree(change, now)
                change.state = "committed"
                when = "now" if now else f"from step {change.step + 1}"
                self._tell(change, f"{when}: acknowledged by {name_ranks(self._all)}")
                await self._decide(change, "now" if now else "commit")
            tasks.spawn(self._follow(change))
        except _CalledOffError as error:
            self._settle(change, "called_off", f"is called off, and nothing has changed: {error}", error.ranks)
        finally:
            self._waiting -= 1
        self.changes.append(change)
        return change

    @property
    def _all(self) -> list[int]:
        return list(range(self.roster.world_size))

    async def _agree(self, change: Change, now: bool) -> None:
        least = 2
        for _ in range(TRIES):
            began = time.monotonic()
            before = await self._positions(change, {}, now)
            seconds = max(LEAD_SECONDS, LEAD_ROUND_TRIPS * (time.monotonic() - began))
            lead = max(least, self._steps_in(seconds, before))
            start = max(each["steps"] for each in before.values())
            change.id = secrets.token_hex(8)
            change.step = 0 if now else max(start + lead, *(each["last_due"] for each in before.values()))
            announcement = Announcement(id=change.id, name=change.action, payload=change.payload, step=change.step)
            try:
                after = await self._positions(change, {"announce": announcement}, now)
            except (_CalledOffError, RefusedError):
                self._drop(change)
                raise
            # The commit takes about as long as this did, so it has twice the time that it needs.
            hasty = [rank for rank, each in after.items() if each["steps"] - start > max(1, lead // 3)]
            if now or not hasty:
                return
            self._drop(change)
            least = 8 * (max(each["steps"] for each in after.values()) - start)
        raise _CalledOffError(f"{name_ranks(hasty)} came too close to the step, {TRIES} times", hasty)

    def _steps_in(self, seconds: float, positions: dict[int, ControlReply]) -> int:
        """A long first step spoils the mean, so the recent pace counts too."""
        paces = [each["pace"] for each in positions.values()]
        paces += [state.step_seconds for state in self.roster.states().known.values()]
        return 1 + math.ceil(seconds / min(filter(None, paces), default=seconds))

    async def _positions(self, change: Change, message: ControlMessage, now: bool) -> dict[int, ControlReply]:
        answers = await self._send(self._all, message)
        if self.roster.attempt != change.attempt or not answers:
            raise _CalledOffError("the job is starting or restarting", [])
        if silent := _silent_ranks(answers):
            raise _CalledOffError(_by_text(silent, "{ranks} did not acknowledge it ({text})"), sorted(silent))
        positions = {rank: _reply(answer) for rank, answer in answers.items()}
        modes = {rank: each["mode"] or "off" for rank, each in positions.items()}
        if not now and (len(set(modes.values())) > 1 or "off" in modes.values()):
            counting = _by_text(modes, "{ranks}: {text}")
            raise _CalledOffError(f"the ranks have no common count of steps ({counting})", sorted(modes))
        return positions

    async def _send(
        self, ranks: list[int], message: ControlMessage, seconds: float = ANSWER_SECONDS
    ) -> dict[int, Answer]:
        decisions = [(id, each.decision) for id, each in self._unconfirmed.items()]
        # Equal requests that overlap are shared, and an earlier one's answers would be stale.
        message = message | {"verdicts": decisions, "nonce": secrets.token_hex(4)}
        gathered = await self._fan_out.ask(SendControl(message), ranks, seconds)
        answers = gathered.failures | {rank: _checked(answer) for rank, answer in gathered.result.items()}
        heard = {rank for rank, answer in answers.items() if not answer.reason}
        for id, decision in decisions:
            unconfirmed = self._unconfirmed.get(id)
            if unconfirmed and unconfirmed.decision == decision:
                unconfirmed.ranks -= heard
                if not unconfirmed.ranks:
                    del self._unconfirmed[id]
        return {rank: answers[rank] for rank in ranks}

    async def _decide(self, change: Change, decision: Decision) -> None:
        self._unconfirmed[change.id] = _Unconfirmed(decision, set(self._all))
        await self._send(self._all, {})

    async def _repeat_decision(self, id: str) -> None:
        if id in self._unconfirmed:
            await self._send(sorted(self._unconfirmed[id].ranks), {})

    def _drop(self, change: Change) -> None:
        """Nothing hangs on this: a rank that does not hear it never hears a commit either."""
        dropped = [id for id, each in self._unconfirmed.items() if each.decision == "drop"]
        for old in dropped[:-KEPT_CHANGES]:
            del self._unconfirmed[old]
        self._unconfirmed[change.id] = _Unconfirmed("drop", set(self._all))
        tasks.spawn(self._repeat_drop(change.id))

    async def _repeat_drop(self, id: str) -> None:
        for pause in (0, 1, 2, 4, 8, 16):
            await asyncio.sleep(pause)
            await self._repeat_decision(id)

    async def _follow(self, change: Change) -> None:
        """Repeats the commit to ranks that have not confirmed it, until each has run the action or has ended."""
        awaited = set(self._all)
        late: dict[int, str] = {}
        told: set[int] = set()
        pause = 0.05
        while awaited and self.roster.is_at(change.attempt):
            await self._repeat_decision(change.id)
            unconfirmed = self._unconfirmed.get(change.id)
            unsure = sorted(awaited & unconfirmed.ranks) if unconfirmed else []
            if unsure and not change.ranks:
                self._tell(change, f"is committed, but {name_ranks(unsure)} may miss it: no confirmation yet", unsure)
            ended = {rank for rank, state in self.roster.states().known.items() if not state.alive}
            await self._read_outcomes(change, awaited, late)
            if awaited <= ended:
                break
            if late.keys() - told:  # now, since ranks that differ may never end another step
                told.update(late)
                self._tell(change, f"is being MISSED: {_by_text(late, '{ranks} {text}')}", sorted(late))
            pause = min(1.0, 1.3 * pause)
            await asyncio.sleep(pause)
        self._unconfirmed.pop(change.id, None)
        due = f"from step {change.step + 1}" if change.step else "now"
        if late:
            missed = _by_text(late, "{ranks} {text}")
            self._settle(change, "missed", f"was MISSED: it was due {due}, but {missed}", sorted(late))
        elif awaited:
            self._settle(change, "abandoned", f"was due {due}, but {name_ranks(awaited)} ended first", sorted(awaited))
        else:
            change.state = "applied"
            change.ranks = []
            change.message = f"{change.title} {due}: in effect on {name_ranks(self._all)}"
            change.settled.set()

    async def _read_outcomes(self, change: Change, awaited: set[int], late: dict[int, str]) -> None:
        """Takes the ranks that have run it out of `awaited`, and notes in `late` those that missed its step."""
        reading = await read_slots(self._fan_out, slots.CONTROL, sorted(awaited), ANSWER_SECONDS)
        for rank, outcomes in reading.documents.items():
            for each in outcomes or ():
                if each.id != change.id:
                    continue
                if each.outcome == "overdue":
                    late[rank] = "heard of it too late"
                    continue
                awaited.discard(rank)
                if each.outcome == "applied":
                    late.pop(rank, None)
                elif each.trouble:
                    late[rank] = f"failed with {each.trouble}"
                else:
                    late[rank] = f"followed from step {each.step + 1}"

    def _tell(self, change: Change, text: str, ranks: list[int] | None = None) -> None:
        change.message = f"{change.title} {text}"
        change.ranks = ranks or []
        self.say(f"warning: {change.message}" if ranks is not None else change.message)

    def _settle(self, change: Change, state: str, text: str, ranks: list[int]) -> None:
        change.state = state
        self._tell(change, text, ranks)
        change.settled.set()


def _reply(answer: Answer) -> ControlReply:
    return convert(json.loads(answer.body), ControlReply)


def _checked(answer: Answer) -> Answer:
    try:
        if answer.status != REFUSED:
            _reply(answer)
        return answer
    except (ValueError, RecursionError) as error:
        return unreadable(error)


def _silent_ranks(answers: dict[int, Answer]) -> dict[int, str]:
    """Why each gave no reply. Raises RefusedError if a rank refuses."""
    for answer in answers.values():
        if answer.status == REFUSED:
            raise RefusedError(answer.text)
    return {rank: answer.text[:200] for rank, answer in answers.items() if answer.reason}


def _by_text(texts: dict[int, str], form: str) -> str:
    groups: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        groups.setdefault(text, []).append(rank)
    parts = [form.format(ranks=name_ranks(ranks), text=text) for text, ranks in groups.items()]
    if len(parts) > _MOST_NAMED:
        parts[_MOST_NAMED:] = ["and more"]
    return "; ".join(parts)
