"""The rules that read trends and endings, on written-out snapshots, on both sides of their thresholds."""

import math

import pytest

from distobs.diagnosis import diagnose
from distobs.model.snapshot import (
    Channel,
    Ending,
    Error,
    Frame,
    LostNode,
    Memory,
    NonFinite,
    RankState,
    Snapshot,
    Thresholds,
    Window,
)

MIB = 1 << 20


def job(*ranks, **fields):
    states = {
        rank: RankState(rank, **{"steps": 100, "step_mode": "optimizer", **own}) for rank, own in enumerate(ranks)
    }
    return Snapshot("run", fields.pop("world_size", len(ranks)), ranks=states, **fields)


def verdict(*ranks, **fields):
    return [(f.kind, f.cause, f.ranks) for f in diagnose(job(*ranks, **fields)).findings]


def paced(pace, windows=6, **shares):
    window = Window(10, 10 * pace, **{name: 10 * pace * share for name, share in {"wait": 0, **shares}.items()})
    return {"windows": [window] * windows, "step_seconds": pace}


@pytest.mark.parametrize("pace", [0.005, 300])
@pytest.mark.parametrize("cause", ["input", "gc", "compile", "compute"])
def test_a_straggler_is_found_at_any_pace_with_its_cause(pace, cause):
    slow, waiting = paced(pace, **{"forward" if cause == "compute" else cause: 0.5}), paced(pace, wait=0.5)
    (finding,) = diagnose(job(waiting, slow, waiting)).findings
    assert (finding.kind, finding.cause, finding.ranks, finding.lost_share) == (
        "straggler",
        cause,
        [1],
        pytest.approx(0.5),
    )
    assert [row.split("  ")[0] for row in finding.evidence] == ["per step", "rank 1", "typical rank"]


def test_small_brief_or_common_waits_are_no_straggler():
    assert not verdict(paced(1), paced(1, wait=0.15), paced(1, wait=0.15))
    assert verdict(paced(1), paced(1, wait=0.15), paced(1, wait=0.15), thresholds=Thresholds(straggler_share=0.1))
    assert not verdict(*[paced(1, wait=0.7)] * 3)
    checkpoint = {"windows": [*paced(1, 5)["windows"], Window(10, 100, wait=90)]}
    assert not verdict(paced(1), checkpoint, checkpoint)


def test_unequal_pipeline_stages_are_compared_only_with_their_replicas():
    def stage(peers, wait):
        return paced(1, wait=wait) | {
            "channels": {f"{kind} {p}": Channel("0", kind, 100, peer=p) for p in peers for kind in ("send", "recv")}
        }

    first = [stage([1], 0.6), stage([0, 2], 0.0), stage([1], 0.6)]
    assert not verdict(*first)
    assert not verdict(*first, stage([4], 0.6), stage([3, 5], 0.0), stage([4], 0.6))
    slow_replica = [
        stage([1], 0.7),
        stage([0, 2], 0.4),
        stage([1], 0.7),
        stage([4], 0.7),
        stage([3, 5], 0.4),
        stage([4], 0.1),
    ]
    assert verdict(*slow_replica) == [("straggler", "compute", [5])]


def test_gc_pauses_count_only_if_they_take_turns():
    assert verdict(*[paced(1, gc=0.2, wait=0.4)] * 3) == [("straggler", "gc", [0, 1, 2])]
    assert not verdict(*[paced(1, gc=0.4, wait=0.02)] * 3)


def growing(size, seconds=30, room=6000 * MIB):
    return {"memory": [Memory([(seconds - at, 500 * MIB + size(at)) for at in range(seconds + 1)], room, "cgroup")]}


def test_a_leak_is_reported_with_its_slope_and_the_time_left():
    (finding,) = diagnose(job({}, growing(lambda at: 10 * MIB * at))).findings
    assert (finding.kind, finding.ranks) == ("memory_growth", [1])
    assert "10.0 MiB more memory every second" in finding.summary
    assert "the cgroup's limit is reached in 10 min" in finding.evidence[-1]


@pytest.mark.parametrize(
    "state",
    [
        growing(lambda at: 10 * MIB * min(at, 20)),
        growing(lambda at: 900 * MIB * (1 - math.exp(-at / 12))),
        growing(lambda at: 300 * MIB * (at // 14)),
        growing(lambda at: 10 * MIB * at, seconds=15),
        growing(lambda at: 2 * MIB * at, room=1e12),
    ],
    ids=["fills up", "flattens", "jumps", "too short", "far from any limit"],
)
def test_warm_up_is_no_leak(state):
    assert not verdict(state)


def test_a_bad_loss_counts_once_it_does_harm():
    def bad(step=41, **fields):
        return {"non_finite": NonFinite(loss_step=step, loss="nan", **fields)}

    assert not verdict({}, bad(streak=1))
    assert not verdict({}, bad(streak=8, scaler=True))
    assert verdict({}, bad(streak=30, scaler=True)) == [("non_finite", None, [1])]
    assert verdict(bad(42, streak=1, weights_step=42), bad(streak=2, weights_step=42)) == [("non_finite", None, [1])]
    assert verdict({}, {"non_finite": NonFinite(weights_step=64)}) == [("non_finite", None, [1])]


def test_ranks_that_differ_in_a_version_are_the_minority():
    usual, other = ({"setup": {"torch": "2.13.0", "nccl": version}} for version in ("2.28.9", "2.27.3"))
    assert verdict(usual, other, usual) == [("environment_mismatch", None, [1])]
    assert verdict(usual, other) == [("environment_mismatch", None, [0, 1])]
    assert not verdict(usual, usual, {})


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (Ending(signal="SIGKILL", out_of_memory=True, age=2), "out_of_memory"),
        (Ending(code=1, error=Error("OutOfMemoryError", "CUDA out of memory."), age=2), "out_of_memory"),
        (Ending(code=1, error=Error("ConnectionResetError", "Connection reset by peer"), age=2), "exception"),
        (Ending(code=3, age=2), "exited"),
        (Ending(signal="SIGTERM", alone=True, age=2), "signal"),
        (
            Ending(code=1, error=Error("DistBackendError", "Watchdog caught collective operation timeout"), age=2),
            "watchdog",
        ),
        (Ending(age=2), None),
    ],
)
def test_the_cause_of_a_death(ending, cause):
    assert verdict({"ending": Ending(signal="SIGTERM", age=1)}, {"ending": ending}) == [("rank_died", cause, [1])]


def test_preemption_is_no_finding_even_where_a_peer_notices_first():
    lost_peer = Ending(code=1, error=Error("RuntimeError", "Connection closed by peer"), age=1)
    diagnosis = diagnose(job({"ending": Ending(signal="SIGTERM", age=1.1)}, {"ending": lost_peer}))
    assert (diagnosis.state, diagnosis.findings) == ("cancelled", [])


def raised(line, kind="RuntimeError", **ending):
    return {"ending": Ending(error=Error(kind, "boom", (Frame("train.py", line, "main"),)), **ending)}


@pytest.mark.parametrize("age", [0.9, 1.1])
def test_a_rank_that_raised_the_same_error_stays_a_culprit_when_the_launcher_cuts_its_exit_short(age):
    exited = raised(7, code=1, age=1)
    cut_short = raised(7, signal="SIGTERM", age=age)
    assert verdict(cut_short, exited, cut_short) == [("rank_died", "exception", [0, 1, 2])]


def test_a_rank_that_the_launcher_ended_with_another_error_or_none_is_no_culprit():
    others = [
        raised(30, signal="SIGTERM", age=0.5),
        raised(7, "KeyboardInterrupt", signal="SIGINT", age=0.5),
        {"ending": Ending(signal="SIGTERM", age=0.5)},
    ]
    assert verdict(raised(7, code=1, age=1), *others) == [("rank_died", "exception", [0])]


def test_missing_data_is_unknown_and_a_silent_node_is_only_a_warning():
    assert diagnose(job({}, world_size=2)).status == "unknown"
    assert diagnose(job({}, world_size=2, lost=[LostNode("node-1", [1], 2)])).status == "unknown"
    assert diagnose(job({}, world_size=2, lost=[LostNode("node-1", [1], 9999)])).status == "warning"


def test_a_victim_whose_ddp_then_complained_of_unreduced_gradients_died_of_the_timeout():
    unreduced = "Expected to have finished reduction in the prior iteration"
    error = Error("RuntimeError", unreduced, causes=("DistBackendError: Timed out waiting 100ms",))
    assert verdict({"ending": Ending(code=1, error=error, age=2)}) == [("rank_died", "watchdog", [0])]
