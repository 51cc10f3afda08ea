"""The job as it was when the rules last found something. A signal ends the ranks before they can be asked again."""

from __future__ import annotations

from functools import cached_property

import msgspec
from msgspec.structs import replace

from distobs.diagnosis import diagnose
from distobs.model.findings import Diagnosis
from distobs.model.snapshot import RankDetail, RankState, Snapshot


class LastSeen:
    """Owns that round's snapshot and verdict, which become a bundle if the job is cancelled."""

    def __init__(self, snapshot: Snapshot, verdict: Diagnosis) -> None:
        # Two sets of a large job's details may not fit, and its agents keep what the ranks have left.
        is_too_much = snapshot.details_are_scarce and not snapshot.singled_out
        self._snapshot = replace(snapshot, details={}) if is_too_much else snapshot
        self._packed_states = b""
        if snapshot.details_are_scarce:  # as objects, they would double the memory when the next refresh replaces them
            self._packed_states = msgspec.msgpack.encode(snapshot.ranks)
            self._snapshot = replace(self._snapshot, ranks={})
        self.verdict = replace(verdict)

    @cached_property
    def snapshot(self) -> Snapshot:
        if not self._packed_states:
            return self._snapshot
        return replace(self._snapshot, ranks=msgspec.msgpack.decode(self._packed_states, type=dict[int, RankState]))

    @property
    def has_stacks(self) -> bool:
        return any(detail.stacks for detail in self.snapshot.details.values())

    def completed(self, later: Snapshot) -> Snapshot:
        """With as much of the later details as leaves the verdict the same: the ranks may have moved since."""
        known = self.snapshot.details
        fresh = {rank: detail for rank, detail in later.details.items() if rank in self.snapshot.ranks}
        stacks = {rank: replace(known.get(rank, RankDetail()), stacks=each.stacks) for rank, each in fresh.items()}
        whole = {rank: replace(each, hot_spots=stacks[rank].hot_spots) for rank, each in fresh.items()}
        for details in (whole, stacks):
            snapshot = replace(self.snapshot, details=known | details)
            if _gist(diagnose(snapshot)) == _gist(self.verdict):
                return snapshot
        return self.snapshot


def _gist(verdict: Diagnosis) -> list[tuple[str, str | None, list[int]]]:
    return [(finding.kind, finding.cause, finding.ranks) for finding in verdict.findings]
