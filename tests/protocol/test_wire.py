"""The bytes between an agent and an aggregator, which may be of different releases. The samples are a release's own."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from distobs.aggregator.cluster.links import RemoteLink
from distobs.model.runs.ledger import RankWays
from distobs.model.runs.record import Line, Traits
from distobs.model.snapshot import Call, Channel, Frame, Op, RankDetail, RankState, Stacks, Thread
from distobs.model.spans import RankSpans, Span
from distobs.protocol import deltas, requests, wire
from distobs.protocol.wire import Answer

SAMPLES = json.loads((Path(__file__).parent / "samples" / "protocol_1.json").read_text())
FRAME = Frame("train.py", 7, "main")
STATE = RankState(1, "host", "a", pid=9, steps=3, channels={"0": Channel("0", "collective", 2, 5)})
DETAIL = RankDetail(calls={0: Call("all_reduce", "0", frames=(FRAME,))}, ops=[Op(0, 2, 3)])
STACKS = Stacks([Thread("MainThread", (FRAME,), "training")], "py-spy")
SPANS = RankSpans(1, {"host.name": "host"}, {3: [Span("step", "t", "s", "p", 1, 2)]})
ROW = {"step": 1, "dump_index": 2, "name": "x", "kind": "tensor", "tags": "", "bytes": 4, "file": None, "stats": None}
WAYS = RankWays(Traits(loader_workers=2), {"input": [Line(file="train.py", line=7, share=0.5, samples=3)]})
MESSAGE = {"verdicts": [["id", "drop"]], "nonce": "00"}
EXCHANGES = {  # the request, its label in the metrics, and a reply
    "metrics": (requests.Metrics(openmetrics=True, node=False), "metrics", [wire.Piece("name", b"header", b"samples")]),
    "states": (requests.States(), "states", [STATE]),
    "details": (requests.Details(with_stacks=True), "details", [(STATE, DETAIL)]),
    "details of a few": (requests.Details(with_stacks=False, among=3), "details", [(STATE, DETAIL)]),
    "recorders": (requests.ReadRecorders(), "recorders", {1: True}),
    "stacks": (requests.TakeStacks(), "stacks", [([1], STACKS)]),
    "samples": (requests.SampleStacks(20), "samples", {1: [(FRAME,)]}),
    "flame": (requests.Flame(3), "flame", {1: wire.Profile([FRAME], [([0], 4)], "py-spy")}),
    "handler": (requests.CallHandler("ping"), "ping", {1: Answer(200, b"pong")}),
    "control": (requests.SendControl(MESSAGE), "control", {1: Answer.failure("timeout", "late")}),
    "slot": (requests.ReadSlot("knobs"), "knobs", {1: {"rows": [], "left_out": 0}}),
    "dumps": (requests.ListDumps(None, "x"), "dumps", {1: {"rows": [ROW], "more": False, "error": ""}}),
    "environment": (
        requests.ReadEnvironment(),
        "environment",
        {1: requests.RankEnvironment(["python"], {"RANK": "1"})},
    ),
    "ways": (requests.ReadWays(), "ways", {1: WAYS}),
    "stderr": (requests.ReadStderr(), "stderr", [requests.StderrTail([1], "/logs/job.err", "step 3")]),
    "store": (requests.ListStore(), "store", [("key", "value")]),
    "spans": (requests.StepSpans(("run", 0, "optimizer"), [3], None, export=True), "spans", [SPANS]),
    "busiest": (requests.Busiest(3), "busiest", [requests.BusyRank(0.5, 1)]),
}
MESSAGES = {
    "digest": wire.Digest(
        "a", "host", 9400, "epoch", 2, [STATE], "job", "run", details={1: DETAIL}, resumes=("run", 1)
    ),
    "delta": wire.Delta(0.5, msgspec.Raw(msgspec.msgpack.encode([deltas._position_of(STATE)])), [3]),
    "error": wire.Reply(0, error="failed"),
    "welcome": wire.Welcome("run", 1, "token", "host", [0]),
    "refusal": wire.Refusal("no"),
    "say": wire.Notice("say", ["line"]),
    "abort": wire.Notice("abort", ["line"]),
    "over": wire.Notice("over", ["line"], linger=True),
}


def stored(name, part):
    return bytes.fromhex(SAMPLES["exchanges"][name][part])


def test_every_request_has_a_sample():
    assert {type(request) for request, _, _ in EXCHANGES.values()} == set(requests.REQUESTS.values())


@pytest.mark.parametrize("name", SAMPLES["exchanges"])
def test_the_aggregator_asks_as_released_and_reads_the_released_reply(name):
    request, endpoint, result = EXCHANGES[name]
    sent = []

    async def send_bytes(frame):
        sent.append(frame)
        link.deliver(msgspec.msgpack.decode(stored(name, "reply"), type=wire.Upward))

    link = RemoteLink(SimpleNamespace(send_bytes=send_bytes), "elsewhere")
    assert asyncio.run(link.ask(request, [1], 2.5)) == result
    assert sent == [stored(name, "request")]
    assert request.endpoint == endpoint


@pytest.mark.parametrize("name", SAMPLES["exchanges"])
def test_an_agent_reads_the_released_request_and_replies_as_released(name):
    request, _, result = EXCHANGES[name]
    arrived = msgspec.msgpack.decode(stored(name, "request"), type=wire.Downward)
    assert requests.read_request(arrived.method, arrived.arguments) == request
    assert msgspec.msgpack.encode(wire.Reply(0, msgspec.Raw(msgspec.msgpack.encode(result)))) == stored(name, "reply")


@pytest.mark.parametrize("name", SAMPLES["messages"])
def test_a_message_is_written_and_read_as_released(name):
    released = bytes.fromhex(SAMPLES["messages"][name])
    # A map that may have over 15 fields gets the longer of msgpack's two headers, also when it has only 15.
    assert msgspec.msgpack.encode(MESSAGES[name]) in (released, released.replace(b"\x8f", b"\xde\x00\x0f", 1))
    assert msgspec.msgpack.decode(released, type=wire.Upward | wire.Downward) == MESSAGES[name]
