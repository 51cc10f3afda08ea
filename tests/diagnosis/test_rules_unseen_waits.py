"""On simulated ranks: waits inside C++, which the probe cannot see and the stack has to show."""

import pytest

from distobs.diagnosis import diagnose
from distobs.model.snapshot import Frame, LostNode
from support.histories import STEPS, Instruction, Program, snapshot

TORCH = "/venv/site-packages/torch"
REBUILDING_BUCKETS = Frame(f"{TORCH}/nn/parallel/distributed.py", 1775, "_pre_forward")
END_OF_BACKWARD = Frame(f"{TORCH}/autograd/graph.py", 869, "_engine_run_backward")
WAITS = [
    ("forward", REBUILDING_BUCKETS),
    ("other", REBUILDING_BUCKETS),
    ("backward", END_OF_BACKWARD),
    ("other", Frame("/src/train.py", 11, "main", "future.wait()")),
]
NO_WAITS = [
    ("forward", Frame(f"{TORCH}/nn/modules/linear.py", 134, "forward")),
    ("backward", Frame("/src/train.py", 3, "hook", "time.sleep(60)")),
    ("other", Frame(f"{TORCH}/distributed/checkpoint/filesystem.py", 300, "_write_item")),
]


def rank_1_is_ahead(phase, top):
    code = {rank: [Instruction("broadcast", "0", 10, step) for step in range(STEPS)] for rank in (0, 1)}
    result = snapshot(Program({"0": [0, 1]}, code, False, {0: 0, 1: 0}, host_stops={0: 1}))
    result.ranks[1].waiting, result.ranks[1].phase = None, phase
    (thread,) = result.details[1].stacks.threads
    thread.frames = (top, *thread.frames)
    return result


@pytest.mark.parametrize(("phase", "top"), WAITS)
def test_the_rank_that_is_waited_for_is_named(phase, top):
    (finding,) = diagnose(rank_1_is_ahead(phase, top)).findings
    assert (finding.kind, finding.ranks, finding.waiting_ranks) == ("rank_stuck", [0], [1])


@pytest.mark.parametrize(("phase", "top"), WAITS + NO_WAITS)
def test_a_survivor_waits_for_a_lost_node_only_if_its_stack_says_so(phase, top):
    result = rank_1_is_ahead(phase, top)
    del result.ranks[0], result.details[0]
    result.lost = [LostNode("node0", [0], 20.0)]
    (finding,) = diagnose(result).findings
    assert (finding.kind, finding.ranks) == ("node_unreachable", [0])
    assert finding.waiting_ranks == ([1] if (phase, top) in WAITS else [])
