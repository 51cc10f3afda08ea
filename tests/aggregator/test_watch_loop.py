"""Sequences of events through the watch loop, on simulated ranks and recorded bundles: what came first hides nothing."""

import asyncio
import gc
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from distobs import config
from distobs.aggregator.incidents import bundle
from distobs.aggregator.roles import STANDALONE
from distobs.aggregator.watch.episodes import MAX_REMEMBERED, REPEATS_FOR_ROUTINE
from distobs.aggregator.watch.last_seen import LastSeen
from distobs.aggregator.watch.webhook import request, sender
from distobs.aggregator.watch.webhook.message import Message
from distobs.diagnosis import diagnose
from distobs.model.findings import Finding
from distobs.model.snapshot import Ending, Error, Frame, LostNode, Snapshot
from distobs.service.standalone import Standalone
from support.histories import STEPS, Instruction, Program, snapshot
from support.replay import Replay

BUNDLES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("bundles/*.zip"))}
RANKS = range(3)
CHECKPOINT, ELSEWHERE = 70, 90


@pytest.fixture
def run(tmp_path):
    with Replay(tmp_path) as replay:
        yield replay


def reducing(steps=STEPS):
    """Two like all-reduces in each step."""
    code = [Instruction("all_reduce", "0", line, step) for step in range(steps) for line in (10, 20)]
    return Program({"0": list(RANKS)}, {rank: list(code) for rank in RANKS}, False, dict.fromkeys(RANKS, 0))


def training():
    return snapshot(reducing(), rounds=6, idle=0.0)


def held_up(seconds, line, cpu=0.0, rank=0):
    program = reducing()
    program.host_stops[rank] = 10
    result = snapshot(program, idle=seconds)
    result.details[rank].stacks.threads[0].frames = (Frame("/src/train.py", line, "main"),)
    result.details[rank].stacks.cpu = cpu
    return result


def stall(run, seconds, line=CHECKPOINT, **how):
    for second in range(1, seconds + 1):
        run.show(held_up(second, line, **how))


def checkpoints(run, count, seconds=5):
    for _ in range(count):
        stall(run, seconds)
        run.show(training())


def test_a_wait_that_has_ended_before_is_no_finding_again(run):
    checkpoints(run, 8)
    assert [line.split()[0] for line in run.headlines] == ["WARNING", "cleared"]
    assert [post["event"] for post in run.posts] == ["found", "cleared"]


def test_a_workers_exception_that_was_seen_once_clears_without_a_duration(run):
    raised = bundle.read(BUNDLES["call_raises_in_worker"]).snapshot
    run.show(raised)
    run.show(replace(training(), attempt=raised.attempt))
    checkpoints(run, 1)
    cleared = [line.partition(":")[0] for line in run.headlines if line.startswith("cleared")]
    assert (cleared[0], cleared[1].startswith("cleared after")) == ("cleared", True)


def test_a_warning_that_keeps_coming_leaves_the_log_but_not_the_webhook_or_the_collector(run):
    for _ in range(8):
        for second in range(1, 6):
            without_stack = held_up(second, CHECKPOINT)  # so no habit can be learnt
            without_stack.details[0].stacks.threads.clear()
            run.show(without_stack)
        run.show(training())
    assert [line.split()[0] for line in run.headlines] == ["WARNING", "cleared"] * REPEATS_FOR_ROUTINE
    assert "keeps coming back" in run.printed[-2][-1]
    assert [post["event"] for post in run.posts] == ["found", "cleared"] * 8
    assert len(run.logged) == 16


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stall_at_another_line_after_many_checkpoints_is_printed_at_once(run, rank):
    checkpoints(run, 7)
    run.printed.clear()
    stall(run, 3, ELSEWHERE, rank=rank)
    assert [line.split()[0] for line in run.headlines] == ["WARNING"]


def test_the_checkpoint_that_never_ends_is_printed_when_it_outlasts_the_others(run):
    checkpoints(run, 7, seconds=20)
    run.printed.clear()
    stall(run, 32)
    assert not run.printed
    for second in range(33, 60):
        run.show(held_up(second, CHECKPOINT))
    (lines,) = run.printed
    assert "  Earlier waits here ended within about 20 s." in lines
    run.show(held_up(601, CHECKPOINT), after=540)
    assert run.headlines[-1].startswith("CRITICAL")
    assert run.posts[-1]["finding"]["severity"] == "critical"
    saved = bundle.read(Path(run.posts[-1]["incident"])).snapshot
    assert diagnose(saved).findings[0].evidence == run.posts[-1]["finding"]["evidence"]


def test_one_long_stall_does_not_become_the_routine_but_two_do(run):
    checkpoints(run, 6)
    for expected in (["WARNING", "the", "cleared"], ["WARNING", "cleared"], []):  # only the first is saved
        run.printed.clear()
        checkpoints(run, 1, seconds=60)
        assert [line.split()[0] for line in run.headlines] == expected


def test_duplicate_data_do_not_clear_because_the_job_stalls(run):
    duplicated = bundle.read(BUNDLES["sampler_keeps_epoch_zero"]).snapshot
    run.show(duplicated)
    stall(run, 5)
    run.show(duplicated)
    assert [(post["event"], post["finding"]["kind"]) for post in run.posts] == [
        ("found", "duplicate_data"),
        ("found", "rank_stuck"),
        ("cleared", "rank_stuck"),
    ]


def test_a_rank_that_a_signal_had_stopped_teaches_no_habit(run):
    for second in range(1, 20):
        stopped = held_up(second, CHECKPOINT)
        stopped.ranks[0].stopped_for = second
        run.show(stopped)
    run.show(training())
    run.printed.clear()
    stall(run, 3)
    assert [line.split()[0] for line in run.headlines] == ["WARNING"]


@pytest.mark.parametrize("earlier", [0, 7])
def test_a_hang_that_follows_a_checkpoint_without_a_step_between_is_told(run, earlier):
    checkpoints(run, earlier, seconds=30)
    stall(run, 4)
    run.printed.clear()
    for second in range(5, 12):
        run.show(held_up(second, ELSEWHERE))
    (lines,) = run.printed
    assert f"train.py:{ELSEWHERE}" in lines[1]
    assert (run.posts[-1]["event"], run.posts[-1]["finding"]["where"][0]["line"]) == ("found", ELSEWHERE)


def test_a_busy_rank_that_moves_from_line_to_line_is_told_once(run):
    for second in range(1, 40):
        run.show(held_up(second, 100 + second // 5, cpu=1.0))
    assert len(run.printed) == len(run.posts) == 1


def skipping(stops=None, steps=20):
    """Rank 1 leaves out an all-reduce in step 3, and all go on."""
    program = reducing(steps)
    del program.code[1][4]
    program.host_stops = stops or {}
    return program


def forget_the_skip(result):
    for detail in result.details.values():
        detail.ops = detail.ops[-6:]


def die(result, rank):
    result.ranks[rank].ending = Ending(code=1, error=Error("OutOfMemoryError", "CUDA out of memory."), age=1)


def freeze(result, rank):
    result.ranks[rank].stopped_for = 5.0


def lose(result, rank):
    del result.ranks[rank], result.details[rank]
    result.lost = [LostNode("node-9", [rank], 9.0)]


@pytest.mark.parametrize("rank", [1, 2], ids=["the same rank", "another rank"])
@pytest.mark.parametrize("still_in_the_rings", [True, False])
@pytest.mark.parametrize(
    ("happen", "kind", "cause"),
    [
        (die, "rank_died", "out_of_memory"),
        (freeze, "rank_stuck", "stopped"),
        (lose, "node_unreachable", None),
        (lambda result, rank: None, "rank_stuck", "blocked"),
    ],
)
def test_a_silent_mismatch_hides_no_later_fault(run, happen, kind, cause, still_in_the_rings, rank):
    running = snapshot(skipping(), rounds=20, idle=0.0)
    running.ranks[1].channels["0"].checksum = 1
    (silent,) = run.show(running)
    assert (silent.cause, silent.ranks, silent.lost_share) == ("skipped_collective", [1], 0)

    later = snapshot(skipping(stops={rank: 30}))
    if not still_in_the_rings:
        forget_the_skip(later)
    happen(later, rank)
    for _ in range(3):
        findings = run.show(later)
    (fault,) = [finding for finding in findings if finding != silent]
    assert (fault.kind, fault.cause, fault.ranks, fault.lost_share) == (kind, cause, [rank], 1)
    assert silent in findings
    assert run.headlines == [silent.lines()[0], fault.lines()[0]]
    assert [post["finding"]["kind"] for post in run.posts] == [silent.kind, kind]


@pytest.mark.parametrize(("happen", "kind"), [(die, "rank_died"), (freeze, "rank_stuck")])
def test_one_snapshot_shows_both_a_silent_mismatch_and_a_later_fault(happen, kind):
    result = snapshot(skipping(stops={1: 30}))
    happen(result, 1)
    assert {finding.kind: finding.lost_share for finding in diagnose(result).findings} == {
        "collective_mismatch": 0,
        kind: 1,
    }


def test_the_hang_that_a_silent_mismatch_leads_to_is_told_and_blames_no_victim(run):
    program = reducing(steps=20)
    program.code[1].insert(4, Instruction("all_reduce", "0", 500, 2))
    running = snapshot(program, rounds=20, idle=0.0)
    running.ranks[1].channels["0"].checksum = 1
    run.show(running)
    at_the_end = snapshot(program)
    forget_the_skip(at_the_end)
    for _ in range(3):
        (finding,) = run.show(at_the_end)
    assert (finding.cause, finding.ranks, finding.lost_share) == ("extra_collective", [1], 1)
    assert sum("may be why the job stopped" in line for line in finding.evidence) == 1
    assert [post["finding"]["lost_share"] for post in run.posts] == [0, 1]


@pytest.mark.parametrize("name", BUNDLES)
def test_no_recorded_stoppage_is_hidden_by_an_earlier_silent_mismatch(name):
    recorded = bundle.read(BUNDLES[name]).snapshot
    own = diagnose(recorded).findings[0]
    silent = diagnose(bundle.read(BUNDLES["silent_skip"]).snapshot).findings
    findings = diagnose(replace(recorded, proven=silent)).findings
    if own.costs_everything and own.kind not in ("non_finite", "replica_divergence", "not_learning"):
        assert any(own.summary in "\n".join(each.lines()) and each.costs_everything for each in findings)
    if own.kind in ("rank_died", "rank_stuck", "deadlock"):
        assert own in findings


def test_more_findings_than_are_remembered_are_each_told_once(run):
    pairs = range(MAX_REMEMBERED + 20)
    code = {
        rank: [Instruction("send", "0", 10 + pair, peer=rank ^ 1)]
        for pair in pairs
        for rank in (2 * pair, 2 * pair + 1)
    }
    knotted = snapshot(Program({"0": list(code)}, code, False, dict.fromkeys(code, 0)))
    for _ in range(3):
        assert len(run.show(knotted)) == len(pairs)
    assert len(run.printed) == len(set(run.headlines)) == len(pairs)
    assert len(run.posts) == sender.MAX_QUEUED
    assert "findings behind" in run.warnings[0]
    assert run.job.episodes.lost_seconds["send_recv"] > 0
    run.show(training())
    assert len(run.printed) == 2 * len(pairs)
    assert len(run.job.episodes.all) == MAX_REMEMBERED


def test_serve_keeps_no_task_for_a_past_job_yet_delivers_its_findings(monkeypatch):
    delivered = []

    async def send(url, body, settings):
        delivered.append(body)

    async def serve():
        service = Standalone(config.load({"DISTOBS_WEBHOOK": "http://127.0.0.1/never-connected-to"}))
        for number in range(20):
            service.begin_job(f"run-{number}", 0, STANDALONE)
            finding = Finding(kind="rank_died", severity="critical", ranks=[0], summary="")
            service.watch.webhook.post(Message(service.job.run_id, finding))
        await service.watch.webhook.flush(60)
        left = asyncio.all_tasks() - {asyncio.current_task()}
        await service.console.let_go()
        return left

    monkeypatch.setattr(request, "post", send)
    assert asyncio.run(serve()) == set()
    assert len(delivered) == 20


@pytest.mark.parametrize("nccl", [False, True])
def test_a_verdict_leaves_nothing_to_the_garbage_collector(nccl):
    """A large job's collector runs rarely, and a cycle would hold a whole snapshot until then."""
    program = reducing()
    program.nccl, program.device_stops = nccl, {1: 10}
    stalled = snapshot(program)
    # Not the collector's count of garbage, to which earlier tests' finalizers and threads add.
    holders = sys.getrefcount(stalled)
    gc.disable()
    try:
        assert diagnose(stalled).findings
        held_by_cycles = sys.getrefcount(stalled) - holders
    finally:
        gc.enable()
    assert held_by_cycles == 0


def saved_bundles(folder):
    return sorted(folder.glob("*/incident-*.zip"))


def test_a_stall_is_saved_once_long_before_it_is_critical(run, tmp_path):
    stall(run, 19)
    assert not saved_bundles(tmp_path)
    for second in range(20, 120):
        run.show(held_up(second, CHECKPOINT))
    [path] = saved_bundles(tmp_path)
    [finding] = diagnose(bundle.read(path).snapshot).findings
    assert (finding.severity, finding.ranks, finding.where[0].line) == ("warning", [0], CHECKPOINT)
    assert run.headlines[-1] == f"the job has stood still for 20 s. Evidence saved: distobs doctor {path}"
    assert len(run.posts) == 1


def test_a_stall_is_not_saved_before_it_outlasts_those_that_have_passed(run, tmp_path):
    for line, seconds in enumerate((18, 26, 35), start=CHECKPOINT):
        stall(run, seconds, line)
        run.show(training())
    assert [headline.split()[0] for headline in run.headlines] == ["WARNING", "cleared"] * 3
    assert not saved_bundles(tmp_path)
    stall(run, 60, ELSEWHERE)
    assert len(saved_bundles(tmp_path)) == 1


def test_a_first_evaluation_is_not_saved_but_a_loop_that_never_ends_is(run, tmp_path):
    stall(run, 119, cpu=1.0)
    assert not saved_bundles(tmp_path)
    run.show(held_up(120, CHECKPOINT, cpu=1.0))
    assert saved_bundles(tmp_path)


def test_a_stall_that_the_user_allows_much_time_is_saved_after_twice_that(tmp_path):
    with Replay(tmp_path, DISTOBS_STALL_AFTER="30") as run:
        stall(run, 59)
        assert run.headlines
        assert not saved_bundles(tmp_path)
        run.show(held_up(61, CHECKPOINT))
        assert saved_bundles(tmp_path)


def told_to_end(shown):
    """A moment after a SIGTERM that no rank handles."""
    ending = Ending(gone=True, signal="SIGTERM")
    return replace(
        shown, ranks={rank: replace(state, ending=ending) for rank, state in shown.ranks.items()}, details={}
    )


def test_a_warning_is_saved_as_it_was_before_the_job_was_told_to_end(run, tmp_path):
    stall(run, 5)
    for _ in range(2):
        run.show(told_to_end(held_up(6, CHECKPOINT)))
    (path,) = tmp_path.rglob("*.zip")
    (finding,) = diagnose(bundle.read(path).snapshot).findings
    assert (finding.kind, finding.ranks, finding.where[0].line) == ("rank_stuck", [0], CHECKPOINT)
    assert [line.split()[0] for line in run.headlines] == ["WARNING", "the", "evidence"]


@pytest.mark.parametrize("past", [0, 8])
def test_neither_a_warning_that_has_passed_nor_a_usual_checkpoint_is_saved_at_a_cancellation(run, tmp_path, past):
    checkpoints(run, past + 1)
    last = held_up(5, CHECKPOINT) if past else training()
    run.show(last)
    printed = len(run.printed)
    run.show(told_to_end(last))
    assert (run.printed[printed:], list(tmp_path.rglob("*.zip"))) == ([], [])


@pytest.mark.parametrize("name", ["slow_forward", "slow_shard", "epoch_never_set"])
def test_a_finding_that_needed_no_stacks_gets_those_that_can_still_be_had(name):
    whole = bundle.read(BUNDLES[name]).snapshot
    without = replace(whole, details={rank: replace(each, stacks=None) for rank, each in whole.details.items()})
    verdict = diagnose(without)
    assert verdict.findings
    saved = LastSeen(without, verdict).completed(whole)
    assert [each.stacks for each in saved.details.values()] == [each.stacks for each in whole.details.values()]
    assert [each.kind for each in diagnose(saved).findings] == [each.kind for each in verdict.findings]


def test_a_large_jobs_last_round_is_kept_whole_but_not_as_its_objects():
    state = next(iter(bundle.read(BUNDLES["uneven_inputs"]).snapshot.ranks.values()))
    large = Snapshot("large", 512, ranks={rank: replace(state, rank=rank) for rank in range(512)})
    kept = LastSeen(large, diagnose(large)).snapshot
    assert kept == large
    assert kept.ranks[0] is not large.ranks[0]


@pytest.mark.parametrize("answering", [[], [0]])
def test_a_stall_does_not_clear_because_the_nodes_were_too_slow_to_answer(run, answering):
    stall(run, 5)
    for second in (6, 7, 8):
        late = held_up(second, CHECKPOINT)
        for state in late.ranks.values():
            state.waiting = None  # as under DDP, which waits in C++
        late.details = {rank: late.details[rank] for rank in answering}
        assert [finding.kind for finding in run.show(late)] == ["rank_stuck"]
    assert [line.split()[0] for line in run.headlines] == ["WARNING"]
    run.show(training())
    assert [line.split()[0] for line in run.headlines] == ["WARNING", "cleared"]
