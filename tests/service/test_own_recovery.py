"""What an agent carries over a gap in its own life or in its link. It runs in this process, over made-up ranks."""

import asyncio
import time

import msgspec
import pytest

from distobs.aggregator import roles
from distobs.diagnosis import diagnose
from distobs.host import runtime
from distobs.model.snapshot import Snapshot
from distobs.protocol import layout, slots
from distobs.protocol.wire import Notice, Welcome
from distobs.service.output import periodic_dumps
from distobs.service.uplink import _DOWNWARD, LOST_SECONDS, NEVER_FOUND_SECONDS
from support.simulated_node import node as node

AGGREGATOR = Welcome("run", 3, "token", "node0", [0])


async def connect(agent):
    agent.follower.uplink._receive(AGGREGATOR, "http://node0")
    agent._reported = None
    await agent.report()


def test_each_loss_of_the_aggregator_leaves_a_bundle(node, tmp_path):
    async def lose_it_twice():
        node.rank(1)
        agent = await node.agent()
        for losses in (1, 2):
            await connect(agent)
            agent.follower.uplink.url = None
            agent.follower.uplink.connected_at = time.monotonic() - LOST_SECONDS
            for _ in range(2):
                await agent.look()
            assert len(list(tmp_path.glob("out/run/*.zip"))) == losses

    asyncio.run(lose_it_twice())


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("number", [0, 1], ids=["aggregator", "other node"])
def test_a_successor_counts_a_restart_that_came_while_no_agent_ran(node, number, restarts):
    async def first():
        agent = await node.agent()
        if number:
            await connect(agent)
        return agent.job.run_id, agent.job.roster.attempt

    async def second():
        agent = await node.agent()
        return agent._digest().resumes if number else (agent.job.run_id, agent.job.roster.attempt)

    rank = node.rank(number)
    run_id, attempt = asyncio.run(first())
    if restarts:
        rank.end()
        node.rank(number)
    assert asyncio.run(second()) == (run_id, attempt + restarts)


@pytest.mark.parametrize("sibling_lives", [False, True])
@pytest.mark.parametrize("agent_is_late", [False, True])
def test_a_rank_that_died_before_its_sibling_was_seen_is_kept(node, agent_is_late, sibling_lives):
    async def seen():
        slower = node.process()
        first = node.rank(1)
        agent = None if agent_is_late else await node.agent()
        first.publish(slots.ENDING, {"at": time.monotonic(), "orderly": True})
        first.end()
        second = node.rank(0, slower)
        if not sibling_lives:
            second.end()
        agent = agent or await node.agent()
        agent.node.scan(patient=False)
        return {number: rank.gone for number, rank in agent.node.ranks.items()}

    assert asyncio.run(seen()) == {0: not sibling_lives, 1: True}


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("how", ["exception", "crash", "killed, with a victim", "killed, with no trace"])
def test_a_late_agent_blames_no_rank_for_the_order_in_which_it_found_them(node, monkeypatch, how, culprit):
    def raised(rank, kind, message, at):
        error = {"type": kind, "message": message, "causes": [], "frames": [], "step": 0}
        rank.publish(slots.ENDING, {"at": at, "error": error, "orderly": True})

    async def blamed():
        processes = [node.process(), node.process()]
        ranks = [node.rank(number, own) for number, own in enumerate(processes)]
        last_beat, other = time.monotonic(), ranks[1 - culprit]
        if how == "exception":
            raised(ranks[culprit], "KeyError", "'labels'", last_beat)
        elif how == "crash":
            ranks[culprit].crash("Fatal Python error: Segmentation fault")
        elif how == "killed, with a victim":
            raised(other, "RuntimeError", "Connection closed by peer", last_beat)
        for rank in ranks:
            rank.end()
        monotonic, clock_gettime = time.monotonic, time.clock_gettime
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 5)
        monkeypatch.setattr(time, "clock_gettime", lambda clock: clock_gettime(clock) + 5)
        states = (await node.agent()).node.digest("run").ranks
        return diagnose(Snapshot("run", 2, ranks={state.rank: state for state in states})).findings[0].ranks

    assert asyncio.run(blamed()) == ([0, 1] if how == "killed, with no trace" else [culprit])


@pytest.mark.parametrize("change", ["started later", "other world size"])
def test_a_restart_that_renumbers_the_ranks_replaces_them(node, change):
    async def seen():
        waiting = node.process()
        old = node.rank(1)
        old.end()
        if change == "started later":
            old.cells[layout.HEARTBEAT] -= 60
        node.rank(0, waiting, world_size=3 if change == "other world size" else 2)
        return list((await node.agent()).node.ranks)

    assert asyncio.run(seen()) == [0]


@pytest.mark.parametrize(("stops_in_round", "warns"), [(2, False), (3, True)])
def test_handlers_that_are_gone_are_no_trouble_if_the_script_is_stopping(
    node, tmp_path, monkeypatch, stops_in_round, warns
):
    request = {"port": 0, "worker_port": 0, "fetch_timeout": 1, "routes": [], "links": [], "dump_interval": 0.01}
    request |= {"dump_dir": str(tmp_path), "dumps": ["own"], "own_dumps": ["own"], "socket": str(tmp_path / "gone")}
    (tmp_path / "gone").touch()
    rank, rounds, dump = node.rank(0), [], periodic_dumps.dump
    rank.publish(slots.FRONTEND, request)

    async def counted(*arguments, **options):
        rounds.append(None)
        if len(rounds) == stops_in_round:
            rank.publish(slots.FRONTEND, None)
        await dump(*arguments, **options)

    async def go_on():
        await node.agent()
        while len(rounds) <= stops_in_round:
            await asyncio.sleep(0.01)

    monkeypatch.setattr(periodic_dumps, "dump", counted)
    asyncio.run(asyncio.wait_for(go_on(), 60))
    assert any("a periodic dump failed" in line for line in node.said) == warns


async def restart_as(number, rank, node, agent):
    """Ends the node's rank, starts one with that number in its place, and lets the agent notice."""
    rank.end()
    rank.cells[layout.HEARTBEAT] -= 60
    successor = node.rank(number)
    agent.node.scan(patient=False)
    await agent.report()
    return successor


def test_the_aggregator_moves_with_rank_0_and_keeps_the_runs_name(node):
    async def restart_twice():
        rank = node.rank(1)
        agent = await node.agent()
        await connect(agent)
        seen = []
        for number in (0, 1):
            rank = await restart_as(number, rank, node, agent)
            seen.append((agent.job.role, agent.follower is not None, agent.job.run_id, agent.job.roster.attempt))
        return seen

    leading, following = asyncio.run(restart_twice())
    assert leading == (roles.AGGREGATOR, False, "run", AGGREGATOR.attempt + 1)
    assert following[:3] == (roles.NODE, True, "run")


def test_a_notice_that_only_a_later_release_knows_is_printed(node):
    async def hear():
        node.rank(1)
        agent = await node.agent()
        notice = _DOWNWARD.decode(msgspec.msgpack.encode(Notice("drain", ["the node is to be drained"])))
        agent.follower.uplink._receive(notice, "http://node0")

    asyncio.run(hear())
    assert "the node is to be drained" in node.said


def test_the_end_of_an_earlier_aggregators_job_does_not_hide_that_the_next_is_out_of_reach(node):
    async def restart_twice():
        rank = node.rank(1)
        agent = await node.agent()
        await connect(agent)
        agent.follower.uplink._receive(Notice("over"), "http://node0")
        for number in (0, 1):
            rank = await restart_as(number, rank, node, agent)
        agent.follower.uplink.connected_at -= NEVER_FOUND_SECONDS
        await agent.look()

    asyncio.run(restart_twice())
    assert any("cannot reach the aggregator" in line for line in node.said)


@pytest.mark.parametrize("content", ["{}", "[]", '{"epoch": '])
def test_an_agent_starts_afresh_if_its_predecessors_state_is_damaged(node, tmp_path, content):
    node.rank(0)
    (tmp_path / "node-a" / runtime.AGENT_STATE).write_text(content)
    agent = asyncio.run(node.agent())
    assert (agent.job.role, agent.job.roster.attempt) == (roles.AGGREGATOR, 0)
