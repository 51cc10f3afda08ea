"""Fetches the ranks' details when the rules need them, and no more often than they can change the verdict."""

from __future__ import annotations

import time
from collections import Counter

from distobs.aggregator.job import Job
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.triage.focus import find_focus, is_borne_out
from distobs.diagnosis.triage.suspicion import Suspicion, suspicion
from distobs.diagnosis.wording import own_frames
from distobs.model.findings import Finding
from distobs.model.scale import policy_for
from distobs.model.snapshot import Frames, RankDetail, SingledOut, Snapshot
from distobs.protocol.requests import SampleStacks

FETCH_SECONDS = 3.0
EAGER_SECONDS = 7.0  # most thresholds fall within this; afterwards the pauses double
LONGEST_PAUSE_SECONDS = 60.0
SAMPLES = 20
MOST_LEEWAY = 4  # times as long, once some nodes of a large job have been late
# Stalls that come and go, as in a job with long steps, may take this share of the agents' time.
_BUSY_SHARE = 0.2


class Evidence:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._suspicion = Suspicion()
        self._details: dict[int, RankDetail] = {}
        self._singled_out: list[SingledOut] = []
        self._hot_spots: dict[int, list[Frames]] = {}
        self._began_at = self._refresh_at = self._rested_at = 0.0
        self._leeway = 1

    async def snapshot(self, digests: Snapshot, force: bool = False) -> Snapshot | None:
        """None while the details at hand are out of date and it is too soon for new ones."""
        snapshot, now = digests, time.monotonic()
        current = suspicion(snapshot)
        changed = current != self._suspicion
        if not current and not force:
            self._suspicion, self._details = current, {}
        elif force or changed or now >= self._refresh_at:
            if not force and now < self._rested_at and current.ended == self._suspicion.ended:
                return None
            focused = None if force else await self._focused(digests, current)
            if not focused and not force and _is_spreading(digests, current):
                return None
            snapshot = focused or await self.everything(with_stacks=force or current.needs_stacks)
            done = time.monotonic()
            self._began_at = now if changed else self._began_at
            self._refresh_at = done + min(LONGEST_PAUSE_SECONDS, max(0.8, done - self._began_at - EAGER_SECONDS))
            longest_rest = 5.0 + policy_for(snapshot.world_size).refresh_seconds
            self._rested_at = done + (0.0 if focused else min(longest_rest, (done - now) / _BUSY_SHARE - 1.5))
            self._suspicion, self._details, self._singled_out = current, snapshot.details, snapshot.singled_out
        else:
            snapshot.details = {rank: detail for rank, detail in self._details.items() if rank in snapshot.ranks}
            snapshot.singled_out = self._singled_out
        self._add_hot_spots(snapshot)
        return snapshot

    async def everything(self, with_stacks: bool = True) -> Snapshot:
        self._details = {}  # two sets of them may not fit
        policy = policy_for(len(self._job.all_ranks))
        timeout = (FETCH_SECONDS + policy.grace_seconds) * self._leeway
        snapshot = await self._job.detailed_snapshot(timeout, with_stacks)
        if policy.rations_details and any(state.rank not in snapshot.details for state in View(snapshot).living):
            self._leeway = min(MOST_LEEWAY, 2 * self._leeway)
        return snapshot

    async def _focused(self, digests: Snapshot, current: Suspicion) -> Snapshot | None:
        """With the details of only a few ranks of a large job, if those explain why it stands still."""
        if current.ended or current.uneven or not policy_for(len(digests.ranks)).rations_details:
            return None
        if (focus := find_focus(digests)) is None:
            return None
        snapshot = await self._job.detailed_snapshot(FETCH_SECONDS, ranks=focus.ranks)
        snapshot.singled_out = focus.singled_out
        return snapshot if is_borne_out(snapshot) else None

    def _add_hot_spots(self, snapshot: Snapshot) -> None:
        for rank in self._hot_spots.keys() & snapshot.ranks.keys():
            snapshot.details.setdefault(rank, RankDetail()).hot_spots = self._hot_spots[rank]

    async def find_slow_lines(self, snapshot: Snapshot, findings: list[Finding]) -> bool:
        """Samples a new straggler beside a typical rank. True if that added anything to the snapshot."""
        slow = {f.ranks[0]: f.waiting_ranks[:1] for f in findings if f.kind == "straggler"}
        self._hot_spots = {rank: spots for rank, spots in self._hot_spots.items() if rank in slow}
        new = [rank for rank in slow if rank not in self._hot_spots][:1]
        if not new:
            return False
        gathered = await self._job.fan_out.ask(SampleStacks(SAMPLES), [*new, *slow[new[0]]], FETCH_SECONDS)
        shares = {
            rank: Counter({frames: count / len(samples) for frames, count in Counter(map(own_frames, samples)).items()})
            for rank, samples in gathered.result.items()
        }
        excess = shares.pop(new[0], Counter()) - next(iter(shares.values()), Counter())
        self._hot_spots[new[0]] = [frames for frames, share in excess.most_common(2) if frames and share >= 0.15]
        self._add_hot_spots(snapshot)
        return True


def _is_spreading(digests: Snapshot, current: Suspicion) -> bool:
    """A large job's stall is so new that the next deltas may yet single out a few ranks."""
    if current.ended or current.uneven or not policy_for(len(digests.ranks)).rations_details:
        return False
    view = View(digests)
    longest = max(max(state.idle, state.stopped_for) for state in view.living)
    return longest < view.stall_seconds(view.pace) + policy_for(digests.world_size).report_seconds + 1
