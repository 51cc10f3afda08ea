"""Runs an action on every rank at the end of one step, with no collective. Its other half is `probe/control.py`.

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
from typing import Any

from distobs.aggregator.cluster import slot_reading
from distobs.aggregator.cluster.fanout import FanOut
from distobs.host import tasks
from distobs.model.ranks import name_ranks
from distobs.protocol.control import ControlReply
from distobs.protocol.conversion import convert
from distobs.protocol.wire import Answer

ANSWER_SECONDS = 3.0
ASKING_SECONDS = 8.0  # a first question makes the rank import the action
LEAD_SECONDS = 1.0
LEAD_ROUND_TRIPS = 10
TRIES = 3
KEPT_CHANGES = 50
MAX_WAITING = 8
_REFUSED = 422


class RefusedError(Exception):
    """The request itself is wrong, so asking again would not help."""


class SilenceError(RefusedError):
    """Some ranks are frozen, dead or out of reach."""


class _CalledOffError(Exception):
    def __init__(self, reason: str, ranks: list[int]) -> None:
        super().__init__(reason)
        self.ranks = ranks


@dataclass
class Change:
    action: str
    payload: Any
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

    def document(self) -> dict[str, Any]:
        first_step = self.step + 1 if self.step and self.state != "called_off" else None
        return {"state": self.state, "first_step": first_step, "ranks": self.ranks, "message": self.message}


class Coordinator:
    def __init__(self, fan_out: FanOut, say: Callable[[str], None]) -> None:
        self.changes: deque[Change] = deque(maxlen=KEPT_CHANGES)
        self.roster, self.say, self._fan_out = fan_out.roster, say, fan_out
        self._turn, self._waiting = asyncio.Lock(), 0
        self._verdicts: dict[str, tuple[str, set[int]]] = {}  # with the ranks that have not confirmed each yet
        self._proposals: set[asyncio.Task[Change]] = set()
        self.knobs_set: dict[int, set[str]] = {}  # names, by attempt

    async def propose(self, action: str, payload: Any, title: str, now: bool = False) -> Change:
        """Returns once it is committed or called off. With `now`, it runs on a handler's thread, at no step."""
        if self._waiting >= MAX_WAITING:
            raise RefusedError(f"{MAX_WAITING} other changes are being announced; try again")
        self._waiting += 1
        # A caller that goes away must not leave a change half committed.
        proposing = asyncio.create_task(self._propose(Change(action, payload, title, self.roster.attempt), now))
        self._proposals.add(proposing)
        proposing.add_done_callback(self._proposals.discard)
        return await asyncio.shield(proposing)

    async def ask(self, action: str, question: Any) -> dict[int, Any]:
        """Each rank's position, with the action's `answer`. Raises RefusedError unless all of them give one."""
        answers = await self._send(self._all, {"ask": action, "question": question}, ASKING_SECONDS)
        if not answers:
            raise RefusedError("the job is starting or restarting")
        if refusal := next((answer for answer in answers.values() if answer.status == _REFUSED), None):
            raise RefusedError(refusal.text)
        if silent := {rank: answer.text[:200] for rank, answer in answers.items() if answer.reason}:
            raise SilenceError(_by_text(silent, "{ranks} did not answer ({text})"))
        return {rank: json.loads(answer.body) for rank, answer in answers.items()}

    async def hurry(self, change: Change) -> None:
        """Run a committed change at once on the ranks that have not reached its step, as in a job that hangs."""
        if change.state == "committed":
            await self._pronounce(change, "now")

    async def _propose(self, change: Change, now: bool) -> Change:
        try:
            async with self._turn:
                await self._agree(change, now)
                change.state = "committed"
                when = "now" if now else f"from step {change.step + 1}"
                self._tell(change, f"{when}: acknowledged by {name_ranks(self._all)}")
                await self._pronounce(change, "now" if now else "commit")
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
            lead, start = max(least, self._steps_in(seconds, before)), max(each["steps"] for each in before.values())
            change.id = secrets.token_hex(8)
            change.step = 0 if now else max(start + lead, *(each["last_due"] for each in before.values()))
            announcement = {"id": change.id, "name": change.action, "payload": change.payload, "step": change.step}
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

    def _steps_in(self, seconds: float, positions: dict[int, Any]) -> int:
        """A long first step spoils the mean, so the recent pace counts too."""
        paces = [each["pace"] for each in positions.values()]
        paces += [state.step_seconds for state in self.roster.states()[0].values()]
        return 1 + math.ceil(seconds / min(filter(None, paces), default=seconds))

    async def _positions(self, change: Change, message: dict[str, Any], now: bool) -> dict[int, Any]:
        answers = await self._send(self._all, message)
        if self.roster.attempt != change.attempt or not answers:
            raise _CalledOffError("the job is starting or restarting", [])
        if refusal := next((answer for answer in answers.values() if answer.status == _REFUSED), None):
            raise RefusedError(refusal.text)
        if silent := {rank: answer.text[:200] for rank, answer in answers.items() if answer.reason}:
            raise _CalledOffError(_by_text(silent, "{ranks} did not acknowledge it ({text})"), sorted(silent))
        positions = {rank: json.loads(answer.body) for rank, answer in answers.items()}
        modes = {rank: each["mode"] or "off" for rank, each in positions.items()}
        if not now and (len(set(modes.values())) > 1 or "off" in modes.values()):
            counting = _by_text(modes, "{ranks}: {text}")
            raise _CalledOffError(f"the ranks have no common count of steps ({counting})", sorted(modes))
        return positions

    async def _send(
        self, ranks: list[int], message: dict[str, Any], seconds: float = ANSWER_SECONDS
    ) -> dict[int, Answer]:
        verdicts = [(id, verdict) for id, (verdict, _) in self._verdicts.items()]
        # Equal fetches that overlap are shared, and an earlier one's answers would be stale.
        message = message | {"verdicts": verdicts, "nonce": secrets.token_hex(4)}
        fetched = await self._fan_out.fetch("control", ranks, seconds, message=message)
        answers = fetched.failures | {rank: _checked(each) for said in fetched.results for rank, each in said.items()}
        heard = {rank for rank, answer in answers.items() if not answer.reason}
        for id, verdict in verdicts:
            if id in self._verdicts and self._verdicts[id][0] == verdict:
                self._verdicts[id][1].difference_update(heard)
                if not self._verdicts[id][1]:
                    del self._verdicts[id]
        return {rank: answers.get(rank) or Answer.failure("missing", "it has just been replaced") for rank in ranks}

    async def _pronounce(self, change: Change, verdict: str) -> None:
        self._verdicts[change.id] = (verdict, set(self._all))
        await self._send(self._all, {})

    def _drop(self, change: Change) -> None:
        """Nothing hangs on this: a rank that does not hear it never hears a commit either."""
        for old in [id for id, (verdict, _) in self._verdicts.items() if verdict == "drop"][:-KEPT_CHANGES]:
            del self._verdicts[old]
        self._verdicts[change.id] = ("drop", set(self._all))
        tasks.spawn(self._repeat_drop(change.id))

    async def _repeat_drop(self, id: str) -> None:
        for pause in (0, 1, 2, 4, 8, 16):
            await asyncio.sleep(pause)
            if id in self._verdicts:
                await self._send(sorted(self._verdicts[id][1]), {})

    async def _follow(self, change: Change) -> None:
        """Repeats the commit to ranks that have not confirmed it, until each has run the action or has ended."""
        awaited, pause, late, told = set(self._all), 0.05, dict[int, str](), set[int]()
        while awaited and self.roster.is_at(change.attempt):
            if change.id in self._verdicts:
                await self._send(sorted(self._verdicts[change.id][1]), {})
            unsure = sorted(awaited & self._verdicts.get(change.id, ("", set()))[1])
            if unsure and not change.ranks:
                self._tell(change, f"is committed, but {name_ranks(unsure)} may miss it: no confirmation yet", unsure)
            ended = {rank for rank, state in self.roster.states()[0].items() if not state.alive}
            slots, _ = await slot_reading.read_slots(self._fan_out, "control", sorted(awaited), ANSWER_SECONDS)
            for rank, outcomes in slots.items():
                for _, outcome, step, trouble in (each for each in outcomes or () if each[0] == change.id):
                    if outcome == "overdue":
                        late[rank] = "heard of it too late"
                        continue
                    awaited.discard(rank)
                    if outcome == "applied":
                        late.pop(rank, None)
                    else:
                        late[rank] = f"failed with {trouble}" if trouble else f"followed from step {step + 1}"
            if awaited <= ended:
                break
            if late.keys() - told:  # now, since ranks that differ may never end another step
                told.update(late)
                self._tell(change, f"is being MISSED: {_by_text(late, '{ranks} {text}')}", sorted(late))
            await asyncio.sleep(pause := min(1.0, 1.3 * pause))
        self._verdicts.pop(change.id, None)
        due = f"from step {change.step + 1}" if change.step else "now"
        if late:
            missed = _by_text(late, "{ranks} {text}")
            self._settle(change, "missed", f"was MISSED: it was due {due}, but {missed}", sorted(late))
        elif awaited:
            self._settle(change, "abandoned", f"was due {due}, but {name_ranks(awaited)} ended first", sorted(awaited))
        else:
            change.state, change.ranks = "applied", []
            change.message = f"{change.title} {due}: in effect on {name_ranks(self._all)}"
            change.settled.set()

    def _tell(self, change: Change, text: str, ranks: list[int] | None = None) -> None:
        change.message, change.ranks = f"{change.title} {text}", ranks or []
        self.say(f"warning: {change.message}" if ranks is not None else change.message)

    def _settle(self, change: Change, state: str, text: str, ranks: list[int]) -> None:
        change.state = state
        self._tell(change, text, ranks)
        change.settled.set()


def _checked(answer: Answer) -> Answer:
    try:
        if not answer.reason and answer.status != _REFUSED:
            convert(json.loads(answer.body), ControlReply)
        return answer
    except (ValueError, RecursionError) as error:
        return slot_reading.unreadable(error)


def _by_text(texts: dict[int, str], form: str) -> str:
    groups: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        groups.setdefault(text, []).append(rank)
    parts = [form.format(ranks=name_ranks(ranks), text=text) for text, ranks in groups.items()]
    return "; ".join(parts[:8]) + "; and more" * (len(parts) > 8)
