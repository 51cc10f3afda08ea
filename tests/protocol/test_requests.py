"""What the classes of requests promise to those who declare one, and to those who ask."""

import asyncio
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest

from distobs.agent import node
from distobs.aggregator.cluster.fanout import FanOut
from distobs.aggregator.cluster.links import LocalLink
from distobs.aggregator.cluster.roster import Roster
from distobs.model.snapshot import RankState
from distobs.protocol import requests
from distobs.protocol.wire import Answer, Digest


def test_a_request_that_no_method_answers_fails_when_the_node_is_imported():
    with mock.patch.dict(requests.REQUESTS):

        class Temperature(requests.PerRankRequest[float], frozen=True):
            method = "temperature"

        with pytest.raises(TypeError, match="for Temperature"):
            runpy.run_path(node.__file__)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [("temperature", {}, "does not know the request"), ("flame", {"seconds": 3, "native": True}, "unknown field")],
)
def test_an_agent_refuses_what_only_a_later_release_knows(method, arguments, message):
    with pytest.raises(ValueError, match=message):
        requests.read_request(method, arguments)


def test_each_rank_that_was_asked_is_either_in_the_result_or_among_the_failures():
    roster = Roster()
    replies = {"a": {0: Answer(200, b"0"), 1: Answer.failure("busy", "later")}, "b": {2: Answer(200, b"2")}}
    for name, ranks in {"a": [0, 1], "b": [2, 3]}.items():
        link = LocalLink(SimpleNamespace(reply_to=mock.AsyncMock(return_value=replies[name])))
        roster.accept(Digest(name, name, 0, "epoch", 5, [RankState(rank) for rank in ranks]), link)
    fan_out = FanOut(roster)
    gathered = asyncio.run(fan_out.ask(requests.CallHandler("ping"), list(range(5)), 5))
    assert {rank: answer.text for rank, answer in gathered.result.items()} == {0: "0", 2: "2"}
    assert {rank: answer.text for rank, answer in gathered.failures.items()} == {
        1: "later",
        3: "it has just been replaced",
        4: "it has not reported to this agent",
    }
    assert fan_out.failures == {("ping", "busy"): 1, ("ping", "missing"): 1}
