"""Ranks that a framework keeps alive, simulated. Each healthy case stands beside the fault that it looks like."""

import pytest
from msgspec.structs import replace

from distobs.agent.rank.ending import FATAL_WITHIN_SECONDS, settle_worker
from distobs.aggregator.watch import driver
from distobs.diagnosis import diagnose
from distobs.diagnosis.triage.suspicion import suspicion
from distobs.model.snapshot import Ending, Error, Frame, Past, Window, WorkerState
from support.histories import STEPS, Instruction, Program, snapshot

RANKS = range(3)
AN_HOUR = 3600.0
RAISED = Error("ValueError", "a bad batch", (Frame("/src/actor.py", 31, "update"),))
LOST_PEER = Error("RuntimeError", "[gloo/transport/tcp/pair.cc:534] Connection closed by peer")
IDLE = WorkerState(between_calls=True)
IN_A_CALL = WorkerState()


def workers(stops, seconds):
    code = [Instruction("all_reduce", "0", 10, step) for step in range(STEPS)]
    program = Program({"0": list(RANKS)}, dict.fromkeys(RANKS, code), False, dict.fromkeys(RANKS, 0), host_stops=stops)
    result = snapshot(program, idle=seconds)
    return changed(result, RANKS, worker=IN_A_CALL, step_mode="optimizer")


def changed(result, ranks, **fields):
    return replace(result, ranks=result.ranks | {rank: replace(result.ranks[rank], **fields) for rank in ranks})


def level(seconds=AN_HOUR):
    return workers(dict.fromkeys(RANKS, 5), seconds)


def awaiting_rank_0(seconds):
    return workers({0: 5}, seconds)


def verdict(result):
    diagnosis = diagnose(result)
    return diagnosis.state, [(each.severity, each.kind, each.cause, each.ranks) for each in diagnosis.findings]


def test_workers_may_be_idle_for_any_time_but_not_stand_still_in_a_call():
    resting = changed(level(), RANKS, worker=IDLE)
    assert verdict(resting) == ("running", []) and not suspicion(resting)
    assert verdict(changed(resting, [1], worker=IN_A_CALL))[1] == [("critical", "job_stalled", "blocked", [1])]
    assert verdict(changed(resting, [1], worker=IN_A_CALL, idle=2.0))[1] == []


def test_an_idle_worker_is_named_only_once_its_peers_have_waited():
    assert verdict(changed(awaiting_rank_0(2.0), [0], worker=IDLE, idle=AN_HOUR))[1] == []
    assert verdict(changed(awaiting_rank_0(30.0), [0], worker=IDLE))[1] == [("warning", "rank_stuck", "idle", [0])]
    assert verdict(changed(awaiting_rank_0(AN_HOUR), [0], worker=IDLE))[1] == [("critical", "rank_stuck", "idle", [0])]


def test_an_exception_is_a_finding_only_if_peers_wait():
    failed = WorkerState(True, RAISED)
    assert verdict(changed(changed(level(), RANKS, worker=IDLE), [0], worker=failed)) == ("running", [])
    assert verdict(changed(awaiting_rank_0(2.0), [0], worker=failed))[1] == []
    waited_for = changed(changed(awaiting_rank_0(4.0), [0], worker=failed), RANKS, step_seconds=60.0)
    assert verdict(waited_for) == ("running", [("critical", "rank_died", "exception", [0])])
    assert suspicion(waited_for) and diagnose(waited_for).findings[0].where[0].line == 31


def test_a_hung_worker_stays_the_culprit_when_its_peers_time_out_and_live_on():
    timed_out = WorkerState(True, Error("RuntimeError", "[gloo/transport] Timed out waiting 1800000ms for recv"))
    result = changed(awaiting_rank_0(1800.0), [1, 2], worker=timed_out, waiting=None, phase="other", idle=1.0)
    assert verdict(result)[1] == [("critical", "rank_stuck", "blocked", [0])]


def ended(is_idle, error=None, error_age=1.0, **fields):
    ending = Ending(**fields)
    settle_worker(ending, is_idle, error, error_age)
    return ending


@pytest.mark.parametrize("how", [{"code": 1}, {"code": 0}, {"signal": "SIGTERM"}, {"signal": "SIGKILL"}, {}], ids=str)
def test_a_workers_calls_say_how_it_has_ended_and_not_its_status(how):
    def job(first):
        return changed(changed(level(1.0), RANKS, ending=ended(True, **how)), [0], ending=first)

    assert verdict(job(ended(True, **how))) == ("finished", [])
    assert verdict(job(ended(True, RAISED, **how))) == ("failed", [("critical", "rank_died", "exception", [0])])
    assert verdict(job(ended(True, RAISED, FATAL_WITHIN_SECONDS + 1, **how))) == ("finished", [])
    assert verdict(job(ended(False, **how)))[0] == ("failed" if how == {"signal": "SIGKILL"} else "cancelled")


@pytest.mark.parametrize("how", [{"signal": "SIGSEGV"}, {"signal": "SIGKILL", "out_of_memory": True}], ids=str)
def test_an_idle_worker_that_crashes_has_failed(how):
    assert verdict(changed(changed(level(1.0), RANKS, worker=IDLE), [0], ending=ended(True, **how)))[0] == "failed"


def test_one_worker_that_is_ended_in_a_call_has_died_and_those_ended_after_it_have_not():
    result = changed(awaiting_rank_0(1.0), [0], ending=ended(False, code=1, age=1.0))
    result = changed(result, [1], ending=ended(True, LOST_PEER, 0.9, code=1))
    result = changed(result, [2], ending=ended(False, code=1, alone=True), node="another")
    assert verdict(result) == ("failed", [("critical", "rank_died", "exited", [0])])


@pytest.mark.parametrize(
    ("idle", "forward", "kinds"), [(9.0, 1.0, []), (0.0, 1.0, ["job_slowed"]), (6.0, 4.0, ["job_slowed"])]
)
def test_longer_rests_between_calls_are_no_slowdown(idle, forward, kinds):
    usual = Window(10, 2.0, wait=0.0, forward=1.0, idle=1.0 if idle else 0.0)
    now = Window(10, 10.5, wait=0.0, forward=forward, idle=idle)
    result = changed(level(0.1), RANKS, past=Past(usual), windows=[now] * 6, step_age=0.1)
    assert [finding.kind for finding in diagnose(result).findings] == kinds


def test_stacks_are_fetched_when_a_rank_never_issues_its_groups_first_operation():
    """DDP's constructor waits in C++, which only a stack shows."""
    level_servers = changed(level(30.0), RANKS, step_mode="forward", phase="other", waiting=None)
    assert not suspicion(level_servers).needs_stacks
    assert suspicion(changed(level_servers, [1], channels={})).needs_stacks


def test_a_driver_that_ends_well_excuses_an_exception_only_if_no_rank_was_held_up(monkeypatch):
    resting = Ending(gone=True, code=0, dismissed_by="status 1")
    raised = changed(changed(level(), RANKS, ending=resting), [0], ending=replace(resting, code=1, error=RAISED))
    end = driver.DriverEnd()
    end.state = lambda: "succeeded"
    assert verdict(end.applied_to(raised)) == ("finished", [])
    for peer in (replace(resting, code=1, mid_call=True), replace(resting, code=1, error=LOST_PEER)):
        held_up = changed(raised, [1], ending=peer)
        assert end.applied_to(held_up) is held_up
    end.state = lambda: "running"
    assert end.is_awaited(raised)
    monkeypatch.setattr(driver, "PATIENCE_SECONDS", 0)
    assert not end.is_awaited(raised)
    end.state = lambda: "succeeded"
    assert verdict(end.applied_to(raised))[0] == "failed"


@pytest.mark.parametrize(("later", "state"), [(0.2, "cancelled"), (1.5, "failed")])
def test_workers_that_are_ended_at_once_were_cancelled_though_only_one_has_seen_the_signal(later, state):
    exited = Ending(gone=True, code=1, dismissed_by="status 1", mid_call=True, age=2.0 - later)
    signalled = replace(exited, code=None, signal="SIGTERM", age=2.0)
    assert verdict(changed(changed(level(), RANKS, ending=exited), [1], ending=signalled))[0] == state
