"""What a script may do on purpose is a warning at most. Each look-alike stands beside a true fault, on simulated ranks."""

import pytest
from msgspec.structs import replace

from distobs.diagnosis import diagnose
from distobs.model.snapshot import (
    Call,
    Channel,
    Ending,
    Frame,
    Group,
    LostNode,
    Mark,
    Model,
    NonFinite,
    Op,
    RankState,
    Snapshot,
    Thread,
    Window,
)
from support.histories import STEPS, Instruction, Program, snapshot, time_out
from support.replay import Replay

RANKS = range(3)
AN_HOUR = 3600.0
LIBRARY = "/usr/lib/python3.12"
PACKAGES = f"{LIBRARY}/site-packages"


def verdict(result):
    return [(finding.severity, finding.kind, finding.ranks) for finding in diagnose(result).findings]


def looping(*body, stops_at):
    code = [Instruction(op, "0", line, step) for step in range(STEPS) for op, line in body]
    return Program({"0": list(RANKS)}, dict.fromkeys(RANKS, code), False, dict.fromkeys(RANKS, 0), host_stops=stops_at)


def awaited(seconds=AN_HOUR, **fields):
    """Ranks 1 and 2 wait for rank 0."""
    result = snapshot(looping(("barrier", 10), stops_at={0: 5}), idle=seconds)
    result.ranks[0] = replace(result.ranks[0], **fields)
    return result


@pytest.mark.parametrize(
    "at_work",
    [
        {"idle": 0.01, "step_age": 0.02, "phase": "input"},
        {"idle": 50.0, "step_age": 55.0, "step_seconds": 60.0},
        {"idle": 0.01, "step_age": AN_HOUR, "phase": "forward"},
        {"idle": 200.0, "step_age": 200.0},
    ],
    ids=["trains", "takes slow steps", "only makes forward passes", "pauses for a checkpoint"],
)
def test_a_wait_for_a_rank_at_work_is_never_critical(at_work):
    assert verdict(awaited(**at_work)) == [("warning", "rank_stuck", [0])]


def test_a_trainer_that_an_evaluator_waits_for_is_aborted_only_once_it_has_hung_itself(tmp_path):
    with Replay(tmp_path, DISTOBS_ABORT_AFTER="0") as run:
        for minute in range(1, 30):
            phase = ("input", "forward", "backward")[minute % 3]
            run.show(awaited(60.0 * minute, idle=0.01, step_age=0.02, phase=phase), after=60)
        assert run.headlines == ["WARNING  Rank 0 is still taking steps; ranks 1-2 wait in barrier."]
        for hung in (5.0, 599.0):
            run.show(awaited(1800 + hung, idle=hung, step_age=hung), after=hung)
        assert run.headlines[1].startswith("WARNING  Rank 0 is asleep or blocked")
        assert run.aborted_for is None
        run.show(awaited(2401.0, idle=601.0, step_age=601.0))
        assert run.aborted_for.ranks == [0]


def test_a_rank_at_work_is_critical_once_those_that_waited_have_timed_out():
    result = awaited(idle=0.01, step_age=0.02)
    time_out(result, looping(stops_at={}), spared={0})
    result.ranks[0].ending = None
    assert verdict(result) == [("critical", "rank_stuck", [0])]


@pytest.mark.parametrize(("trainer_idle", "severity"), [(0.01, "warning"), (AN_HOUR, "critical")])
def test_a_rank_may_sleep_for_as_long_as_the_others_wait_for_a_trainer_too(trainer_idle, severity):
    result = snapshot(looping(("barrier", 10), stops_at={0: 5, 1: 5}), idle=AN_HOUR)
    result.ranks[0].idle = result.ranks[0].step_age = trainer_idle
    (finding,) = diagnose(result).findings
    assert (finding.severity, finding.ranks[-1]) == (severity, 1)


def test_a_rank_at_work_hides_no_lost_node():
    result = awaited(idle=0.01, step_age=0.02)
    result.world_size, result.lost = 4, [LostNode("node-1", [3], 9.0)]
    assert verdict(result) == [("warning", "node_unreachable", [3]), ("warning", "rank_stuck", [0])]


@pytest.mark.parametrize(
    ("mode", "found"), [("forward", []), ("optimizer", [("critical", "collective_mismatch", [2])])]
)
def test_an_evaluator_whose_count_of_passes_lags_a_round_behind_the_trainers_steps_is_in_step(mode, found):
    program = looping(("broadcast", 10), stops_at={})
    program.code[2] = [Instruction("broadcast", "0", 10, max(0, step - 1)) for step in range(STEPS)]
    result = snapshot(program, rounds=6, idle=0.0)
    result.ranks[2].step_mode = mode
    assert verdict(result) == found


def past_the_loop(**fields):
    result = awaited(**fields)
    result.details[0].stacks.threads[0].frames = (Frame("/src/train.py", 900, "main", loops=()),)
    return result


def test_a_rank_past_the_loop_is_critical_only_when_it_stands_still():
    assert verdict(past_the_loop(idle=0.01)) == [("warning", "collective_mismatch", [0])]
    assert verdict(past_the_loop()) == [("critical", "collective_mismatch", [0])]


def test_a_warning_about_one_rank_hides_no_frozen_one():
    result = past_the_loop(seconds=20.0)
    result.ranks[2].stopped_for = 5.0
    assert verdict(result)[0] == ("critical", "rank_stuck", [2])


@pytest.mark.parametrize(("op", "severity"), [("barrier", "warning"), ("init_process_group", "critical")])
def test_a_rank_that_runs_unwatched_may_be_at_work_but_one_that_never_joined_is_not(op, severity):
    result = snapshot(looping((op, 10), stops_at={0: 5}), idle=AN_HOUR)
    del result.ranks[0], result.details[0]
    assert verdict(result) == [(severity, "rank_missing", [0])]


TOP, BROADCAST, BETWEEN, ALL_REDUCE, BOTTOM = 8, 10, 15, 20, 25
QUEUE = [(f"{LIBRARY}/threading.py", "wait"), (f"{LIBRARY}/queue.py", "get")]
SELECT = [(f"{LIBRARY}/selectors.py", "select")]
EVENT_LOOP = [*SELECT, (f"{LIBRARY}/asyncio/base_events.py", "run_until_complete")]
SUBPROCESS = [*SELECT, (f"{LIBRARY}/subprocess.py", "run")]
DOWNLOAD = [(f"{LIBRARY}/socket.py", "readinto"), (f"{LIBRARY}/urllib/request.py", "urlopen")]


def server(line, text="", calls=(), stops_at=10, first_op="broadcast", root=0, has_threads=True):
    """Rank 0 broadcasts each request and all then reduce a result. It has stood at `line` for an hour."""
    result = snapshot(looping((first_op, BROADCAST), ("all_reduce", ALL_REDUCE), stops_at={0: stops_at}), idle=AN_HOUR)
    for rank, detail in result.details.items():
        result.ranks[rank].step_mode = "forward"
        detail.calls = {
            n: replace(call, peer=root if call.op == "broadcast" else None) for n, call in detail.calls.items()
        }
    threads = result.details[0].stacks.threads
    threads[0].frames = (
        *(Frame(file, 1, name) for file, name in calls),
        Frame("/src/train.py", line, "main", text, (5,)),
    )
    if has_threads:
        threads.append(Thread("listener", (Frame("/src/train.py", 2, "listen"),)))
    return result


@pytest.mark.parametrize(
    "idle",
    [
        server(TOP, calls=QUEUE),
        server(TOP, calls=QUEUE, stops_at=0),
        server(TOP, calls=EVENT_LOOP),
        server(TOP, "request = socket.recv_pyobj()", has_threads=False),
        server(TOP, "prompt = input('> ')", has_threads=False),
    ],
    ids=["queue", "before the first request", "asyncio", "zeromq", "terminal"],
)
def test_a_server_that_waits_for_a_request_is_no_finding(idle):
    assert verdict(idle) == []


@pytest.mark.parametrize(
    "unclear",
    [
        server(TOP, "time.sleep(0.01)"),
        server(BOTTOM, "time.sleep(interval)"),
        server(TOP, "with lock:"),
        server(TOP, calls=DOWNLOAD),
        server(TOP, calls=SUBPROCESS),
        server(BOTTOM, calls=QUEUE),
        server(TOP, calls=QUEUE, has_threads=False),
        server(TOP, calls=QUEUE, first_op="barrier"),
    ],
    ids=["polls", "rests", "lock", "download", "subprocess", "reads ahead", "nobody feeds it", "signals by a barrier"],
)
def test_a_server_that_may_be_idle_or_hung_is_a_warning(unclear):
    assert verdict(unclear) == [("warning", "rank_stuck", [0])]


@pytest.mark.parametrize(
    "hung",
    [
        server(BETWEEN, calls=QUEUE, stops_at=11),
        server(BOTTOM, "connection.sendall(reply)"),
        server(TOP, calls=QUEUE, first_op="all_gather"),
    ],
    ids=["between two operations", "in its reply", "with a queue on each rank"],
)
def test_a_server_that_hangs_inside_a_request_is_critical(hung):
    assert verdict(hung) == [("critical", "rank_stuck", [0])]


def test_an_idle_server_hides_no_worker_that_hangs():
    result = server(TOP, calls=QUEUE)
    hung = server(BOTTOM, "log.write(reply)")
    result.ranks[2], result.details[2] = replace(hung.ranks[0], rank=2), hung.details[0]
    assert verdict(result) == [("critical", "rank_stuck", [2])]


def test_a_worker_that_blocks_is_not_taken_for_the_idle_root():
    assert verdict(server(TOP, "with lock:", root=1)) == [("critical", "rank_stuck", [0])]
    assert verdict(server(TOP, calls=QUEUE, root=1)) != []


@pytest.mark.parametrize(
    ("rank", "fields"),
    [
        (0, {"step_mode": "optimizer"}),
        (0, {"phase_seconds": {"backward": 3.0}}),
        (2, {"step_mode": "optimizer"}),
        (0, {"phase": "forward"}),
        (0, {"phase": "input"}),
        (0, {"stopped_for": 5.0}),
    ],
    ids=["trainer", "trainer without an optimizer", "a trainer waits", "in the model", "in a DataLoader", "stopped"],
)
def test_a_wait_in_a_queue_alone_makes_no_idle_server(rank, fields):
    result = server(TOP, calls=QUEUE)
    result.ranks[rank] = replace(result.ranks[rank], **fields)
    assert verdict(result) == [("critical", "rank_stuck", [0])]


def test_an_idle_server_whose_workers_time_out_is_critical():
    result = server(TOP, calls=QUEUE)
    time_out(result, looping(stops_at={}), spared={0})
    result.ranks[0].ending = None
    assert verdict(result) == [("critical", "rank_stuck", [0])]


@pytest.mark.parametrize(("mode", "found"), [("forward", []), ("optimizer", [("critical", "job_stalled", [0, 1, 2])])])
def test_a_server_may_listen_to_any_rank_while_all_are_idle(mode, found):
    result = snapshot(looping(("barrier", 10), stops_at=dict.fromkeys(RANKS, 5)), idle=AN_HOUR)
    for state in result.ranks.values():
        state.step_mode = mode
    listener = result.ranks[0]
    listener.phase, listener.waiting, listener.channels["0 recv"] = "wait", ("0 recv", 1), Channel("0", "recv", 1)
    result.details[0].calls[9] = Call("recv", "0 recv")
    result.details[0].ops.append(Op(call=9, seq=1, step=5))
    assert verdict(result) == found


def job(*ranks):
    return Snapshot("simulated", len(ranks), ranks={rank: RankState(rank, **own) for rank, own in enumerate(ranks)})


@pytest.mark.parametrize(
    ("late", "mode", "forward", "named"),
    [(0, "forward", 0, False), (0, "forward", 1.5, True), (1, "forward", 0, True), (0, "optimizer", 0, True)],
    ids=["waits for requests", "has a slow model", "is a worker", "trains"],
)
def test_the_rank_that_takes_a_servers_requests_is_no_straggler(late, mode, forward, named):
    common = {"steps": 100, "step_mode": mode, "groups": {"0": Group([(0, 3, 1)])}}
    windows = [
        Window(10, 2.0, wait=0.0, forward=forward) if rank == late else Window(10, 2.0, wait=1.5) for rank in RANKS
    ]
    found = verdict(job(*(common | {"windows": [window] * 6} for window in windows)))
    assert found == ([("warning", "straggler", [late])] if named else [])


def drifting(rank, same_gradients=False, **model):
    gradients = (1.0 if same_gradients else 1.0 + rank, 5.0)
    marks = [Mark(step, weights=(1.0 + rank, 5.0), gradients=gradients) for step in (512, 1024)]
    own = {"steps": 1030, "step_seconds": 0.1, "step_mode": "optimizer", "groups": {"0": Group([(0, 2, 1)])}}
    return own | {"marks": marks, "model": Model(replica_group="0", **model)}


@pytest.mark.parametrize("same_gradients", [False, True], ids=["local steps", "only synced steps were sampled"])
def test_replicas_may_drift_if_all_of_them_turn_the_sync_off(same_gradients):
    def severities(first, second):
        result = job(drifting(0, same_gradients, **first), drifting(1, same_gradients, **second))
        return [(finding.severity, finding.lost_share) for finding in diagnose(result).findings]

    local, averaged = {"steps_locally": True}, {"steps_locally": True, "reduces_weights": True}
    assert severities(local, local) == [("warning", 0)]
    assert severities(averaged, averaged) == []
    assert severities(local, {}) == severities({}, {}) == [("critical", 1)]


@pytest.mark.parametrize(
    ("trouble", "ending", "severity"),
    [
        ({"streak": 3}, None, "warning"),
        ({"streak": 25}, None, "critical"),
        ({"streak": 2, "weights_step": 42}, None, "critical"),
        ({"streak": 1}, Ending(code=1), "critical"),
    ],
)
def test_a_few_bad_losses_that_leave_the_weights_finite_may_be_discarded_on_purpose(trouble, ending, severity):
    bad = {"steps": 41, "ending": ending, "non_finite": NonFinite(loss_step=41, loss="nan", **trouble)}
    assert verdict(job({"steps": 41}, bad)) == [(severity, "non_finite", [1])]


def test_a_bad_loss_that_makes_a_rank_leave_is_as_grave_as_that():
    result = awaited(
        20.0, ending=Ending(code=0, called_exit=True), non_finite=NonFinite(loss_step=4, loss="nan", streak=3)
    )
    assert verdict(result) == [("critical", "non_finite", [0])]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("/home/me/ssl/train.py", "busy"),
        ("/home/me/http/socket.py", "busy"),
        (f"{PACKAGES}/botorch/fit.py", "busy"),
        (f"{PACKAGES}/lightly/ssl/loss.py", "busy"),
        (f"{LIBRARY}/ssl.py", "io"),
        (f"{LIBRARY}/http/client.py", "io"),
        (f"{PACKAGES}/botocore/client.py", "io"),
        ("/usr/lib/python3/dist-packages/urllib3/response.py", "io"),
    ],
)
def test_only_a_storage_library_makes_a_busy_rank_wait_for_io(file, cause):
    result = awaited(20.0)
    result.details[0].stacks.cpu, result.details[0].stacks.threads[0].frames = 1.0, (Frame(file, 1, "work"),)
    assert [finding.cause for finding in diagnose(result).findings] == [cause]


@pytest.mark.parametrize(("file", "cause"), [("/home/me/queue.py", "io"), (f"{LIBRARY}/subprocess.py", "blocked")])
def test_only_the_standard_library_makes_a_read_a_wait_for_another_process(file, cause):
    result = awaited(20.0)
    result.details[0].stacks.in_io, result.details[0].stacks.threads[0].frames = True, (Frame(file, 1, "work"),)
    assert [finding.cause for finding in diagnose(result).findings] == [cause]
