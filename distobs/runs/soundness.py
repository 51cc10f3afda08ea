"""What reports, comparisons and pages take for granted about a record, beyond its types.

JSON has no NaN and no infinity, so only ranges are checked. `distobs runs` checks every record, which is why figures
are gathered into lists and not looked at one by one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sized
from itertools import chain
from operator import attrgetter

from msgspec.structs import astuple

from distobs.model.findings import CRITICAL, NO_RANK, WARNING
from distobs.model.ranks import MAX_WORLD_SIZE
from distobs.model.runs import record as limits
from distobs.model.runs.record import Attempt, Line, PastFinding, Point, RunRecord, Traits
from distobs.protocol.wire import JOB_STATES

LAST_DATE = 2e11  # in the year 8307, so that any time zone can print it
MOST_SECONDS = 1e12
LARGEST = 1e40  # far above any count of FLOPs; with SMALLEST, products and quotients stay finite
SMALLEST = 1e-40
HEADROOM = 4  # times the writer's limits on lists, which a later release may raise
_ATTEMPT_COUNTS = attrgetter("steps", "samples", "tokens", "flops", "repeated_steps", "lost_steps", "saved_step")
_POINT_COUNTS = attrgetter("steps", "samples", "tokens")


def check_record(record: RunRecord) -> None:
    """Raises ValueError, which says what cannot be right."""
    _require(record.version >= 1, "its version is below 1")
    _require(record.state in JOB_STATES, "its state is none that a job can be in")
    _within("a date", (record.started, record.updated), LAST_DATE)
    _within("the world size", (record.world_size,), MAX_WORLD_SIZE)
    _within("the count of hosts", (record.host_count,))
    _check_traits(record.traits)
    _within("the peak of FLOPs", (record.mfu.peak_flops if record.mfu else None,))
    _not_too_many("attempts", record.attempts, limits.MAX_ATTEMPTS)
    _not_too_many("points of history", record.history, limits.MAX_POINTS)
    _not_too_many("findings", record.findings, limits.MAX_FINDINGS)
    _not_too_many("hosts", record.hosts, limits.MAX_HOSTS)
    _not_too_many("culprits", record.culprits, limits.MAX_CULPRITS)
    _within("a culprit's count", [culprit.times for culprit in record.culprits])
    for attempt in record.attempts:
        _check_attempt(attempt)
    for past in record.findings:
        _check_finding(past)
    for lines in record.lines.values():
        _not_too_many("lines of one part", lines, limits.MAX_LINES)
    _check_lines(list(chain.from_iterable(record.lines.values())))
    _check_history(record.history)


def _check_attempt(attempt: Attempt) -> None:
    _within("an attempt's date", (attempt.started,), LAST_DATE)
    _within("an attempt's world size", (attempt.world_size,), MAX_WORLD_SIZE)
    _within("an attempt's time", attempt.seconds.values(), MOST_SECONDS)
    _within("an attempt's count", _ATTEMPT_COUNTS(attempt))
    _require(1 <= attempt.count <= LARGEST, "the count of attempts is out of range")
    _require(attempt.repeated_steps <= attempt.steps, "an attempt has repeated more steps than it has made")
    _check_traits(attempt.traits)


def _check_traits(traits: Traits) -> None:
    _within("a count", [each for each in astuple(traits) if not isinstance(each, list | str)])


def _check_finding(past: PastFinding) -> None:
    finding = past.finding
    _require(finding.severity in (WARNING, CRITICAL), "a finding has no known severity")
    _within("a finding's time", (past.at, past.seconds, finding.seconds), MOST_SECONDS)
    _within("a finding's count", (past.times, finding.lost_share))
    _within("a finding's rank", chain(finding.ranks, finding.waiting_ranks), MAX_WORLD_SIZE)
    _within("a finding's rank", [place.rank for place in finding.where if place.rank != NO_RANK], MAX_WORLD_SIZE)


def _check_lines(lines: list[Line]) -> None:
    _within("a line's share", [line.share for line in lines], 1.001)
    _within("a line's count", [line.samples for line in lines])


def _check_history(points: list[Point]) -> None:
    _within("a time in its history", [point.at for point in points], MOST_SECONDS)
    _within("a time in its history", chain.from_iterable([point.seconds.values() for point in points]), MOST_SECONDS)
    _within("a count in its history", chain.from_iterable(map(_POINT_COUNTS, points)))


def _within(what: str, figures: Iterable[float | None], most: float = LARGEST) -> None:
    """Each may also be 0 or unknown."""
    known = list(filter(None, figures))
    if known and not (min(known) >= SMALLEST and max(known) <= most):
        raise ValueError(f"{what} is {'negative' if min(known) < 0 else 'out of range'}")


def _not_too_many(what: str, items: Sized, most_written: int) -> None:
    if len(items) > HEADROOM * most_written:
        raise ValueError(f"it has more than {HEADROOM * most_written:,} {what}")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
