"""The target for what agents answer when the aggregator asks, followed into each page and loop that asks."""

import asyncio
import contextlib
import tempfile
from types import SimpleNamespace
from unittest import mock

import msgspec
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from distobs import config
from distobs.agent.node import Node
from distobs.aggregator.cluster.links import RemoteLink
from distobs.aggregator.cluster.roster import NodeRefusedError
from distobs.aggregator.control.coordinator import RefusedError
from distobs.aggregator.job import Job
from distobs.aggregator.traces import step_traces
from distobs.aggregator.watch.evidence import Evidence
from distobs.aggregator.watch.loop import Watch
from distobs.diagnosis import diagnose
from distobs.host import tasks
from distobs.model.findings import Finding
from distobs.protocol import control, deltas
from distobs.protocol.requests import read_request
from distobs.protocol.wire import Delta, Digest, Reply, Request
from distobs.web import registry
from distobs.web.context import CONTEXT, Frontend
from fuzz import trees
from support import jobs

SCRIPT = """
import distobs
from distobs import dumper
rank = toy.join()
model, optimizer = toy.ddp()
compiled = torch.compile(lambda x: (x + 1, print(end=""), x * rank), backend="eager", dynamic=False)
for size, batch in enumerate(toy.batches(3), start=1):
    compiled(torch.ones(size))
    dumper.dump("inputs", batch[0])
    distobs.knob("scale", 1.0), distobs.knob("mode", "fast")
    toy.train_step(model, optimizer, batch)
reached("trained")
gate("capture")
for batch in toy.batches(3):
    toy.train_step(model, optimizer, batch)
reached("captured")
gate()
"""
PAGES = (
    *("/metrics", "/stacks", "/stacks?raw=1", "/collectives", "/flame?duration=1&focus=0", "/fr_trace", "/compile"),
    *("/fr_trace_json", "/pyspy_dump", "/wait_counters", "/tcpstore", "/knobs", "/dumper", "/ranks/0"),
    *("/timeline?format=html", "/timeline?format=otlp", "/timeline?format=perfetto", "/api/v1/incident"),
    "/timeline?format=html&step=3",
    *("/api/v1/stacks", "/api/v1/knobs", "/api/v1/handler/ping", "/ranks/0/handler/ping"),
)
HANDLERS = {path: each.handler for each in registry.endpoints() if "GET" in each.methods for path in each.paths}


async def _judge(job):
    await job.refresh_digests(5)
    job.verdict = diagnose(await job.detailed_snapshot(5))


async def _sample(job):
    slow = Finding(kind="straggler", severity="warning", ranks=[0], waiting_ranks=[1], summary="")
    await Evidence(job).find_slow_lines(snapshot := job.snapshot(), [slow])
    diagnose(snapshot)


async def _choose_traced(job):
    with mock.patch.object(step_traces, "MAX_TRACE_RANKS", 1):
        await step_traces.informative_ranks(job, job.all_ranks, 2, 5)


async def _change(job):
    earlier = set(tasks._running)
    with contextlib.suppress(RefusedError):
        await job.coordinator.propose(control.KNOB, {"name": "scale", "text": "2"}, "a change", now=True)
    following = list(tasks._running - earlier)
    for task in following and (await asyncio.wait(following, timeout=0.01))[1]:
        task.cancel()
    for task in following:
        with contextlib.suppress(asyncio.CancelledError):
            await task


LOOPS = {"judge": _judge, "sample": _sample, "choose traced": _choose_traced, "change": _change}


class Case(msgspec.Struct):
    asker: str  # a page, or one of LOOPS
    digests: list[Digest]
    results: list[dict[str, msgspec.Raw]]  # for each node, by `topic`
    positions: list[msgspec.Raw] = []  # for each node, of a delta that follows its digest


def topic(request):
    return f"{request.method} {request.arguments.get('name', '')}".strip()


def _link(answer):
    """The real one, over a socket that leads to that function."""

    async def send_bytes(frame):
        request = msgspec.msgpack.decode(frame, type=Request)
        result = await answer(request)
        link.deliver(Reply(request.id, error="no result") if result is None else Reply(request.id, result))

    link = RemoteLink(SimpleNamespace(send_bytes=send_bytes), "127.0.0.1")
    return link


def job_of(case):
    job = Job(config.load({}), "fuzz", 0)
    for digest, results, positions in zip(case.digests, case.results, [*case.positions, None, None], strict=False):
        link = _link(lambda request, results=results: asyncio.sleep(0, results.get(topic(request))))
        with contextlib.suppress(NodeRefusedError):
            job.roster.accept(digest, link)
            if positions is not None:
                job.roster.accept_delta(digest.node, Delta(0.0, positions), link)
    return job


async def ask(job, asker):
    """Gives a page's response."""
    if asker in LOOPS:
        return await LOOPS[asker](job)
    path, match = asker.partition("?")[0], {}
    if path.startswith("/ranks/0"):
        path, match["rank"] = path.replace("0", "{rank}"), "0"
    if path.endswith("/ping"):
        path, match["name"] = path.replace("ping", "{name}"), "ping"
    context = SimpleNamespace(job=job, settings=job.settings, frontend=Frontend(), aggregator_url=None, node_name="")
    context.sibling_links = []
    context.watch, context.control_token, context.read_token = Watch(job, print, print, ""), "control", "read"
    context.on_scrape = context.say = lambda *_: None
    transport = SimpleNamespace(get_extra_info=lambda name, default=None: default)
    request = make_mocked_request("GET", asker, match_info=match, app=web.Application(), transport=transport)
    request.app[CONTEXT] = context
    with contextlib.suppress(web.HTTPClientError):
        return await HANDLERS[path](request)


def replies(data, folder):
    """Whatever one node answers, each page is still served and each loop goes on."""
    try:
        case = msgspec.msgpack.decode(data, type=Case)
    except (ValueError, RecursionError):
        return
    if (case.asker in PAGES or case.asker in LOOPS) and all(digest.world_size < 16 for digest in case.digests):
        asyncio.run(ask(job_of(case), case.asker))


def seeds():
    """The answers about a real job, each of whose two ranks is given a node of its own."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"DUMPER_ENABLE": "1", "DUMPER_DIR": f"{folder}/dumps", "DISTOBS_STALL_AFTER": "600"}
        with contextlib.closing(jobs.Job(folder, SCRIPT, jobs.torchrun(2), **variables)) as real:
            real.reached("trained", 2)
            real.until(lambda: real.cli("dump", "--at", "5", "--wait", "0", real.url).returncode == 0, "a capture")
            real.open_gate("capture")
            real.reached("captured", 2)
            return asyncio.run(_record(*real.agents().values()))


async def _record(folder):
    node, cases = Node(folder, lambda: None, print), []
    node.scan()
    for asker in (*PAGES, *LOOPS):
        job, whole = Job(config.load({}), "fuzz", 0), node.digest(None)
        case = Case(asker, [msgspec.structs.replace(whole, node=str(s.rank), ranks=[s]) for s in whole.ranks], [{}, {}])
        for digest, results in zip(case.digests, case.results, strict=True):

            async def answer(request, results=results):
                result = await node.reply_to(
                    read_request(request.method, request.arguments), request.ranks, request.timeout
                )
                results[topic(request)] = msgspec.Raw(trees.encode(result))
                return results[topic(request)]

            job.roster.accept(digest, _link(answer))
        await ask(job, asker)
        if asker in LOOPS or asker == "/metrics":
            case.positions = [msgspec.Raw(trees.encode([deltas._position_of(state)])) for state in whole.ranks]
        cases.append(trees.encode(case))
    return cases
