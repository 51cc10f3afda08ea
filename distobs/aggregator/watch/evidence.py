"""Fetches the ranks' details when the rules need them, and no more often than they can change the verdict."""

from __future__ import annotations

import time
from collections import Counter

from distobs.aggregator.job import Job
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.rules.running import job_slowed, straggler
from distobs.diagnosis.triage.focus import find_focus, is_confirmed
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
HOT_SHARE = 0.15  # of the samples
MOST_TIMEOUT_FACTOR = 4  # times as long, once some nodes of a large job have been late
# Stalls that come and go, as in a job with long steps, may take this share of the agents' time.
_BUSY_SHARE = 0.2


class Evidence:
    """Owns the details and the sampled lines last fetched in one attempt. Used by the watch loop."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._suspicion = Suspicion()
        self._details: dict[int, RankDetail] = {}
        self._singled_out: list[SingledOut] = []
        self._hot_spots: dict[int, list[Frames]] = {}
        self._has_slowed = False  # those are of a job that has slowed, and not of stragglers
        self._began_at = 0.0  # when the suspicion last changed
        self._refresh_at = 0.0  # when the details are out of date even if it has not
        self._rested_at = 0.0  # before this, only a death is a reason to fetch them
        self._timeout_factor = 1

    async def snapshot(self, digests: Snapshot, force: bool = False) -> Snapshot | None:
        """None while the details at hand are out of date and it is too soon for new ones."""
        snapshot = digests
        now = time.monotonic()
        current = suspicion(digests)
        changed = current != self._suspicion
        if not current and not force:
            self._details = {}
        elif force or changed or now >= self._refresh_at:
            focused = None
            if not force:
                if now < self._rested_at and current.ended == self._suspicion.ended:
                    return None
                if not (current.ended or current.uneven) and policy_for(len(digests.ranks)).rations_details:
                    focused = await self._focused(digests)
                    if not focused and _is_spreading(digests):
                        return None
            snapshot = focused or await self.everything(with_stacks=force or current.needs_stacks)
            done = time.monotonic()
            if changed:
                self._began_at = now
            self._refresh_at = done + min(LONGEST_PAUSE_SECONDS, max(0.8, done - self._began_at - EAGER_SECONDS))
            self._rested_at = done if focused else done + _rest_seconds(done - now, snapshot.world_size)
            self._details = snapshot.details
            self._singled_out = snapshot.singled_out
        else:
            snapshot.details = {rank: detail for rank, detail in self._details.items() if rank in snapshot.ranks}
            snapshot.singled_out = self._singled_out
        self._suspicion = current
        return snapshot

    def is_incomplete(self, snapshot: Snapshot) -> bool:
        """Ranks stand still, and the details of some have not come in time."""
        if not self._suspicion.stalled or snapshot.singled_out:
            return False
        return any(state.rank not in snapshot.details for state in View(snapshot).living)

    async def everything(self, with_stacks: bool = True) -> Snapshot:
        self._details = {}  # two sets of them may not fit
        policy = policy_for(len(self._job.all_ranks))
        timeout = (FETCH_SECONDS + policy.grace_seconds) * self._timeout_factor
        snapshot = await self._job.detailed_snapshot(timeout, with_stacks)
        if policy.rations_details and any(state.rank not in snapshot.details for state in View(snapshot).living):
            self._timeout_factor = min(MOST_TIMEOUT_FACTOR, 2 * self._timeout_factor)
        return snapshot

    async def _focused(self, digests: Snapshot) -> Snapshot | None:
        """With the details of only a few ranks of a large job, if those explain why it stands still."""
        focus = find_focus(digests)
        if focus is None:
            return None
        snapshot = await self._job.detailed_snapshot(FETCH_SECONDS, ranks=focus.ranks)
        snapshot.singled_out = focus.singled_out
        return snapshot if is_confirmed(snapshot) else None

    def add_hot_spots(self, snapshot: Snapshot) -> None:
        for rank in self._hot_spots.keys() & snapshot.ranks.keys():
            snapshot.details.setdefault(rank, RankDetail()).hot_spots = self._hot_spots[rank]

    async def find_slow_lines(self, snapshot: Snapshot, findings: list[Finding]) -> bool:
        """Samples a new straggler beside a typical rank, or a rank of a job that has slowed.

        True if that added anything to the snapshot.
        """
        slow = {f.ranks[0]: f.waiting_ranks[:1] for f in findings if straggler.KIND.matches(f)}
        has_slowed = any(map(job_slowed.KIND.matches, findings))
        if has_slowed != self._has_slowed:
            self._hot_spots = {}
        self._has_slowed = has_slowed
        if has_slowed:
            slow = {job_slowed.trainers(View(snapshot))[0].rank: []}
        self._hot_spots = {rank: spots for rank, spots in self._hot_spots.items() if rank in slow}
        new = next((rank for rank in slow if rank not in self._hot_spots), None)
        if new is None:
            return False
        gathered = await self._job.fan_out.ask(SampleStacks(SAMPLES), [new, *slow[new]], FETCH_SECONDS)
        own = gathered.result.pop(new, [])
        self._hot_spots[new] = (
            _commonest(own) if has_slowed else _in_excess(own, next(iter(gathered.result.values()), []))
        )
        self.add_hot_spots(snapshot)
        return True


def _shares(samples: list[Frames]) -> Counter[Frames]:
    return Counter({frames: count / len(samples) for frames, count in Counter(map(own_frames, samples)).items()})


def _in_excess(own: list[Frames], typical: list[Frames]) -> list[Frames]:
    excess = _shares(own) - _shares(typical)
    return [frames for frames, share in excess.most_common(2) if frames and share >= HOT_SHARE]


def _commonest(samples: list[Frames]) -> list[Frames]:
    """A whole stack for each line, since torch's own frames tell the phase."""
    examples = {own_frames(frames): frames for frames in samples}
    return [examples[frames] for frames, share in _shares(samples).most_common() if frames and share >= HOT_SHARE]


def _rest_seconds(fetch_seconds: float, world_size: int) -> float:
    """How long the agents are left alone after all of them were asked, and took that long."""
    longest = 5.0 + policy_for(world_size).refresh_seconds
    return min(longest, fetch_seconds / _BUSY_SHARE - 1.5)


def _is_spreading(digests: Snapshot) -> bool:
    """A large job's stall is so new that the next deltas may yet single out a few ranks."""
    view = View(digests)
    longest = max(max(state.idle, state.stopped_for) for state in view.living)
    return longest < view.stall_seconds(view.pace) + policy_for(digests.world_size).report_seconds + 1
