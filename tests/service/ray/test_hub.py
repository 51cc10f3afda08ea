"""The hub of a Ray job, over a real socket, and the commands that know its groups."""

import asyncio
import contextlib
import json

import msgspec
import pytest
from click.testing import CliRunner

from distobs.cli.main import main
from distobs.config import Settings
from distobs.service.output.console import Console
from distobs.service.ray import groups, messages
from distobs.service.ray.groups import JobGroups
from distobs.service.ray.hub import Hub
from distobs.service.ray.messages import Greeting, GroupClaim, RecordCopy
from support import run_records


def claim(key, name="Critic", generation="first"):
    return GroupClaim(key, name, generation, "http://node0:26000")


def test_groups_of_one_name_are_numbered_whatever_the_others_are_called():
    job = JobGroups("ppo")
    names = ["Critic", "Critic-2", "Critic", "Critic-2", "Critic"]
    given = [job.admit(claim(f"actor {number}", name)).run_id for number, name in enumerate(names)]
    assert given == ["ppo.Critic", "ppo.Critic-2", "ppo.Critic-3", "ppo.Critic-2-2", "ppo.Critic-4"]


@pytest.mark.parametrize(
    ("key", "state", "generation", "restarts"),
    [
        ("train 1", "failed", "second", 1),
        ("train 1", "finished", "second", 1),  # idle workers that Train has replaced
        ("train 1", "running", "first", 0),  # only the agent is new
        ("trial 1", "failed", "second", 1),
        ("trial 1", "finished", "second", 0),  # Tune has paused it
    ],
)
def test_a_restart_is_counted_only_for_new_workers_of_the_same_group(key, state, generation, restarts):
    job = JobGroups("ppo")
    job.admit(claim(key)).record = run_records.record(state=state)
    again = job.admit(claim(key, generation=generation))
    assert (again.run_id, again.restarts) == ("ppo.Critic", restarts)


def test_a_sweep_is_summed_up_by_its_troubles_within_limits():
    job = JobGroups("sweep")
    for number in range(groups.MAX_GROUPS + 5):
        group = job.admit(claim(f"trial {number}"))
        group.record = run_records.record(points=1, state="failed" if number == 500 else "finished")
        group.summary = [f"run {group.run_id} {group.record.state}"]
    lines = job.summary()
    assert lines[:2] == ["Ray job sweep had 1005 groups", "  run sweep.Critic-501 failed"]
    assert lines[groups.MAX_SUMMARIES + 1 :] == ["  And 997 more: distobs runs"]
    assert len(job.by_key) == groups.MAX_GROUPS


@contextlib.asynccontextmanager
async def serving(folder):
    """Yields a hub, and a function that connects to it and sends an agent's greeting."""
    console = Console("", lambda: None, lambda: None)
    hub = Hub(Settings(dir=str(folder)), "ppo", "right", console)
    server = await asyncio.start_server(hub.serve, "127.0.0.1", 0, limit=messages.MAX_LINE_BYTES)
    writers = []

    async def connect(*lines, greeting=None):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), limit=messages.MAX_LINE_BYTES)
        writers.append(writer)
        writer.write((greeting or msgspec.json.encode(Greeting("right", "node"))).ljust(messages.GREETING_BYTES))
        writer.writelines(msgspec.json.encode(line) + b"\n" for line in lines)
        return reader, writer

    yield hub, connect
    for each in (*writers, server):
        each.close()
    await console.let_go()


async def assignment(reader):
    async for line in reader:
        if (said := json.loads(line).get("ray", {})).get("type") == "Assignment":
            return said


async def settled(condition):
    while not condition():
        await asyncio.sleep(0.01)


def run(test):
    asyncio.run(asyncio.wait_for(test(), 60))


@pytest.mark.parametrize("greeting", [msgspec.json.encode(Greeting("wröng", "node")), b"GET / HTTP/1.1", b"\xff"])
def test_only_an_agent_with_the_token_is_heard(tmp_path, capfd, greeting):
    async def test():
        async with serving(tmp_path) as (hub, connect):
            reader, _ = await connect({"say": "forged\n"}, {"ray": claim("actor 1")}, greeting=greeting)
            with contextlib.suppress(ConnectionResetError):
                assert await reader.read() == b""
            reader, _ = await connect({"say": "real\n"}, {"ray": claim("actor 2")})
            assert (await assignment(reader))["run_id"] == "ppo.Critic"
            assert list(hub.groups.by_key) == ["actor 2"]

    run(test)
    assert capfd.readouterr().err == "real\n"


def test_a_group_whose_aggregator_is_lost_is_summed_up_by_another_node_and_hands_its_record_on(tmp_path):
    record = run_records.record("ppo.Critic", state="running")

    async def test():
        async with serving(tmp_path) as (hub, connect):
            reader, writer = await connect({"ray": claim("train 1")}, {"ray": RecordCopy(record, None)})
            await assignment(reader)
            writer.close()
            await settled(lambda: hub.is_done)
            assert hub.summary() == ["run ppo.Critic gave no summary; it was last known as running"]
            await connect({"summary": ["run ppo.Critic failed"]}, {"done": True})
            await settled(lambda: hub.summary() == ["run ppo.Critic failed"])
            reader, _ = await connect({"ray": claim("train 1", generation="second")})
            given = await assignment(reader)
            assert (given["restarts"], given["record"]["started"]) == (1, record.started)

    run(test)
    assert json.loads((tmp_path / "ppo.Critic" / "run.json").read_text())["state"] == "running"


@pytest.fixture
def distobs(tmp_path):
    runs = [("ppo.Policy", "ppo"), ("ppo.v2", None), ("my job.Only", "my job"), ("ppo.Critic", "ppo"), ("sft.v1", None)]
    for number, (run_id, job) in enumerate(runs):
        record = run_records.record(run_id, started=run_records.STARTED + number)
        record.ray_job = job
        run_records.saved(record, tmp_path)
    return lambda *arguments: CliRunner().invoke(main, arguments, env={"DISTOBS_DIR": str(tmp_path)})


def test_a_jobs_groups_are_listed_together_although_other_runs_began_between_them(distobs):
    listed = [run["run_id"] for run in json.loads(distobs("runs", "--json").stdout)["runs"]]
    assert listed == ["sft.v1", "ppo.Critic", "ppo.Policy", "my job.Only", "ppo.v2"]


@pytest.mark.parametrize("command", ["doctor", "report"])
def test_a_jobs_name_stands_for_its_only_group_or_lists_them(distobs, command):
    assert "my job.Only" in distobs(command, "my job").stdout
    several = distobs(command, "ppo")
    assert several.exit_code == 2
    assert several.stderr.splitlines() == [
        "distobs: Ray job ppo has 2 groups; name one:",
        "  ppo.Critic  16 ranks  finished",
        "  ppo.Policy  16 ranks  finished",
    ]
