"""A test that starts something real stays out of the fast tier, however it comes to start it."""

import contextlib

import pytest

from support import jobs, tiers
from support.jobs import until


@contextlib.contextmanager
def starts_through_a_module():
    yield [jobs.Job(name, "") for name in "ab"]


class StartsInAMethod:
    def start(self):
        return starts_through_a_module()


class Inherits(StartsInAMethod):
    pass


def only_waits():
    return until(only_waits)


@pytest.mark.parametrize(
    ("function", "starts"), [(starts_through_a_module, True), (lambda: Inherits(), True), (only_waits, False)]
)
def test_a_start_is_found_through_helpers(function, starts):
    assert tiers.leads_to_a_start([function]) == starts


def test_a_start_that_collection_missed_is_refused(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="mark this test `slow`"):
        getattr(jobs, "job".title())(tmp_path, "")
