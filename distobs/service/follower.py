"""What an agent does while the aggregator is elsewhere."""

from __future__ import annotations

import time
from collections.abc import Callable

from distobs.agent.node import Node
from distobs.diagnosis import job_state
from distobs.model.findings import Diagnosis
from distobs.model.masking import secrets
from distobs.protocol.wire import Digest, Notice, Welcome
from distobs.service.base import Service
from distobs.service.uplink import Uplink


class Follower:
    """Reports to the aggregator and heeds it; judges its own node once that is lost. Owns the uplink, on the loop."""

    def __init__(self, service: Service, node: Node, digest: Callable[[], Digest]) -> None:
        self._service = service
        self._node = node
        self.over: Notice | None = None  # once the aggregator has said that the job is
        self.uplink = Uplink(node, service.settings, digest, self._welcomed, self._noticed)

    @property
    def is_asked_to_linger(self) -> bool:
        return self.over is not None and self.over.linger

    async def look(self) -> None:
        service = self._service
        uplink = self.uplink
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
        if self.over is None:
            what = "lost the aggregator" if uplink.welcome else "cannot reach the aggregator"
            service.console.warn(f"{what}: {uplink.trouble}. This node keeps its own evidence, and training goes on.")
            self.note_lost_aggregator()
        await service.judge()

    def note_lost_aggregator(self) -> None:
        lost = self.uplink.lost_node()
        if lost and self.over is None:
            self._service.job.lost_aggregator = lost

    def _welcomed(self, welcome: Welcome) -> None:
        job = self._service.job
        job.run_id = welcome.run_id
        self._node.run_id = welcome.run_id
        self._service.read_token = welcome.read_token
        secrets.remember([welcome.read_token])
        self.over = None
        if job.lost_aggregator is not None:
            self._service.console.say(["connected to the aggregator again"])
            job.episodes.clear([])  # or a second loss would be no news, and leave no evidence
            job.lost_aggregator = None

    def _noticed(self, notice: Notice) -> None:
        if notice.what == "over":
            # The aggregator may end before this node does. Its summary then says nothing of what happens here.
            self.over = notice if all(rank.gone for rank in self._node.ranks.values()) else Notice("over")
        elif notice.what == "abort":
            self._service.watch.aborted = True
            self._service.abort(notice.lines)
        else:
            self._service.console.say(notice.lines)
