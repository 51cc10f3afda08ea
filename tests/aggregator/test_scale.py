"""Large jobs, on simulated ranks under the real agent code and a real `distobs serve`; and sharded scraping."""

import asyncio
import contextlib
import gzip
import hashlib
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

from distobs import config
from distobs.aggregator.cluster.links import RemoteLink
from distobs.aggregator.cluster.roster import Roster
from distobs.aggregator.control import knobs
from distobs.aggregator.control.coordinator import Change, Coordinator
from distobs.aggregator.roles import STANDALONE
from distobs.model.snapshot import Channel, Ending, RankState
from distobs.protocol.deltas import DeltaEncoder
from distobs.protocol.wire import Delta, Digest
from distobs.service.standalone import Standalone
from support.jobs import Metrics, torchrun, until
from support.ports import free_port
from support.servers.prometheus import prometheus

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))
from simulator.job import SimulatedJob

RANKS, CULPRIT = 448, 155


def named(job, most_asked):
    """The finding, once the stall has reached every rank and the details of so few were enough for it."""

    def complete():
        finding = job.finding("rank_stuck")
        unasked = sum(map(int, re.findall(r"(\d+) more ranks?", "\n".join(finding["evidence"]))))
        victims = [rank for rank in range(job.world_size) if rank != CULPRIT]
        return finding["waiting_ranks"] == victims and job.world_size - unasked <= most_asked and finding

    finding = until(complete)
    assert "internal error" not in job.log
    return finding


@pytest.mark.slow
def test_a_simulated_job_is_served_whole_outlasts_silent_nodes_and_has_its_stuck_rank_named():
    with SimulatedJob(RANKS) as job:
        job.tell("prepare")

        def all_steps(**headers):
            body = job.get("/metrics", **headers)
            body = gzip.decompress(body) if headers else body
            return len(body) > 4 << 20 and body.count(b"\ndistobs_steps_total{") == RANKS

        until(all_steps)
        until(lambda: all_steps(**{"Accept-Encoding": "gzip"}))
        assert len(Metrics(job.get("/metrics?level=job").decode()).samples) < 500

        job.tell("silence", 10)
        silent = [rank for rank in range(RANKS) if rank // 8 % 10 == 9]
        until(lambda: [each["rank"] for each in json.loads(job.get("/api/v1/stacks?timeout=100"))["failed"]] == silent)
        until(lambda: job.finding("node_unreachable")["ranks"] == silent)
        job.tell("silence", 0)
        job.become_healthy()

        job.stall(CULPRIT)
        finding = named(job, most_asked=40)
        assert (finding["ranks"], finding["cause"], finding["where"][0]["function"]) == ([CULPRIT], "blocked", "hang")


@pytest.mark.slow
@pytest.mark.parametrize(("hangs", "cause", "most_asked"), [("host", "blocked", 40), ("device", "device", 288)])
def test_a_stuck_simulated_rank_is_named_when_hosts_run_ahead_of_their_devices(hangs, cause, most_asked):
    with SimulatedJob(288, DISTOBS_STALL_AFTER="1.5") as job:
        job.stall(CULPRIT, on_device=True, hangs=hangs)
        finding = named(job, most_asked)
        assert (finding["ranks"], finding["cause"]) == ([CULPRIT], cause)


def digest(world_size, **state):
    return Digest("node", "host", 1, "epoch", world_size, [RankState(0, **state)])


def test_deltas_keep_the_aggregators_view_current_and_news_comes_whole():
    delta_encoder, roster, link = DeltaEncoder(), Roster(), RemoteLink(None, "elsewhere")
    roster.accept(delta_encoder.shorten(digest(512, host="host")), link)
    moved = digest(512, host="host", steps=7, idle=4.0, waiting=("0", 3), channels={"0": Channel("0", "collective", 3)})
    delta = delta_encoder.shorten(moved)
    assert isinstance(delta, Delta) and delta.longest_idle == 4
    assert not roster.accept_delta("node", delta, SimpleNamespace())
    assert roster.accept_delta("node", delta, link)
    assert roster.states()[0] == {0: moved.ranks[0]}
    assert isinstance(delta_encoder.shorten(digest(512, ending=Ending(code=1))), Digest)
    assert all(isinstance(delta_encoder.shorten(digest(256)), Digest) for _ in range(2))

    roster.accept_delta("node", Delta(0.0, msgspec.Raw(msgspec.msgpack.encode([]))), link)
    states, (lost,) = roster.states()
    assert (states, lost.ranks) == ({}, [0])


def test_changes_are_no_longer_followed_once_serve_has_moved_on_to_another_job():
    async def follow():
        service, said = Standalone(config.load({})), []
        service.job.roster.accept(digest(1), SimpleNamespace(is_remote=True, closed=True))
        coordinator, change = Coordinator(service.job.fan_out, said.append), Change("knob", {}, "knob lr = 1", 0)
        coordinator.knobs_set[0] = {"lr"}
        following = asyncio.gather(coordinator._follow(change), knobs._say_when_lost(coordinator, 0))
        await asyncio.sleep(0)
        service.begin_job("next", 0, STANDALONE)
        await asyncio.wait_for(following, 60)
        assert change.state == "abandoned" and not any("restarted" in line for line in said)

    asyncio.run(follow())


def shard_of(address):
    """As Prometheus's `hashmod` has it."""
    return int.from_bytes(hashlib.md5(address.encode()).digest()[8:], "big") % 2


def shard_config(aggregator, number):
    """That of docs/scale.md."""
    return {
        "job_name": "distobs",
        "http_sd_configs": [{"url": f"{aggregator}/sd", "refresh_interval": "1s"}],
        "relabel_configs": [
            {"source_labels": ["__address__"], "modulus": 2, "target_label": "__tmp_shard", "action": "hashmod"},
            {"source_labels": ["__tmp_shard"], "regex": str(number), "action": "keep"},
        ],
    }


def test_two_prometheus_shards_find_the_agents_through_sd_and_hold_each_series_once(launch, tmp_path):
    script = (
        "toy.join(); model, optimizer = toy.ddp(); toy.train_step(model, optimizer, next(iter(toy.batches(1)))); gate()"
    )
    ports = [next(port for port in iter(free_port, 0) if shard_of(f"127.0.0.1:{port}") == each) for each in (0, 1)]
    rendezvous = ("--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port()))
    for node, port in enumerate(ports):
        launch(script, torchrun(1, *rendezvous, "--node-rank", str(node)), DISTOBS_PORT=str(port))
    aggregator = f"http://127.0.0.1:{ports[0]}"
    with contextlib.ExitStack() as stack:
        shards = []
        for number in (0, 1):
            (folder := tmp_path / f"shard{number}").mkdir()
            shards.append(stack.enter_context(prometheus(folder, [shard_config(aggregator, number)])))
        for number, query in enumerate(shards):
            assert [each["metric"]["rank"] for each in query("distobs_steps_total == 1")] == [str(number)]
            assert [each["metric"]["instance"] for each in query("up == 1")] == [f"127.0.0.1:{ports[number]}"]
        assert shards[0]("distobs_ranks_up == 2")
        assert not shards[1]("distobs_ranks_up", wait=False)


@pytest.mark.parametrize("next_job", ["the same, restarted", "another", None])
def test_a_last_scrape_releases_only_the_agents_of_the_job_that_ended(next_job, tmp_path):
    def link():
        return mock.Mock(is_remote=True, closed=False, send=mock.AsyncMock(), ask=mock.AsyncMock(return_value=[]))

    async def notices_after_the_scrape():
        service, agent = Standalone(config.load({"DISTOBS_DIR": str(tmp_path)})), link()
        service.console.say = lambda lines: None
        service.on_scrape()
        service.admit(digest(1, ending=Ending(code=1)), agent)
        await service.look()
        await asyncio.sleep(0)
        assert agent.send.await_args.args[0].linger
        agent.send.reset_mock()
        if next_job:
            node, key = ("new node", "new job") if next_job == "another" else ("node", "")
            service.admit(Digest(node, "host", 1, "new", 1, [RankState(0)], key), agent)
        service.on_scrape()
        await service.look()
        await asyncio.sleep(0)
        await service.console.let_go()
        return [call.args[0].what for call in agent.send.await_args_list]

    assert ("over" in asyncio.run(notices_after_the_scrape())) == (next_job is None)
