"""The agent's own faults: none ends a task in silence, and each reaches the log."""

import asyncio
import logging
import re
import threading
from types import SimpleNamespace
from unittest import mock

import aiohttp
import pytest

from distobs import config
from distobs.agent.metrics import collectors
from distobs.aggregator.cluster.links import LocalLink
from distobs.aggregator.roles import STANDALONE
from distobs.host import tasks
from distobs.host.log import log
from distobs.model.snapshot import RankState
from distobs.probe.agent_process import service_variables
from distobs.protocol.requests import Metrics
from distobs.protocol.wire import Answer, Digest
from distobs.service.output import log_file
from distobs.service.standalone import Standalone
from support.simulated_node import node as node

SERVING = {"DISTOBS_BIND": "127.0.0.1", "DISTOBS_TOKEN": "t"}


@pytest.fixture
def logged(tmp_path):
    file = log_file.LogFile(str(tmp_path / "logs" / "agent.log"))
    log.addHandler(file)
    log.setLevel(logging.INFO)

    def text():
        file.drain(60)
        return (tmp_path / "logs" / "agent.log").read_text()

    yield SimpleNamespace(file=file, text=text)
    log.removeHandler(file)
    log.setLevel(logging.NOTSET)


def run(work):
    return asyncio.run(asyncio.wait_for(work, 60))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def serving(said, file=None, **variables):
    service = Standalone(config.load(SERVING | variables))
    service.console.say = said.extend
    service.report_faults(file)
    await service.server.start(None)
    return service, await service.server.listen(0)


async def stop(service):
    await service.server.stop()
    await service.console.let_go()


def break_down(*_, **__):
    raise ValueError("cannot use password: hunter2hunter2\nsecond line")


@pytest.mark.parametrize("path", [None, "/logs/agent.log"])
def test_a_task_that_dies_is_one_line_that_says_how_to_get_its_traceback(logged, path):
    said = []

    async def die():
        break_down()

    async def work():
        service, _ = await serving(said, DISTOBS_LOG=path or "")
        held = tasks.spawn(die())
        await until(lambda: said and held.done())
        await stop(service)

    run(work())
    hint = f"The traceback is in {path}." if path else "For a traceback to report, set DISTOBS_LOG to a file."
    assert said == [
        f"warning: internal error in break_down: ValueError: cannot use password: ***. Training goes on. {hint}"
    ]
    assert re.search(r"ERROR internal error\n    Traceback.*in die.*in break_down", logged.text(), re.S)
    assert "hunter2" not in logged.text()


def test_a_round_that_awaits_something_cancelled_is_not_the_last():
    said, rounds = [], []

    async def one_round():
        rounds.append(asyncio.get_running_loop().create_future())
        rounds[-1].cancel()
        await rounds[-1]

    async def work():
        service, _ = await serving(said)
        repeating = service.guard.repeat(one_round, 0.01)
        await until(lambda: len(rounds) > 1)
        repeating.cancel()
        await until(repeating.cancelled)
        await stop(service)

    run(work())
    assert "internal error in one_round: CancelledError" in said[0]


def test_a_loop_that_is_woken_and_cancelled_at_once_ends():
    async def work():
        service, _ = await serving([])
        early = asyncio.Event()
        repeating = service.guard.repeat(mock.AsyncMock(), 3600, early)
        await until(lambda: early._waiters)
        early.set()
        await asyncio.sleep(0)
        repeating.cancel()
        await until(repeating.cancelled)
        await stop(service)

    run(work())


def test_a_fault_of_the_uplink_is_not_blamed_on_the_aggregator_and_it_connects_again(node, logged):
    async def work():
        service, port = await serving([])
        node.rank(1)
        agent = await node.agent(DISTOBS_AGGREGATOR=f"127.0.0.1:{port}", DISTOBS_TOKEN="t")
        agent.report_faults(None)
        link = agent.follower.uplink
        await until(lambda: link.url)
        link.welcome.ranks = [0]
        digest, link._digest = link._digest, break_down
        await link._socket.close()
        await until(lambda: "internal error" in link.trouble)
        assert link.lost_node() is None
        link._digest = digest
        await until(lambda: link.url)
        link.close()
        await stop(service)

    run(work())
    assert [line for line in node.said if "internal error in break_down: ValueError" in line]
    assert "in break_down" in logged.text()


def test_a_collector_and_a_page_that_fail_leave_their_reasons(node, logged, monkeypatch):
    async def work():
        node.rank(0)
        agent = await node.agent(DISTOBS_BIND="127.0.0.1")
        monkeypatch.setattr(collectors, "_steps", mock.AsyncMock(side_effect=KeyError("no such cell")))
        await agent.node.reply_to(Metrics(openmetrics=False, node=True), [0], 1)
        await agent.server.start(None)
        port = await agent.server.listen(0)
        agent.job.snapshot = break_down
        async with aiohttp.ClientSession() as client, client.get(f"http://127.0.0.1:{port}/api/v1/ranks") as reply:
            assert reply.status == 500
            text = await reply.text()
        await agent.server.stop()
        return text

    page = run(work())
    assert "DISTOBS_LOG" in page
    assert "hunter2" not in page
    assert re.search(r"collector steps has failed.*no such cell.*/api/v1/ranks.*in break_down", logged.text(), re.S)


def test_under_serve_a_jobs_profile_is_not_served_as_the_next_jobs():
    async def work():
        service, port = await serving([])
        statuses = []
        replies = {"handler": {0: Answer(200, b"{}")}, "states": []}
        reply_to = mock.AsyncMock(side_effect=lambda request, *_: replies[request.method])
        link = LocalLink(SimpleNamespace(reply_to=reply_to))
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client:
            for paths in (["/profile", "/ranks/0/profile.json"], ["/ranks/0/profile.json"]):
                service.begin_job("run", 0, STANDALONE)
                service.job.roster.accept(Digest("a", "host", 1, "", 1, [RankState(0)]), link)
                for path in paths:
                    async with client.get(path) as reply:
                        statuses.append(reply.status)
        await stop(service)
        return statuses

    assert run(work()) == [200, 200, 404]


def test_a_repeated_entry_is_counted_and_a_long_one_is_cut(logged, monkeypatch):
    for _ in range(5):
        log.info("again")
    monkeypatch.setattr(log_file, "REPEAT_SECONDS", 0)
    log.info("again")
    log.info("%s", "word \x1b[2J\n" * 10_000)
    text = logged.text()
    assert re.findall("INFO again.*", text) == ["INFO again", "INFO again [repeats since it was last written: 4]"]
    assert len(text) < 2 * log_file.MAX_ENTRY_LENGTH
    assert "\x1b" not in text


def test_writers_that_share_a_file_lose_nothing_when_it_is_moved_aside(tmp_path, monkeypatch):
    def entry(writer, number):
        return f"2026-01-01T00:00:00 distobs[node:{writer}] INFO {number:04}\n".encode()

    def write(writer):
        for number in range(200):
            log_file.append(str(tmp_path / "log"), entry(writer, number))

    monkeypatch.setattr(log_file, "MAX_FILE_BYTES", 500 * len(entry(0, 0)))
    writers = [threading.Thread(target=write, args=(writer,)) for writer in range(4)]
    for action in ("start", "join"):
        for writer in writers:
            getattr(writer, action)()
    older, newer = ((tmp_path / name).read_bytes().splitlines(keepends=True) for name in ("log.1", "log"))
    assert len(older) == 500
    assert sorted(older + newer) == [entry(writer, number) for writer in range(4) for number in range(200)]
    for _ in range(5):
        write(0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "log.1"]
    assert max(path.stat().st_size for path in tmp_path.iterdir()) <= log_file.MAX_FILE_BYTES


@pytest.mark.parametrize(
    ("name", "reason"), [(".", "Is a directory"), ("train.py/log", "File exists"), ("train.py", "something other")]
)
def test_a_log_that_cannot_be_written_is_one_warning_and_harms_no_file(tmp_path, name, reason):
    (tmp_path / "train.py").write_text(script := "import torch\n")
    file, said = log_file.LogFile(str(tmp_path / name)), []
    file.handle(logging.makeLogRecord({"msg": "hello"}))
    file.drain(60)

    async def work():
        service, _ = await serving(said, file)
        await until(lambda: said)
        await stop(service)

    run(work())
    assert re.fullmatch(f"warning: the log cannot be written to .*{reason}.* Training goes on.", said[0])
    assert (tmp_path / "train.py").read_text() == script


def test_a_log_that_hangs_holds_nobody_up_and_says_what_it_dropped(logged, monkeypatch):
    released, append = threading.Event(), log_file.append
    monkeypatch.setattr(log_file, "append", lambda *entry: (released.wait(), append(*entry)))
    for number in range(log_file.MAX_QUEUED + 50):
        log.info("entry %s", number)
    released.set()
    logged.text()
    log.info("after")
    dropped = sum(map(int, re.findall(r"entries dropped before this one: (\d+)", logged.text())))
    assert dropped > 0
    assert dropped + logged.text().count("INFO entry") == log_file.MAX_QUEUED + 50


@pytest.mark.parametrize("name", ["DISTOBS_LOG", "DISTOBS_DIR", "DISTOBS_TLS_CERT"])
def test_a_relative_path_is_beside_the_job_though_the_agent_runs_elsewhere(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert service_variables({name: "out"})[name] == str(tmp_path / "out")
