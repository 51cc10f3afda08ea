"""When a large job is judged. A round costs time for every rank, so only trouble brings one forward."""

from __future__ import annotations

import time
from typing import NamedTuple

from distobs.aggregator.job import Job
from distobs.diagnosis.analysis.view import View
from distobs.model.scale import policy_for
from distobs.model.snapshot import Snapshot

REFRESH_FETCH_SECONDS = 3.0
LONGEST_DELAY_SECONDS = 10.0  # of a full refresh
RESTS_PER_ROUND = 4
EAGER_SECONDS = 10.0  # for this long, new trouble that no finding explains is looked at as often as there is news


class _Signs(NamedTuple):
    """A change in any of these brings a round forward."""

    is_stalled: bool = False
    all_report: bool = False
    attempt: int = 0
    is_cancelled: bool = False


class Schedule:
    """Owns the times of the last round, full refresh and change in the signs. Used by the watch loop."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stall_seconds = View(job.snapshot()).stall_seconds(None)
        self._signs = _Signs()
        self._round_began = 0.0  # in CPU time
        self._round_seconds = 0.0
        self._changed_at = 0.0
        self._judged_at = 0.0
        self._refreshed_at = 0.0

    async def is_due(self) -> bool:
        """Takes a moment for each node and none for its ranks. Now and then it has the nodes send whole digests."""
        roster = self._job.roster
        now = time.monotonic()
        policy = policy_for(roster.world_size)
        if not (self._job.role.sees_whole_job and policy.sends_deltas):
            return True
        self._round_began = time.process_time()
        longest_idle = max(member.longest_idle for member in roster.members)
        is_cancelled = any(member.digest.cancelled for member in roster.members)
        signs = _Signs(longest_idle >= self._stall_seconds, roster.is_complete, roster.attempt, is_cancelled)
        if signs != self._signs:
            self._signs = signs
            self._changed_at = now
            return True
        unexplained = not any(finding.costs_everything for finding in self._job.verdict.findings)
        eager = signs.is_stalled and unexplained and now - self._changed_at < EAGER_SECONDS
        pause = policy.refresh_seconds
        # A full refresh would be in the way of a stall that is beginning, and trends do not change while one lasts.
        is_stalling = longest_idle >= self._stall_seconds / 2
        # It would also take the time that a scrape of the whole job needs to meet its deadline.
        is_scraped = self._job.ranks_being_scraped >= roster.world_size
        put_off = LONGEST_DELAY_SECONDS if is_stalling or is_scraped else 0.0
        if now - self._refreshed_at >= pause + put_off and not eager and (unexplained or not signs.is_stalled):
            self._refreshed_at = now
            await self._job.refresh_digests(REFRESH_FETCH_SECONDS + policy.grace_seconds)
            return True
        rest = self._round_seconds if eager else max(pause / 2, RESTS_PER_ROUND * self._round_seconds)
        return (signs.is_stalled or not signs.all_report) and now - self._judged_at >= rest

    def note_round(self, digests: Snapshot) -> None:
        view = View(digests)
        self._round_seconds = time.process_time() - self._round_began
        self._stall_seconds = view.stall_seconds(view.pace)
        self._judged_at = time.monotonic()
