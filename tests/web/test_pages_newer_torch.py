"""The pages that newer torch has added, against stand-ins for its handlers. tests/release has the real ones."""

import asyncio
import json
from unittest import mock

import pytest
from aiohttp import web

from distobs.agent import handlers
from distobs.aggregator.cluster.fanout import Gathered
from distobs.model.snapshot import Group
from distobs.protocol.wire import Answer
from distobs.web.pages.page import PageRequest
from distobs.web.query import Query
from distobs.web.registry import PAGES


def build(name, answers, may_act=True, **arguments):
    """The page's result, and the calls that it made."""
    calls = []

    async def handler(handler, ranks, timeout, query=""):
        calls.append((handler, ranks, query))
        return {rank: Answer(200, json.dumps(answers.get((handler, rank), {})).encode()) for rank in ranks}

    async def ask(call, ranks, timeout):
        return Gathered(await handler(call.name, ranks, timeout, call.query), {})

    job = mock.Mock(all_ranks=[0, 1, 2])
    job.fan_out = mock.Mock(handler=handler, ask=ask)
    job.snapshot().ranks = dict.fromkeys(job.all_ranks, mock.Mock(groups={"0": Group([(0, 3, 1)], "")}))
    request = PageRequest(job, [0, 1], Query(arguments, PAGES[name].arguments), 1, lambda level: may_act)
    return asyncio.run(PAGES[name].build(request)), calls


@pytest.mark.parametrize("name", ["fr_trace", "fr_trace_json", "fr_dump_file"])
def test_the_backend_is_passed_on_and_must_be_a_name(name):
    assert [query for _, _, query in build(name, {})[1]] == ["backend=gloo"]
    assert [query for _, _, query in build(name, {}, backend="xccl")[1]] == ["backend=xccl"]
    with pytest.raises(web.HTTPBadRequest):
        build(name, {}, backend="gloo&other=1")


def test_an_unhealthy_rank_makes_all_dump_its_backends_if_the_asker_may():
    answers = {("c10d_health_check", 1): {"healthy": False, "unhealthy_backends": ["xccl", 3, "nccl2"]}}
    result, calls = build("c10d_health_check", answers)
    assert calls[1:] == [("fr_dump_file", [0, 1, 2], f"backend={name}") for name in ("nccl2", "xccl")]
    assert (result.data["unhealthy"], list(result.data["dumps"])) == ([1], [0, 1, 2])
    result, calls = build("c10d_health_check", answers, may_act=False)
    assert (len(calls), result.data["unhealthy"], result.data["dumps"]) == (1, [1], {})
    assert len(build("c10d_health_check", {})[1]) == 1


def test_an_older_torch_does_not_pass_gloo_off_as_another_backend():
    rank = mock.Mock(lacks={"backend": "too old"}.get, call=mock.AsyncMock(return_value=Answer(200, b"{}")))

    def ask(backend):
        return asyncio.run(handlers.call(rank, None, "fr_trace_json", f"backend={backend}", 1, b""))

    assert (ask("nccl").reason, ask("nccl").text, ask("gloo").status) == ("absent", "too old", 200)


@pytest.mark.parametrize(("completed", "missing"), [("7", []), ("-1", [1])])
def test_a_dump_without_the_finished_operations_does_not_show_that_one_was_never_issued(completed, missing):
    entry = {"process_group": ["0", ""], "collective_seq_id": 7, "profiling_name": "gloo:all_reduce", "retired": False}
    dumps = [{"entries": [entry]}, {"pg_status": {"0": {"last_completed_collective": completed}}}]
    result, _ = build("fr_trace", {("fr_trace_json", rank): dump for rank, dump in enumerate(dumps)})
    assert result.data["groups"][0].collectives[0].missing == missing


@pytest.mark.parametrize(
    ("torchs", "ours", "chosen"),
    [
        (Answer(200, b'{"retired":true}'), Answer(200, b"all"), 0),
        (Answer(200, b'{"retired":false}'), Answer(200, b"all"), 1),
        (Answer(200, b'{"retired":false}'), Answer.failure("timeout", "the GIL is held"), 0),
        (Answer(200, b"{}"), Answer.failure("absent", "it is off"), 1),
        (Answer.failure("absent", "no handler"), Answer.failure("timeout", "the GIL is held"), 1),
    ],
)
def test_gloos_recorder_comes_from_the_handler_that_can_say_most(torchs, ours, chosen):
    rank = mock.Mock(lacks={}.get, call=mock.AsyncMock(side_effect=[torchs, ours]))
    assert asyncio.run(handlers.call(rank, None, "fr_trace_json", "", 1, b"")) is (torchs, ours)[chosen]


@pytest.mark.parametrize(
    ("op", "sizes", "state"),
    [
        ("gloo:all_reduce", ([2, 3], [6]), "completed"),
        ("nccl:_broadcast_oop", ([4], [6]), "completed"),
        ("nccl:scatter", ([4], [0]), "completed"),  # TorchComms records the root's list as the input
        ("c10d:allgather", ([4], [6]), "completed"),  # the hook records an uneven one whole
        ("nccl:all_to_all", ([4], [6]), "completed"),
        ("nccl:coalesced", ([4], [6]), "completed"),
        ("gloo:all_reduce", ([4], [6]), "mismatch"),
        ("gloo:all_gather", ([4], [6]), "mismatch"),
    ],
)
def test_the_recorders_page_marks_only_sizes_that_must_agree(op, sizes, state):
    entry = {"process_group": ["0", ""], "collective_seq_id": 1, "profiling_name": op, "retired": True}
    dumps = [{"entries": [entry | {"input_sizes": [size], "input_dtypes": ["Float"]}]} for size in sizes]
    result, _ = build("fr_trace", {("fr_trace_json", rank): dump for rank, dump in enumerate(dumps)})
    assert [row.state for row in result.data["groups"][0].collectives] == [state]
