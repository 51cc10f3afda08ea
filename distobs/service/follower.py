"""What an agent does while the aggregator is elsewhere."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from msgspec.structs import replace

from distobs.agent.node import Node
from distobs.aggregator.watch.summary import headline
from distobs.diagnosis import diagnose, job_state
from distobs.diagnosis.analysis import endings
from distobs.diagnosis.rules.stopped import rank_died
from distobs.model.findings import Diagnosis
from distobs.model.masking import secrets
from distobs.protocol.wire import Digest, Notice, Verdict, Welcome
from distobs.service.base import Service
from distobs.service.uplink import Uplink


class Follower:
    """Reports to the aggregator and heeds it; judges its own node once that is lost. Owns the uplink, on the loop."""

    def __init__(self, service: Service, node: Node, digest: Callable[[], Digest]) -> None:
        self._service = service
        self._node = node
        self.over: Notice | None = None  # once the aggregator has said that the job is
        self._relayed_to = ""  # the generation of ranks that the aggregator's last verdict was about
        self.uplink = Uplink(node, service.settings, digest, self._welcomed, self._noticed)

    @property
    def is_asked_to_linger(self) -> bool:
        return self.over is not None and self.over.linger

    @property
    def has_heard_the_end(self) -> bool:
        """The aggregator has said that the job has failed or was cancelled, which explains what follows here."""
        relayed = self._service.job.relayed
        return relayed is not None and relayed.state in ("failed", "cancelled")

    def choose_spokesman(self) -> None:
        """In a shared log that is rank 0's node, and the next one if the aggregator is lost with that."""
        job = self._service.job
        welcome = self.uplink.welcome
        lost = set(job.lost_aggregator.ranks if job.lost_aggregator else ())
        first = next(rank for rank in itertools.count() if rank not in lost)
        job.has_spokesman = self._service.console.is_shared and welcome is not None and first not in self._node.ranks

    async def look(self) -> None:
        service = self._service
        uplink = self.uplink
        self.choose_spokesman()
        if service.job.relayed and self._relayed_to != self._node.generation:
            service.job.relayed = replace(service.job.relayed, state="starting")
        if service.pauses.is_catching_up() and not uplink.url:
            return
        if uplink.url:
            uplink.connected_at = time.monotonic()
        if not uplink.is_orphan:
            snapshot = service.job.snapshot()
            service.job.verdict = Diagnosis(
                run_id=snapshot.run_id, world_size=snapshot.world_size, status="unknown", state=job_state(snapshot)
            )
            return
        self.note_lost_aggregator()
        if self.over is None and not service.job.has_spokesman:
            what = "lost the aggregator" if uplink.welcome else "cannot reach the aggregator"
            service.console.warn(f"{what}: {uplink.trouble}. This node keeps its own evidence, and training goes on.")
        await service.judge()

    def add_own_deaths(self) -> None:
        """To a verdict that is older than they are. This node cannot wait for the next."""
        job = self._service.job
        snapshot = job.snapshot()
        if any(endings.is_own_failure(state.ending) for state in snapshot.ranks.values()):
            deaths = filter(rank_died.KIND.matches, diagnose(snapshot).findings)
            relayed = job.relayed or Verdict("failed")
            job.relayed = replace(relayed, lines=[*map(headline, deaths), *relayed.lines])

    def note_lost_aggregator(self) -> None:
        lost = self.uplink.lost_node()
        if lost and self.over is None:
            self._service.job.lost_aggregator = lost
            self.choose_spokesman()

    def _welcomed(self, welcome: Welcome) -> None:
        job = self._service.job
        job.run_id = welcome.run_id
        self._node.run_id = welcome.run_id
        self._service.read_token = welcome.read_token
        secrets.remember([welcome.read_token])
        self.over = None
        if job.lost_aggregator is not None:
            if not job.has_spokesman:
                self._service.console.say(["connected to the aggregator again"])
            job.episodes.clear([])  # or a second loss would be no news, and leave no evidence
            self._service.watch.resolve_alerts()
            job.lost_aggregator = None
        self.choose_spokesman()

    def _noticed(self, notice: Notice | Verdict) -> None:
        if isinstance(notice, Verdict):
            self._service.job.relayed = notice
            self._relayed_to = self._node.generation
        elif notice.what == "over":
            # The aggregator may end before this node does. Its summary then says nothing of what happens here.
            self.over = notice if all(rank.gone for rank in self._node.ranks.values()) else Notice("over")
        elif notice.what == "abort":
            self._service.watch.aborted = True
            self._service.abort(notice.lines)
        else:
            self._service.console.say(notice.lines)
