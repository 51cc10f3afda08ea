"""Keeps every node up to date with the verdict. Any of them may end first, or be the only one whose log survives."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from msgspec import UNSET

from distobs.aggregator.cluster.links import Link
from distobs.aggregator.job import Job
from distobs.aggregator.watch.loop import Watch
from distobs.aggregator.watch.summary import finding_lines
from distobs.host import tasks
from distobs.protocol.wire import Verdict


class Relay:
    """Owns what each node was last told. Used on the aggregator's event loop."""

    def __init__(self) -> None:
        self._sent: WeakKeyDictionary[Link, object] = WeakKeyDictionary()

    def send(self, job: Job, watch: Watch) -> None:
        """After a round. A finding's seconds change in each, and are news only to a node that is about to sum up."""
        told = {(e.finding.kind, *e.finding.ranks, e.finding.severity, *e.told, e.cleared) for e in job.episodes.all}
        gist = hash((job.run_id, job.roster.attempt, job.verdict.state, watch.last_incident, frozenset(told)))
        verdict = Verdict(job.verdict.state, finding_lines(job), str(watch.last_incident or ""))
        for member in job.roster.members:
            news = (gist, member.has_ended)
            if member.digest.log is not UNSET and self._sent.get(member.link) != news:
                self._sent[member.link] = news
                tasks.spawn(member.link.send(verdict))
