"""A report's figures in words."""

from distobs.runs import wording
from distobs.runs.reporting import report_of
from support.run_records import record


def pace(**step):
    made = record(**step)
    return wording.pace(report_of(made, made.updated))[0]


def test_a_steps_time_says_so_when_stalls_are_much_of_it():
    assert pace(stalled=0.5).endswith("ms a step with the stalls")
    assert pace(stalled=0.005).endswith("ms a step")
