"""The end of an agent: the post-mortem, the summary, a last scrape, and its files."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from pathlib import Path

from distobs.agent.node import Node
from distobs.aggregator.watch.summary import summary
from distobs.export.otlp import exporter
from distobs.host import runtime, tasks
from distobs.protocol import layout
from distobs.protocol.wire import Notice
from distobs.service.agent import Agent
from distobs.service.base import FLUSH_SECONDS
from distobs.service.follower import Follower
from distobs.service.output.state_file import tidy
from distobs.service.run_names import new_run_id

OTHER_NODES_SECONDS = 2.5
STRAY_RANKS_SECONDS = 2.0
NO_RANK_SECONDS = 10.0
WEBHOOK_SECONDS = 1.0  # all that a webhook can add to the end of a job
_DEAD_RUN_SECONDS = 60.0
_POLL_SECONDS = 0.05


async def wait_for_end(agent: Agent, terminated: asyncio.Event) -> None:
    """Until the ranks are gone, and so is whatever could restart them."""
    began = time.monotonic()
    node = agent.node
    runs = agent.console.runs
    while True:
        has_had_ranks = bool(node.processes) or time.monotonic() - began > NO_RANK_SECONDS
        ended = has_had_ranks and all(rank.gone for rank in node.processes)
        runs_ended = bool(runs) and all(run.ended_at is not None for run in runs.values())
        if ended and (_is_detached(node) or runs_ended or terminated.is_set() or _launcher_has_ended(node)):
            node.scan(patient=False)
            if all(rank.gone for rank in node.processes):
                return
        elif not ended:
            _release_early_runs(agent)
        await asyncio.sleep(_POLL_SECONDS if any(rank.gone for rank in node.processes) or runs_ended else 0.25)


def _is_detached(node: Node) -> bool:
    """Every rank has called `distobs.stop()`."""
    return all(ending and ending.detached for ending in (rank.ending() for rank in node.processes))


def _launcher_has_ended(node: Node) -> bool:
    return not runtime.is_alive(node.fact("launcher") or "") or (node.folder / runtime.LAUNCHER_ENDED).exists()


def _release_early_runs(agent: Agent) -> None:
    """A command has ended, but ranks go on: those of another task on this node, or ones that it left behind."""
    now = asyncio.get_running_loop().time()
    runs = agent.console.runs
    for run in runs.values():
        if run.ended_at is None or run.released:
            continue
        others = any(other.ended_at is None for other in runs.values())
        if (others and run.status == 0) or now - run.ended_at > STRAY_RANKS_SECONDS:
            run.released = True
            lines = None if others else summary(agent.job, agent.watch)
            run.send({"summary": lines, "quiet": _is_quiet(agent), "done": True, "stays": True})


def _is_quiet(agent: Agent) -> bool:
    """Another node sums the job up in the same log, and this one has found nothing of its own to add."""
    culprits = {rank for episode in agent.job.episodes.all for rank in episode.finding.ranks}
    return agent.job.has_spokesman and culprits.isdisjoint(agent.node.ranks)


async def conclude(agent: Agent) -> None:
    """Sums the job up, sends what is left to export, lets `distobs run` go, and stays for a last scrape."""
    node = agent.node
    console = agent.console
    detached = _is_detached(node)
    if not detached:
        await tasks.until(lambda: all(run.ended_at is not None for run in console.runs.values()), 0.5)
        for run in console.runs.values():  # only a parent is sure to learn how its child ended
            for rank in node.processes:
                if rank.process.pid == run.command:
                    rank.note_status(run.status)
    agent.stop_reporting()
    if not node.ranks:
        return
    await node.gpus.settle()
    await agent.send_digest()
    lines = await (_conclude_node(agent, agent.follower) if agent.follower else _conclude_job(agent))
    agent.server.tell_open_pages()
    deadline = time.monotonic() + FLUSH_SECONDS
    # Before the other nodes hear that it is over: they hold the last steps' spans.
    await asyncio.wait([tasks.spawn(agent.guard.run(agent.watch.tracer.export))], timeout=FLUSH_SECONDS / 2)
    scraped = agent.is_scraped
    linger = agent.settings.linger if scraped or (agent.follower and agent.follower.is_asked_to_linger) else 0.0
    await asyncio.wait([asyncio.ensure_future(agent.notify(Notice("over", lines, bool(linger))))], timeout=0.5)
    runs = [run for run in console.runs.values() if not run.released]
    agent.choose_stream()
    is_direct = not console.runs or console.bypass is not None
    if runs:
        runs[-1].send({"summary": lines, "quiet": is_direct or _is_quiet(agent)})
    if is_direct and not detached and not _is_quiet(agent):
        console.say(lines)
    await agent.pod_message.conclude(lines)
    await agent.guard.run(agent.export_metrics)
    if agent.watch.webhook:
        await agent.watch.webhook.flush(WEBHOOK_SECONDS)
    if unsent := await exporter.flush(deadline):
        console.warn(f"the job is over, and {unsent} spans, data points and log records could not be sent in time.")
    for run in runs:
        run.send({"done": True, "linger": linger})
    await console.let_go()
    (node.folder / runtime.LAUNCHER_ENDED).unlink(missing_ok=True)
    if detached:  # the script goes on, and may want its ports back
        await agent.frontend_keeper.keep_ports(set())
    await _linger(agent, linger, scraped)
    await tasks.until(lambda: not any(run.keeps_pages for run in console.runs.values()), math.inf)


async def _await_driver(agent: Agent) -> None:
    await tasks.until(
        lambda: not agent.job.driver.is_awaited(agent.job.snapshot()), math.inf
    )  # which has its own limit


async def _conclude_job(agent: Agent) -> list[str]:
    roster = agent.job.roster
    await tasks.until(
        lambda: all(member.has_ended or member.link.closed for member in roster.members), OTHER_NODES_SECONDS
    )
    await _await_driver(agent)
    await agent.guard.run(lambda: agent.watch.look(final=True))
    agent.relay_verdict()
    await agent.guard.run(agent.record_keeper.close)
    return summary(agent.job, agent.watch, agent.record_keeper.path)


async def _conclude_node(agent: Agent, follower: Follower) -> list[str]:
    uplink = follower.uplink
    agent.guard.repeat(agent.send_digest, 1.0)
    await _await_driver(agent)
    await tasks.until(lambda: follower.over or (uplink.url is None and uplink.welcome), OTHER_NODES_SECONDS + 0.5)
    if follower.over and follower.over.lines:
        return follower.over.lines
    if uplink.url is None:
        follower.note_lost_aggregator()
    is_unexplained = agent.has_failed_rank and not follower.has_heard_the_end
    if is_unexplained and uplink.url is None:
        if agent.job.run_id == "unknown":
            agent.job.run_id = new_run_id()
        await agent.guard.run(lambda: agent.watch.look(final=True))
    elif is_unexplained:
        follower.add_own_deaths()
    await agent.guard.run(agent.record_keeper.close)
    return summary(agent.job, agent.watch)


async def _linger(agent: Agent, seconds: float, scraped: bool) -> None:
    """For a scrape of this agent, and for the aggregator's, which needs this node's last figures too."""
    began = time.monotonic()
    runs = [name for name, run in agent.console.runs.items() if run.ended_at is not None]

    def is_done() -> bool:
        own = not scraped or (agent.scraped_at or 0) > began
        theirs = not (agent.follower and agent.follower.uplink.url and agent.follower.is_asked_to_linger)
        interrupted = bool(runs) and not any(name in agent.console.runs for name in runs)
        # Ranks that start now need an agent that watches them, and cannot start one while this one is here.
        newcomers = set(agent.node.folder.glob(f"*{layout.RANK_SUFFIX}")) - {r.path for r in agent.node.processes}
        return (own and theirs) or interrupted or bool(newcomers)

    await tasks.until(is_done, seconds)


async def remove_files(agent: Agent) -> None:
    """A rank that has just arrived keeps its own, and will start a new agent."""
    folder = agent.node.folder
    agent.node.gpus.close()
    agent.node.remove_files()
    for name in (runtime.AGENT_STATE, runtime.AGENT_SOCKET, runtime.TOKEN_FILE, runtime.LAUNCHER_ENDED, "agent.failed"):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
    await tidy(lambda: runtime.clear_annexes(folder))


def sweep_dead_runs(own_folder: Path) -> None:
    for folder in runtime.node_folders():
        if folder != own_folder:
            runtime.sweep(folder, _DEAD_RUN_SECONDS)
