"""When a large job is judged. A round costs time for every rank, so only trouble brings one forward."""

from __future__ import annotations

import time

from distobs.aggregator.job import Job
from distobs.diagnosis.analysis.view import View
from distobs.model.scale import policy_for
from distobs.model.snapshot import Snapshot

SURVEY_FETCH_SECONDS = 3.0
RESTS_PER_ROUND = 4
EAGER_SECONDS = 10.0  # for this long, new trouble that no finding explains is looked at as often as there is news


class Pacing:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._stall_seconds = View(job.snapshot()).stall_seconds(None)
        self._signs = (False, False, 0)
        self._round_began = self._round_seconds = 0.0  # in CPU time
        self._changed_at = self._judged_at = self._surveyed_at = 0.0

    async def is_due(self) -> bool:
        """Takes a moment for each node and none for its ranks. Now and then it has the nodes send whole digests."""
        roster, now = self._job.roster, time.monotonic()
        policy = policy_for(roster.world_size)
        if not (self._job.role.sees_whole_job and policy.sends_deltas):
            return True
        members, self._round_began = roster.members, time.process_time()
        stillness = max(member.stillness for member in members)
        signs = (stillness >= self._stall_seconds, roster.is_complete, roster.attempt)
        if signs != self._signs:
            self._signs, self._changed_at = signs, now
            return True
        stalled, all_report, _ = signs
        unexplained = not any(finding.costs_everything for finding in self._job.verdict.findings)
        eager = stalled and unexplained and now - self._changed_at < EAGER_SECONDS
        pause = policy.refresh_seconds
        # A survey would be in the way of a stall that is beginning, and trends do not change while one lasts.
        put_off = EAGER_SECONDS if stillness >= self._stall_seconds / 2 else 0.0
        if now - self._surveyed_at >= pause + put_off and not eager and (unexplained or not stalled):
            self._surveyed_at = now
            await self._job.refresh_digests(SURVEY_FETCH_SECONDS + policy.grace_seconds)
            return True
        rest = self._round_seconds if eager else max(pause / 2, RESTS_PER_ROUND * self._round_seconds)
        return (stalled or not all_report) and now - self._judged_at >= rest

    def note_round(self, digests: Snapshot) -> None:
        view, self._round_seconds = View(digests), time.process_time() - self._round_began
        self._stall_seconds, self._judged_at = view.stall_seconds(view.pace), time.monotonic()
