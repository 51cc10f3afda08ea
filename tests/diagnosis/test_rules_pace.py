"""A job against its own past, pauses that are no straggler, and memory that all ranks gain, on written-out snapshots."""

import random

import pytest
from msgspec.structs import replace

from distobs.diagnosis import diagnose
from distobs.model.snapshot import Channel, Frame, Group, Memory, Model, Past, RankDetail, RankState, Snapshot, Window

MIB = 1 << 20
USUAL = Window(20, 2.0, wait=0.2, input=0.4, forward=0.4, backward=0.6, forwards=20, samples=160)


def job(*ranks):
    common = {"steps": 500, "step_mode": "optimizer", "step_seconds": 0.1, "step_age": 0.1}
    return Snapshot("run", len(ranks), ranks={rank: RankState(rank, **common | own) for rank, own in enumerate(ranks)})


def verdict(*ranks):
    return [(finding.kind, finding.cause, finding.ranks) for finding in diagnose(job(*ranks)).findings]


def slower(by, phase=None, windows=8, lately=False, **fields):
    """Its last windows take `by` seconds more."""
    grown = {phase: getattr(USUAL, phase) + by} if phase else {}
    window = replace(USUAL, seconds=USUAL.seconds + by, **grown, **fields)
    return {"windows": [USUAL] * (8 - windows) + [window] * windows, "past": Past(USUAL, window if lately else None)}


@pytest.mark.parametrize(
    ("rank", "cause"),
    [
        (slower(3, "input"), "input"),
        (slower(3, "forward"), "compute"),
        (slower(3), "compute"),
        (slower(3, "wait"), "communication"),
        (slower(3, gc=2.5), "gc"),
        (slower(3, "forward", runnable=2.0), "cpu_contention"),
        (slower(3, "forward", throttled=2.0), "cpu_contention"),
        (slower(3, "input", paused=3.0, pauses=2), "input"),
        (slower(3) | {"issues_on_device": True}, None),
    ],
)
def test_a_job_that_has_slowed_is_told_what_grew(rank, cause):
    assert verdict(rank, rank, rank) == [("job_slowed", cause, [0, 1, 2])]


@pytest.mark.parametrize(("by", "windows", "lately"), [(2.2, 4, False), (1.2, 8, False), (0.6, 8, True)])
def test_the_slower_it_is_the_sooner_it_is_told(by, windows, lately):
    assert verdict(slower(by, windows=windows, lately=lately))
    assert not verdict(slower(by, windows=windows - 1))


@pytest.mark.parametrize(
    "rank",
    [
        slower(6, "input", samples=640),
        slower(6, "forward", forwards=80),
        slower(6, paused=6.0, pauses=1),
        slower(6, "forward", compile=6.0),
        slower(6) | {"step_mode": "forward"},
        slower(6) | {"past": None},
    ],
    ids=["a larger batch", "more accumulation", "checkpoints", "compiling", "a server", "no past"],
)
def test_steps_may_take_longer_by_right(rank):
    assert not verdict(rank, rank)


@pytest.mark.parametrize("windows", [4, 8])
def test_a_job_that_waits_for_one_rank_has_not_slowed_as_a_whole(windows):
    waiting = slower(3, "wait", windows)
    assert verdict(waiting, slower(3, "forward", windows), waiting) == [("straggler", "compute", [1])] * (windows == 8)


def test_the_lines_are_those_of_the_phase_that_grew():
    loading = (Frame("/src/data.py", 5, "read"), Frame("/lib/site-packages/torch/utils/data/dataloader.py", 1, "next"))
    result = job(slower(3), slower(3))
    result.details[0] = RankDetail(hot_spots=[loading, (Frame("/src/train.py", 9, "summarise"),)])
    assert [place.line for place in diagnose(result).findings[0].where] == [9]


def pausing(rank, seconds, phase=None, **fields):
    """One step of every window is that much longer."""
    pause = {"paused": seconds, "pauses": 1}
    ranks = [slower(seconds, "wait", **pause)] * 3
    ranks[rank] = slower(seconds, phase, **pause, **fields)
    return ranks


@pytest.mark.parametrize(
    "ranks",
    [pausing(0, 1.0), pausing(2, 4.0), pausing(2, 1.0, "forward", forwards=60), pausing(2, 1.0, "input", samples=900)],
    ids=["the first rank saves", "a wait of its own", "it evaluates", "it evaluates a copy of the model"],
)
def test_chores_make_no_straggler(ranks):
    assert not verdict(*ranks)


@pytest.mark.parametrize(
    ("ranks", "cause", "culprit"),
    [
        (pausing(2, 1.0), "compute", 2),
        (pausing(0, 4.0, "forward"), "compute", 0),
        (pausing(0, 4.0, "input"), "input", 0),
    ],
)
def test_other_pauses_do(ranks, cause, culprit):
    assert verdict(*ranks) == [("straggler", cause, [culprit])]


@pytest.mark.parametrize(
    ("loading", "prefetches", "culprits"), [(0.8, True, []), (0.05, True, [[0]]), (0.8, False, [[0]])]
)
def test_a_loader_is_not_to_blame_if_its_peers_workers_have_no_batch_ready_either(loading, prefetches, culprits):
    late = Window(20, 2.0, wait=0.0, input=1.6, forward=0.4)
    peer = replace(late, wait=1.6 - loading, input=loading)
    ranks = [{"windows": [window] * 8, "prefetches": prefetches} for window in (late, peer, peer)]
    assert [named for _, _, named in verdict(*ranks)] == culprits


def in_role(state, members=(0, 4, 1), signature="same", line=9, **fields):
    """It meets all ranks in every step, and trains with `members` under DDP."""
    groups = {"0": Group([(0, 4, 1)]), "ddp": Group([members])}
    model = Model(signature, "ddp", frames=(Frame("/src/train.py", line, "main"),))
    return state | {"model": model, "groups": groups, "channels": {"0": Channel("0", "collective", 500)}} | fields


@pytest.mark.parametrize(
    ("role", "is_compared"),
    [({}, True), ({"signature": "critic"}, False), ({"line": 30}, False), ({"steps": 100}, False)],
    ids=["the same work", "another model", "another loop", "another pace"],
)
def test_ranks_with_different_roles_are_not_compared(role, is_compared):
    waiting, slow = in_role(slower(1, "wait"), (0, 2, 1)), in_role(slower(1, "forward"), (2, 4, 1), **role)
    assert verdict(waiting, waiting, slow, slow) == [("straggler", "compute", [2, 3])] * is_compared


def test_time_lost_outside_the_model_is_not_put_down_to_the_gpu():
    (finding,) = diagnose(job(slower(1), slower(1, "wait"), slower(1, "wait"))).findings
    assert "outside the model" in finding.summary
    assert "GPU" not in finding.advice


def test_a_straggler_that_gets_no_cpu_is_told_so():
    (finding,) = diagnose(job(slower(1, "forward", runnable=0.9), slower(1, "wait"), slower(1, "wait"))).findings
    assert (finding.cause, "waiting for a free CPU" in finding.summary) == ("compute", True)


def test_another_ranks_checkpoint_makes_no_stragglers_delay_negative():
    slow, other = slower(2, "forward"), slower(2, "wait")
    slow["windows"][4] = replace(USUAL, seconds=100, wait=98)
    saving = other | {"windows": [*other["windows"][:4], replace(USUAL, seconds=100), *other["windows"][5:]]}
    (finding,) = diagnose(job(saving, slow, saving)).findings
    assert finding.ranks == [1]
    assert 0.2 < finding.lost_share < 0.5


def growing(rate, room, epochs=0):
    samples = [(30.0 - at, 500 * MIB + rate * MIB * at) for at in range(31)]
    return {"memory": [Memory(samples, room * MIB, "cgroup")], "epochs": epochs}


@pytest.mark.parametrize(
    ("ranks", "culprits"),
    [
        ([growing(10, 10_000)] * 2, []),
        ([growing(10, 2_000)] * 2, [0, 1]),
        ([growing(10, 10_000, epochs=1)] * 2, [0, 1]),
        ([growing(2, 170_000, epochs=1)] * 2, []),
        ([growing(10, 100_000), {}], [0]),
        ([growing(2, 100_000), growing(2, 100_000), growing(10, 100_000)], [2]),
    ],
    ids=["a cache may fill", "the limit is near", "past the first epoch", "half a day away", "alone", "faster"],
)
def test_growth_is_reported_when_it_will_matter_or_a_rank_is_unlike_its_peers(ranks, culprits):
    assert verdict(*ranks) == [("memory_growth", None, culprits)] * bool(culprits)


def swinging(seed, rate):
    """Read once a second, at whatever point of a step: the activations hold up to 80 MiB."""
    activations = random.Random(seed)
    samples = [(30.0 - at, (500 + rate * at + activations.uniform(0, 80)) * MIB) for at in range(31)]
    return {"memory": [Memory(samples, 20_000 * MIB, "cgroup")]}


def test_memory_that_only_swings_within_each_step_is_no_leak():
    assert [seed for seed in range(2000) if verdict(swinging(seed, rate=0), {})] == []


def test_a_leak_is_found_beneath_the_swings():
    assert all(verdict(swinging(seed, rate=30), {}) == [("memory_growth", None, [0])] for seed in range(50))
