"""Jobs that never came together, and nodes that the scheduler has lost."""

from __future__ import annotations

import re

from distobs.diagnosis.rules.stopped import node_unreachable, rank_missing, rendezvous
from distobs.diagnosis.wording import where
from distobs.model.findings import NO_RANK, Finding
from distobs.model.ranks import name_ranks
from distobs.model.text import first_few
from distobs.unwatched.logs.clues import Raised, Topic
from distobs.unwatched.logs.findings.scene import OF_VICTIMS, Scene, quoted

_JOINED = re.compile(r"waiting for clients\. (\d{1,6})/(\d{1,6}) clients joined", re.ASCII)
_NO_STORE = re.compile(
    r"client socket has (?:timed out|failed).{0,80}?(?:connect to|address of) \(([^()]{1,260}), (\d+)\)"
)
_ALL_NODES = "Check that every node was launched, with the same number of nodes, world size and master address."
_NODE = "Ask the cluster's administrators about that node, and run again without it (--exclude)."


def failed_rendezvous(scene: Scene) -> Finding | None:
    victims = scene.with_blame(*OF_VICTIMS)
    # A launcher also loses its store when the node that hosts it fails for any other reason.
    if not victims or scene.timeouts or any(not each.of_launcher and each.speaker.rank is not None for each in victims):
        return None
    for raised in victims:
        text = " ".join([raised.error.type, raised.error.message, *raised.error.causes])
        text += f" {raised.led_to.type}" if raised.led_to else ""
        if joined := _JOINED.search(text):
            who = "nodes" if raised.of_launcher else "processes"
            return _too_few(raised, f"Only {joined[1]} of {joined[2]} {who} joined before the timeout.")
        if "RendezvousTimeoutError" in text:
            return _too_few(raised, "Too few nodes joined torchrun's rendezvous before its timeout.")
        if store := _NO_STORE.search(text):
            return _no_store(scene, raised, f"Nobody answered at the store's address, {store[1]}:{store[2]}.")
    if all(each.of_launcher for each in victims) and not scene.exits:
        return _no_store(scene, victims[0], "torchrun lost its rendezvous, or could not reach it.")
    return None


def _too_few(raised: Raised, summary: str) -> Finding:
    finding = rank_missing.NEVER_REPORTED.finding(
        critical=True,
        ranks=[],
        summary=summary,
        evidence=[quoted(str(raised.error)), "The log does not say which are missing."],
        where=where((NO_RANK if raised.rank is None else raised.rank, raised.error.frames)),
        lost_share=1.0,
    )
    finding.advice = _ALL_NODES
    return finding


def _no_store(scene: Scene, raised: Raised, summary: str) -> Finding:
    return rendezvous.NO_STORE.finding(
        critical=True,
        ranks=sorted(scene.who.present),
        summary=summary,
        evidence=[quoted(str(raised.error)), "If the node that hosts the store has failed, its own log says why."],
        where=where((NO_RANK if raised.rank is None else raised.rank, raised.error.frames)),
        lost_share=1.0,
    )


def failed_node(scene: Scene) -> Finding | None:
    failures = scene.said(Topic.NODE_FAILURE)
    if not failures:
        return None
    hosts = list(dict.fromkeys(each.detail for each in failures if each.detail))[:16]
    ranks = sorted({rank for host in hosts for rank in scene.who.ranks_on(host)})
    evidence = [f"It ran {name_ranks(ranks)}."] if ranks else []
    if hosts:
        summary = f"Slurm reports the failure of {first_few(hosts, 4)}."
    else:
        summary = "Slurm cancelled the job for the failure of a node."
        evidence.append("The log does not say which: the node in that message only wrote it. slurmctld's log does.")
    finding = node_unreachable.SILENT.finding(
        critical=True, ranks=ranks, summary=summary, evidence=evidence, lost_share=1.0
    )
    finding.hosts = hosts
    finding.advice = _NODE
    return finding
