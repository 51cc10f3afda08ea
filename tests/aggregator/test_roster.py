"""Attempts, as the aggregator numbers them from the order in which nodes report."""

from itertools import permutations
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from distobs.aggregator.cluster.links import RemoteLink
from distobs.aggregator.cluster.roster import NodeRefusedError, Roster
from distobs.aggregator.job import Job
from distobs.aggregator.traces.step_traces import step_ids
from distobs.config import Settings
from distobs.model.snapshot import Ending, RankState
from distobs.protocol.wire import Digest

LINK = RemoteLink(None, "elsewhere")


def digest(node, generation, rank, world_size, ending=None):
    return Digest(node, node, 1, generation, world_size, [RankState(rank, node=node, ending=ending)])


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_restart_that_adds_a_node_and_swaps_ranks_is_one_attempt_in_any_order(order):
    roster = Roster()
    for ending in (None, Ending(signal="SIGTERM")):
        for rank, node in enumerate("ab"):
            roster.accept(digest(node, "old", rank, 2, ending), LINK)
    restarted = [digest("b", "new", 0, 3), digest("a", "new", 1, 3), digest("c", "new", 2, 3)]
    for place in order:
        roster.accept(restarted[place], LINK)
    states, lost = roster.states()
    assert (roster.attempt, [(state.node, state.alive) for state in states.values()], lost) == (
        1,
        [(n, True) for n in "bac"],
        [],
    )


def test_a_second_node_cannot_take_a_living_rank():
    roster = Roster()
    roster.accept(digest("a", "one", 0, 2), LINK)
    with pytest.raises(NodeRefusedError, match="another node has rank 0"):
        roster.accept(digest("b", "two", 0, 2), LINK)


@pytest.mark.parametrize(
    ("ages", "silent"),
    [
        ([0, 1, 2, 3.5, 1], []),  # one report is late
        ([0, 1, 5.5, 2, 1], ["2"]),
        ([5, 6, 5.5, 6, 5], []),  # the aggregator has been busy
        ([9, 9, 9, 0, 1], ["0", "1", "2"]),
    ],
)
def test_a_large_job_stops_waiting_for_a_node_that_is_behind_the_others(monkeypatch, ages, silent):
    roster, clock = Roster(), SimpleNamespace()
    monkeypatch.setattr("distobs.aggregator.cluster.roster.time", clock)
    monkeypatch.setattr("distobs.aggregator.cluster.process_limits.collect_seldom", lambda: None)
    for rank, age in enumerate(ages):
        clock.monotonic = lambda age=age: 100.0 - age
        roster.accept(digest(str(rank), "one", rank, 16384), LINK)
    clock.monotonic = lambda: 100.0
    assert [member.digest.node for member in roster.falling_silent()] == silent


def test_attempts_begin_at_the_schedulers_count_and_go_on_from_it():
    roster = Roster()
    numbers = []
    for generation, restarts in (("requeued", 3), ("restarted by torchrun", 3), ("replaced", 7)):
        for rank, node in enumerate("ab"):
            # Kubernetes counts the failures of each Pod apart, and a node that joins begins no attempt.
            roster.accept(replace(digest(node, generation, rank, 2, Ending(code=1)), restarts=restarts + rank), LINK)
        numbers.append((roster.attempt, len(roster.members)))
    assert numbers == [(3, 2), (4, 2), (7, 2)]


def test_two_jobs_of_one_name_share_no_trace_and_a_replaced_aggregator_keeps_its_own():
    def first_trace(*digests):
        job = Job(Settings(), "train", 0)
        for each in digests:
            job.roster.accept(each, LINK)
        return step_ids(job, []).trace(1)

    first = digest("a", "one", 0, 2)
    assert first_trace(first) == first_trace(first, digest("b", "two", 1, 2))
    others = [digest("c", "one", 0, 2), digest("a", "again", 0, 2), replace(first, restarts=1)]
    assert len({first_trace(each) for each in (first, *others)}) == 4
