"""The agreement on a step, between the real coordinator and a real rank's half, over a link that misbehaves."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest

from distobs.aggregator.cluster.fanout import Gathered
from distobs.aggregator.cluster.roster import RankStates
from distobs.aggregator.control.coordinator import Coordinator
from distobs.probe import control as probe
from distobs.protocol.control import ControlAction
from distobs.protocol.requests import ReadSlot
from distobs.protocol.wire import Answer

ACT = ControlAction("act")


class OneRank:
    """Stands in for the fan-out. `meddle` sees each message first, and loses it by returning True."""

    def __init__(self, monkeypatch):
        self.clock, self.ran, self.counted, self.said = (
            SimpleNamespace(steps=10, mode=2, is_counting=True, after_step={}),
            [],
            [],
            [],
        )
        self.meddle = lambda message: False
        action = SimpleNamespace(check=lambda _: None, run=lambda payload: self.ran.append((payload, self.clock.steps)))
        action.count = self.counted.append
        monkeypatch.setitem(sys.modules, "an_action", action)
        monkeypatch.setitem(probe.ACTIONS, "act", "an_action")
        monkeypatch.setattr(probe, "clock", self.clock)
        self.control = probe.Control()
        self.roster = SimpleNamespace(
            attempt=0, world_size=1, states=lambda: RankStates({}, []), is_at=lambda attempt: attempt == 0
        )
        self.coordinator = Coordinator(self, self.said.append)

    def step(self, count):
        for _ in range(count):
            self.clock.steps += 1
            for call in list(self.clock.after_step):
                call()

    async def ask(self, request, ranks, timeout):
        if isinstance(request, ReadSlot):
            return Gathered({0: list(self.control._outcomes)}, {})
        if self.meddle(request.message):
            return Gathered({}, {0: Answer.failure("timeout", "lost")})
        return Gathered({0: Answer(*self.control.receive(json.dumps(request.message)))}, {})

    def change(self, then=lambda change: asyncio.sleep(0), **options):
        async def make():
            change = await self.coordinator.propose(ACT, "it", "the change", **options)
            await asyncio.wait_for(then(change), 60)
            await change.wait(30)
            return change

        return asyncio.run(make())


@pytest.fixture
def rank(monkeypatch):
    return OneRank(monkeypatch)


def test_a_commit_that_comes_late_is_repeated_run_and_reported_as_missed(rank):
    async def pass_the_step(change):
        rank.step(change.step - rank.clock.steps + 3)
        assert not rank.ran
        while not rank.said[-1].endswith("no confirmation yet"):
            await asyncio.sleep(0.01)
        rank.meddle = lambda message: False
        while not rank.clock.after_step:
            await asyncio.sleep(0.01)
        rank.step(2)

    rank.meddle = lambda message: bool(message["verdicts"])
    change = rank.change(pass_the_step)
    assert (change.state, change.ranks, rank.counted) == ("missed", [0], ["missed"])
    assert rank.ran == [("it", change.step + 4)]
    assert f"rank 0 followed from step {change.step + 5}" in rank.said[-1]
    assert not rank.clock.after_step


def test_a_missed_commit_is_reported_even_if_no_further_step_ends(rank):
    async def hang_past_the_step(change):
        rank.step(change.step - rank.clock.steps)
        rank.meddle = lambda message: False
        while "being MISSED" not in rank.said[-1]:
            rank.control._look_for_overdue()
            await asyncio.sleep(0.01)
        assert rank.said[-1].endswith("rank 0 heard of it too late") and not rank.ran
        rank.step(1)

    rank.meddle = lambda message: bool(message["verdicts"])
    assert rank.change(hang_past_the_step).state == "missed"


def test_a_rank_that_outruns_the_announcement_gets_a_later_step(rank):
    async def reach(change):
        rank.step(change.step - rank.clock.steps)

    rank.meddle = lambda message: "announce" in message and rank.step(5)
    change = rank.change(reach)
    assert (change.state, rank.ran) == ("applied", [("it", change.step)])
    assert change.step > 30


def test_an_announcement_whose_acknowledgement_is_lost_never_runs(rank):
    rank.meddle = lambda message: "announce" in message and rank.control.receive(json.dumps(message))
    change = rank.change()
    rank.step(100)
    assert (change.state, change.ranks, rank.ran) == ("called_off", [0], [])


def test_a_job_that_hangs_can_run_an_action_at_once(rank):
    async def both():
        first = await rank.coordinator.propose(ACT, "now", "one", now=True)
        second = await rank.coordinator.propose(ACT, "hurried", "another")
        assert rank.ran == [("now", 10)]
        await rank.coordinator.hurry(second)
        await asyncio.gather(first.wait(30), second.wait(30))
        return first.state, second.state

    assert asyncio.run(both()) == ("applied", "applied")
    rank.step(100)
    assert rank.ran == [("now", 10), ("hurried", 10)]
