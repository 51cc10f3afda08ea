"""What reports, comparisons and pages take for granted about a record, beyond its types.

JSON has no NaN and no infinity, so only ranges are checked. `distobs runs` checks every record, which is why figures
are gathered into lists and not looked at one by one.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import fields

from distobs.model.findings import CRITICAL, WARNING
from distobs.model.ranks import MAX_WORLD_SIZE
from distobs.model.runs import record as limits
from distobs.model.runs.record import RunRecord, Traits
from distobs.protocol.wire import JOB_STATES

LAST_DATE = 2e11  # in the year 8307, so that any time zone can print it
MOST_SECONDS = 1e12
LARGEST = 1e40  # far above any count of FLOPs; with SMALLEST, products and quotients stay finite
SMALLEST = 1e-40
HEADROOM = 4  # times the writer's limits on lists, which a later release may raise
_LISTS = {
    "attempts": HEADROOM * limits.MAX_ATTEMPTS,
    "history": HEADROOM * limits.MAX_POINTS,
    "findings": HEADROOM * limits.MAX_FINDINGS,
    "hosts": HEADROOM * limits.MAX_HOSTS,
    "culprits": HEADROOM * limits.MAX_CULPRITS,
}
_ATTEMPT_COUNTS = attrgetter(
    "count", "steps", "samples", "tokens", "flops", "repeated_steps", "lost_steps", "saved_step"
)
_TRAIT_COUNTS = attrgetter(*(each.name for each in fields(Traits) if each.type in (int, float, int | None)))


def check_record(record: RunRecord) -> None:
    """Raises ValueError, which says what cannot be right."""
    if record.version < 1:
        raise ValueError("its version is below 1")
    if record.state not in JOB_STATES:
        raise ValueError("its state is none that a job can be in")
    for name, most in _LISTS.items():
        if len(getattr(record, name)) > most:
            raise ValueError(f"it has more than {most:,} entries in `{name}`")
    dates = [record.started, record.updated]
    ranks = [record.world_size]
    times: list[float] = []
    counts = [record.host_count, record.restarts, record.mfu.peak_flops if record.mfu else None]
    counts += _TRAIT_COUNTS(record.traits)
    for attempt in record.attempts:
        if attempt.repeated_steps > attempt.steps:
            raise ValueError("an attempt has repeated more steps than it has made")
        dates.append(attempt.started)
        ranks.append(attempt.world_size)
        times += attempt.seconds.values()
        counts += _ATTEMPT_COUNTS(attempt) + _TRAIT_COUNTS(attempt.traits)
    for past in record.findings:
        finding = past.finding
        if finding.severity not in (WARNING, CRITICAL):
            raise ValueError("a finding has no known severity")
        ranks += finding.ranks + finding.waiting_ranks
        times += (past.at, past.seconds, finding.seconds)
        counts += (past.times, finding.lost_share)
    for culprit in record.culprits:
        counts.append(culprit.times)
    for lines in record.lines.values():
        if len(lines) > HEADROOM * limits.MAX_LINES:
            raise ValueError(f"it has more than {HEADROOM * limits.MAX_LINES} lines of one part")
        for line in lines:
            if not 0 <= line.share <= 1.001:
                raise ValueError("a line's share is out of range")
            counts.append(line.samples)
    for point in record.history:
        times.append(point.at)
        times += point.seconds.values()
        counts += (point.steps, point.samples, point.tokens)
    _within("a date", dates, LAST_DATE)
    _within("a rank or a world size", ranks, MAX_WORLD_SIZE)
    _within("a time", times, MOST_SECONDS)
    _within("a count", counts, LARGEST)


def _within(what: str, figures: Iterable[float | None], most: float) -> None:
    """Each may also be 0 or unknown."""
    known = list(filter(None, figures))
    if known and not (min(known) >= SMALLEST and max(known) <= most):
        raise ValueError(f"{what} is {'negative' if min(known) < 0 else 'out of range'}")
