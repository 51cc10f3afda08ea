"""A run's line in the list says what its report says."""

import pytest

from distobs.model.runs.parts import STEP_PARTS
from distobs.runs.listing import list_runs
from distobs.runs.reporting import report_of
from support.run_records import eventful, record


def blind():
    made = record()
    made.traits.blind = ["steps"]
    return made


RECORDS = [eventful(), blind(), record(state="running", points=0)]
RECORDS += [record(**{part: seconds}) for part in STEP_PARTS for seconds in (0.005, 0.006, 0.3)]
RECORDS += [record(points=1, input=0.04)]


@pytest.mark.parametrize("made", RECORDS)
def test_the_list_agrees_with_the_report(made):
    now = made.updated + 1000
    (listed,), report = list_runs([("", made)], now), report_of(made, now)
    for name in ("run_id", "state", "started", "world_size", "attempts", "restarts", "steps"):
        assert getattr(listed, name) == getattr(report, name)
    assert (listed.wall_seconds, listed.goodput) == pytest.approx((report.wall_seconds, report.goodput), abs=0.005)
    largest = [(each.cause, pytest.approx(each.share, abs=0.001)) for each in report.bottlenecks]
    assert (listed.bottleneck, listed.bottleneck_share) == [*largest, (None, None)][0]
