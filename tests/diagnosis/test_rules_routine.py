"""Work, habits, start-up and exit, on simulated ranks. Each fault stands beside the healthy jobs that look like it."""

import pytest
from msgspec.structs import replace

from distobs.diagnosis import diagnose
from distobs.model.snapshot import (
    Call,
    Channel,
    Ending,
    Frame,
    Group,
    Habit,
    Joining,
    Op,
    RankDetail,
    RankState,
    Snapshot,
    Stacks,
    Thread,
    Writing,
)
from support.histories import STEPS, STUCK_LINE, Instruction, Program, snapshot

RANKS = range(3)
LIBRARY = "/usr/lib/python3.12"
TORCH = f"{LIBRARY}/site-packages/torch"
SCRIPT = Frame("/src/train.py", 50, "<module>")
SAVING = (Frame(f"{TORCH}/serialization.py", 1, "_save"), SCRIPT)
WAITERS_LINE = 800


def verdict(result):
    return [(finding.severity, finding.kind, finding.cause, finding.ranks) for finding in diagnose(result).findings]


def words(result):
    return "\n".join(line for finding in diagnose(result).findings for line in finding.lines())


def awaited(seconds, stack=None, cpu=0.0, timeout=1800.0, in_every_step=False, **fields):
    """Ranks 1 and 2 wait for rank 0, in a step's all-reduce or in a barrier after the last step."""
    code = [Instruction("all_reduce", "0", 10, step) for step in range(STEPS)] + [
        Instruction("barrier", "0", 20, STEPS)
    ]
    stop = 5 if in_every_step else STEPS
    program = Program(
        {"0": list(RANKS)}, dict.fromkeys(RANKS, code), False, dict.fromkeys(RANKS, 0), host_stops={0: stop}
    )
    result = snapshot(program, idle=seconds)
    result.ranks[0] = replace(result.ranks[0], **fields)
    result.details[0].stacks.cpu = cpu
    if stack:
        result.details[0].stacks.threads[0].frames = stack
    for state in result.ranks.values():
        state.groups["0"].timeout = timeout
    return result


AT_WORK = {
    "evaluates": {"idle": 0.1, "forward_age": 0.1},
    "evaluates slowly": {"idle": 2.5, "forward_age": 2.5},
    "trains": {"idle": 0.1, "step_age": 0.1},
    "writes": {"writing": Writing(1e6, 1e6)},
    "pickles": {"stack": SAVING, "cpu": 1.0},
    "has threads write": {"stack": SAVING, "writing": Writing(0, 1e6)},
}


@pytest.mark.parametrize("work", AT_WORK.values(), ids=AT_WORK)
def test_a_rank_at_work_is_no_finding_until_the_wait_nears_the_groups_timeout(work):
    assert not verdict(awaited(350, timeout=600, **work))
    late = awaited(450, timeout=600, **work)
    assert [(severity, ranks) for severity, _, _, ranks in verdict(late)] == [("warning", [0])]
    assert "Rank 0 is still" in words(late)
    assert "the group's timeout is 10 min" in words(late)


@pytest.mark.parametrize("work", AT_WORK.values(), ids=AT_WORK)
def test_long_work_is_a_warning_and_never_critical(work):
    assert [severity for severity, *_ in verdict(awaited(1000, timeout=None, **work))] == ["warning"]


@pytest.mark.parametrize(
    "state",
    [
        {"idle": 4.0, "forward_age": 4.0},
        {"writing": Writing(200, 200)},
        {"writing": Writing(0, 1e6)},
        {"stack": SAVING},
        {"idle": 0.1, "forward_age": 0.1, "batch": 90, "in_every_step": True},
    ],
    ids=["hangs in evaluation", "logs while it polls", "another thread writes", "its write hangs", "drops its batches"],
)
def test_what_only_looks_like_work_is_a_finding(state):
    assert [(kind, ranks) for _, kind, _, ranks in verdict(awaited(30, **state))] == [("rank_stuck", [0])]


@pytest.mark.parametrize(
    "state", [{"stack": SAVING, "writing": Writing(0, 0)}, {"writing": Writing(0, 0, since_step=1e6)}]
)
def test_a_checkpoint_that_shows_no_progress_is_given_time(state):
    assert not verdict(awaited(15, **state))
    assert verdict(awaited(21, **state))


def test_a_rank_with_longer_steps_than_its_peers_has_its_own_pace():
    assert not verdict(awaited(25, step_seconds=10.0))
    assert verdict(awaited(31, step_seconds=10.0))


def test_a_rank_that_its_peers_have_trained_without_is_still_starting():
    assert not verdict(awaited(10, cpu=1.0, steps=0, step_seconds=None))
    assert verdict(awaited(16, cpu=1.0, steps=0, step_seconds=None))


def test_a_rank_that_py_spy_has_paused_is_not_stuck():
    assert not verdict(awaited(10, inspected=True))


def with_habit(result, line, seconds=10.0):
    return replace(result, habits=[Habit("/src/train.py", line, seconds)])


@pytest.mark.parametrize("line", [STUCK_LINE, WAITERS_LINE], ids=["where it stands", "where they wait"])
def test_a_wait_is_a_finding_once_it_outlasts_its_history(line):
    assert not verdict(with_habit(awaited(16), line))
    assert "Earlier waits here ended within about 10 s." in words(with_habit(awaited(18), line))


def test_waits_in_an_operation_of_every_step_say_nothing_about_the_next():
    assert verdict(with_habit(awaited(4, in_every_step=True), WAITERS_LINE))
    assert not verdict(with_habit(awaited(4, in_every_step=True), STUCK_LINE))


def test_a_line_that_all_ranks_are_in_is_no_habit_of_the_one_that_is_stuck():
    result = with_habit(awaited(4, in_every_step=True), SCRIPT.line)
    for detail in result.details.values():
        detail.stacks.threads[0].frames += (SCRIPT,)
    assert verdict(result)


def test_a_habit_that_nears_the_timeout_is_told():
    assert "the group's timeout is 15 s" in words(with_habit(awaited(11, timeout=15), STUCK_LINE))


def in_stacks(result, *stacks, others=()):
    for rank, frames in enumerate(stacks):
        threads = [Thread("MainThread", frames, "training"), *others]
        result.details[rank] = RankDetail(stacks=Stacks(threads, "py-spy", cpu=0.0))
    return result


def standing(seconds, **fields):
    fields = {"steps": 50, "step_mode": "optimizer", "step_seconds": 0.1, "membership": "joined"} | fields
    return Snapshot("run", 2, ranks={rank: RankState(rank, idle=seconds, **fields) for rank in range(2)})


def test_a_pause_of_all_ranks_has_a_history_too():
    assert verdict(in_stacks(standing(10), (SCRIPT,), (SCRIPT,))) == [("warning", "job_stalled", "blocked", [0, 1])]
    assert not verdict(with_habit(in_stacks(standing(10), (SCRIPT,), (SCRIPT,)), SCRIPT.line))
    assert not verdict(in_stacks(standing(100, writing=Writing(1e6, 1e6)), (SCRIPT,), (SCRIPT,)))


def last_rank(seconds, *frames, **fields):
    result = in_stacks(standing(seconds, **fields), frames)
    result.ranks[1].ending = Ending(code=0, orderly=True, age=seconds)
    return result


HANDLER = Frame("/src/logger.py", 9, "finish")
JOINS = Frame(f"{LIBRARY}/threading.py", 1, "_shutdown")


@pytest.mark.parametrize("frame", [HANDLER, JOINS], ids=["a handler", "its threads"])
def test_a_rank_that_cannot_exit_is_stuck(frame):
    assert not verdict(last_rank(15, frame))
    assert verdict(last_rank(21, frame)) == [("warning", "rank_stuck", "blocked", [0])]
    assert verdict(last_rank(700, frame)) == [("critical", "rank_stuck", "blocked", [0])]
    assert not verdict(last_rank(700, frame, writing=Writing(1e6, 1e6)))


def test_a_rank_that_hangs_after_its_interpreter_has_ended_is_stuck():
    result = last_rank(40)
    result.ranks[0].ending = Ending(gone=False, orderly=True, age=40)
    assert "Its Python code has ended." in words(result)


def test_the_last_rank_may_go_on_with_its_script():
    assert not verdict(last_rank(25, SCRIPT))
    assert verdict(last_rank(700, SCRIPT)) == [("warning", "rank_stuck", "blocked", [0])]
    assert not verdict(last_rank(700, Frame(f"{LIBRARY}/socketserver.py", 1, "serve_forever"), SCRIPT))


def test_ranks_that_all_cannot_exit_have_stalled_unless_they_serve():
    assert verdict(in_stacks(standing(30), (JOINS,), (JOINS,)))[0][1:] == ("job_stalled", "blocked", [0, 1])
    assert not verdict(in_stacks(standing(30, step_mode="forward"), (JOINS,), (JOINS,)))


def joining(seconds, *told):
    size = max(each.world_size for each in told)
    result = Snapshot("run", size)
    for rank, each in enumerate(told):
        state = RankState(rank, membership="joining", idle=seconds, waiting=("0 create", 1), joining=each)
        state.channels["0 create"] = Channel("0", "create", 1)
        state.groups["0"] = Group([(0, size, 1)])
        result.ranks[rank] = state
        result.details[rank] = RankDetail({1: Call("init_process_group", "0 create", frames=(SCRIPT,))}, [Op(1, 1, 0)])
    return result


@pytest.mark.parametrize(
    ("seconds", "told", "expected"),
    [
        (4, [Joining("a:1", 2, True), Joining("a:2", 2, False)], "different ports"),
        (4, [Joining("file:/a", 2), Joining("file:/b", 2)], "different stores"),
        (7, [Joining("a:1", 2, False), Joining("a:1", 2, False)], "ranks 0-1 have no connection to the store at a:1"),
        (7, [Joining("a:1", 2, True), Joining("b:1", 2, False)], "rank 1 has no connection to the store at b:1"),
        (4, [Joining("a:1", 2, False, "a:9")] * 2, "torchrun hosts the job's store at a:9"),
        (5, [Joining("a:1", 4, True, launched=2)] * 2, "the script asks for 4 ranks, and 2 were launched"),
        (5, [Joining("a:1", 2, launched=2), Joining("a:1", 3, launched=2)], "rank 1 asks for 3 ranks"),
        (5, [Joining("a:1", 2, claimants=[(7, None), (8, None)])], "processes 7 and 8 claim rank 0"),
        (5, [Joining("a:1", 2, claimants=[(7, 1)])], "the process launched as rank 1 claims rank 0"),
    ],
)
def test_what_the_ranks_were_told_explains_a_start_that_hangs(seconds, told, expected):
    assert expected in words(joining(seconds, *told))
    assert not verdict(joining(2, *told))


@pytest.mark.parametrize(
    "told",
    [
        [Joining("localhost:1", 2, True), Joining("node-0:1", 2, True)],
        [Joining("a:1", 2, True), Joining("a:1", 2, False)],
        [Joining("a:1", 4, True, launched=4)] * 2,
        [Joining("a:1", 4, True, launched=2)] * 3,
        [Joining("a:1", 4, True)] * 2,
    ],
    ids=["two names of one host", "between two tries", "a late node", "several launches", "no launcher"],
)
def test_a_slow_start_is_no_fault(told):
    assert not verdict(joining(5, *told))


def waits_for_workers(*workers):
    reading = (Frame(f"{TORCH}/utils/data/dataloader.py", 1, "_try_get_data"), SCRIPT)
    result = awaited(10, stack=reading, phase="input")
    result.details[0].stacks.threads += [Thread("DataLoader worker", frames, "loader") for frames in workers]
    return result


LOOP = Frame(f"{TORCH}/utils/data/_utils/worker.py", 1, "_worker_loop")
IN_A_QUEUE = (Frame(f"{LIBRARY}/selectors.py", 1, "select"), Frame(f"{LIBRARY}/multiprocessing/queues.py", 1, "get"))
IDLE_WORKER = (*IN_A_QUEUE, LOOP)


def test_a_batch_is_lost_only_if_no_worker_has_anything_to_do():
    dataset = Frame("/src/data.py", 5, "__getitem__")
    sending = (Frame(f"{LIBRARY}/multiprocessing/queues.py", 1, "_feed"),)
    assert verdict(waits_for_workers(IDLE_WORKER, IDLE_WORKER))[0][2] == "shared_memory"
    for other in ((dataset, LOOP), (*IN_A_QUEUE, dataset, LOOP), sending):
        assert verdict(waits_for_workers(IDLE_WORKER, other))[0][2] == "input"
    assert verdict(waits_for_workers())[0][2] == "input"


@pytest.mark.parametrize(("text", "is_advised"), [("with cache_lock:", True), ("image = server.read()", False)])
def test_spawn_is_advised_only_for_a_worker_that_waits_for_a_lock(text, is_advised):
    assert ("spawn" in words(waits_for_workers((Frame("/src/data.py", 5, "__getitem__", text), LOOP)))) == is_advised


def test_a_hung_write_names_its_file():
    result = awaited(30, stack=SAVING)
    result.details[0].stacks.file = "/mnt/shared/last.pt"
    assert "It is blocked on /mnt/shared/last.pt." in words(result)


def test_a_frameworks_line_stands_beside_the_users():
    trainer = Frame(f"{LIBRARY}/site-packages/transformers/trainer.py", 3120, "_evaluate")
    result = awaited(30, stack=(trainer, SCRIPT))
    assert "train.py:50 in <module> (transformers/trainer.py:3120 in _evaluate)" in words(result)
    assert [place.line for place in diagnose(result).findings[0].where] == [50, 3120]
