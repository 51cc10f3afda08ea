"""The rules on what a job learns, each with the healthy jobs that look like its fault. The answers are model-labelled."""

import msgspec
import pytest

from distobs.diagnosis import diagnose
from distobs.model.learning import Data, Draw, Excursion, Idle, Learning, NonFinite, Repeats
from distobs.model.ranks import to_runs
from distobs.model.snapshot import Channel, Ending, Group, Mark, Model, RankState, Snapshot

STEPS = 500


def findings(*ranks):
    states = {
        rank: RankState(rank, **{"steps": STEPS, "step_mode": "optimizer", "loss": "1"} | own)
        for rank, own in enumerate(ranks)
    }
    return diagnose(Snapshot("run", len(ranks), ranks=states)).findings


def verdict(*ranks):
    return [(each.kind, each.cause, each.severity, each.ranks) for each in findings(*ranks)]


def idle(reason, **fields):
    return {"learning": Learning(Idle(**{"reason": reason, "step": 100, "steps": 200, "seconds": 10.0} | fields))}


@pytest.mark.parametrize(
    ("rank", "cause", "severity", "advice"),
    [
        (idle("stale", model_has_gradients=True), "no_gradients", "critical", "Create the optimizer after"),
        (idle("stale"), "no_gradients", "warning", "Create the optimizer after"),
        (idle("frozen"), "no_gradients", "warning", "requires_grad"),
        (idle("cleared"), "no_gradients", "warning", "zero_grad"),
        (idle("no_backward"), "no_gradients", "warning", "Call backward"),
        (idle("unreached"), "no_gradients", "warning", "detach"),
        (idle("zero"), "no_gradients", "warning", "mask"),
        (idle("rate", rate=0.0), "zero_learning_rate", "warning", "the optimizer is given"),
        (idle("rate", rate=0.0, scheduled=True), "zero_learning_rate", "warning", "scheduler.step()"),
        (idle("rate", rate=1e-30, scheduled=True, learnt_before=True, earlier_rate=0.1), "zero_learning_rate", "warning", "length"),
        (idle("skipped", scale=0.0, first_scale=8.0), "skipped_steps", "critical", "anomaly"),
        (idle("skipped", scale=1024.0, first_scale=1024.0), "skipped_steps", "warning", "anomaly"),
    ],
)  # fmt: skip
def test_steps_that_teach_nothing_get_the_advice_that_fits(rank, cause, severity, advice):
    assert verdict(rank, rank) == [("not_learning", cause, severity, [0, 1])]
    assert advice in findings(rank, rank)[0].advice


@pytest.mark.parametrize(
    "rank",
    [
        idle("zero", steps=10),
        idle("zero", seconds=1.0),
        idle("rate", step=1, seconds=4.0),
        idle("rate", learnt_before=True, step=100_000, steps=5000, seconds=5000.0),
        idle("skipped", steps=25),
        idle("skipped", scale=2.0**20, first_scale=2.0**100),
    ],
    ids=["few steps", "a moment", "warm-up", "a long run's last epoch", "calibration", "long calibration"],
)
def test_a_routine_rest_is_no_finding(rank):
    assert verdict(rank, rank) == []


def test_a_frozen_stage_is_no_finding_but_an_evaluator_hides_none():
    assert verdict(idle("frozen"), {}) == []
    assert verdict(idle("zero"), {"step_mode": "forward"}) == [("not_learning", "no_gradients", "warning", [0, 1])]


def reading(batches, losses=None, groups=None, replica_group="all", sliced=False, varied=True, **fields):
    """A rank with these checksums. `groups` are those that it uses in every step."""
    draws = [Draw(step, batches + step, batches if losses is None else losses, varied, sliced) for step in (5, 9, 17)]
    groups = groups or {"all": [0, 1]}
    return {
        "learning": Learning(data=Data(**{"draws": draws} | fields)),
        "model": Model("shapes", replica_group, reduces_gradients=True),
        "marks": [Mark(1, weights=(1.0, 1.0))],
        "groups": {name: Group(to_runs(members)) for name, members in groups.items()},
        "channels": {name: Channel(name, "collective", STEPS) for name in groups},
    }


def duplicated(*ranks):
    return [each.ranks for each in findings(*ranks) if each.kind == "duplicate_data"]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"sampler": "shuffled"}, "Give the DataLoader a DistributedSampler"),
        ({"sampler": "sequential"}, "Give the DataLoader a DistributedSampler"),
        ({"sampler": "iterable"}, "must shard itself"),
        ({"sampler": "distributed", "shard": (0, 2)}, "not its local rank"),
        ({"sampler": "other"}, "its own indices"),
    ],
)
def test_replicas_with_the_same_batches_get_the_advice_that_fits(fields, advice):
    (finding,) = findings(reading(1, **fields), reading(1, **fields))
    assert (finding.cause, finding.severity, finding.ranks) == ("not_sharded", "warning", [0, 1])
    assert advice in finding.advice


def test_sharded_indices_with_the_same_samples_point_at_the_dataset():
    (finding,) = findings(*(reading(1, sampler="distributed", shard=(rank, 2)) for rank in range(2)))
    assert "ignores its index" in finding.advice


def test_only_the_replicas_that_read_alike_are_named():
    groups = {"all": [0, 1, 2]}
    assert duplicated(*(reading(batches, groups=groups) for batches in (1, 2, 1))) == [[0, 2]]


@pytest.mark.parametrize(
    "ranks",
    [
        [reading(1), reading(2)],
        [reading(1, varied=False)] * 2,
        [reading(1, sliced=True)] * 2,
        [reading(1, losses=1), reading(1, losses=2)],
        [reading(1, losses=1, noise=7), reading(1, losses=2, noise=7)],
        [reading(1, exchanges=True)] * 2,
        [reading(1, replica_group=None)] * 2,
    ],
    ids=["sharded", "constant", "sliced", "sliced inside", "and with dropout", "pooled inside", "tensor-parallel"],
)
def test_ranks_may_share_batches_by_right(ranks):
    assert duplicated(*ranks) == []


def test_losses_that_differ_by_their_dropout_do_not_hide_equal_batches():
    assert duplicated(reading(1, losses=1, noise=7), reading(1, losses=2, noise=8)) == [[0, 1]]


def test_replicas_that_average_by_hand_are_compared_too():
    assert duplicated(*[reading(1, replica_group=None, averages_gradients=True)] * 2) == [[0, 1]]


def test_one_equal_draw_among_others_is_not_enough():
    other = reading(2)
    other["learning"].data.draws[-1] = reading(1)["learning"].data.draws[-1]
    assert duplicated(reading(1), other) == []


def on_a_mesh(batches_of, sharded_over, **fields):
    """Four ranks in rows and columns of two."""
    ranks = []
    for rank in range(4):
        row = [rank // 2 * 2, rank // 2 * 2 + 1]
        groups = {"row": row, "column": [rank % 2, rank % 2 + 2], "all": [0, 1, 2, 3]}
        own = reading(batches_of(rank), groups=groups, replica_group=None, **fields)
        own["learning"].data.groups = sharded_over
        del own["channels"]["column" if "all" in sharded_over else "all"]
        own["channels"] = {f"{name} {groups[name]}": each for name, each in own["channels"].items()}
        ranks.append(own)
    return ranks


def test_on_a_mesh_only_data_parallel_ranks_must_differ():
    assert duplicated(*on_a_mesh(lambda rank: rank // 2, ["column"], exchanges=True)) == []
    assert duplicated(*on_a_mesh(lambda rank: 1, ["column"], exchanges=True)) == [[0, 1, 2, 3]]
    assert duplicated(*on_a_mesh(lambda rank: rank // 2, ["all"])) == []  # the rows are context-parallel
    assert duplicated(*on_a_mesh(lambda rank: rank in (0, 3), ["row", "column"])) == [[0, 1, 2, 3]]


def test_workers_that_repeat_each_other_are_found_on_sharded_ranks_too():
    (finding,) = findings(reading(1, twin_workers=4), reading(2, twin_workers=4))
    assert (finding.cause, finding.ranks) == ("not_sharded", [0, 1])
    assert "get_worker_info" in finding.advice and "replica" not in finding.advice


@pytest.mark.parametrize(
    ("repeats", "is_found"),
    [
        (Repeats(2, 50, 0, ran_out=True), True),
        (Repeats(2, 50, 0), False),
        (Repeats(2, 50, 3, ran_out=True, has_advanced=True), False),
        (Repeats(4, 50, 0), True),
    ],
)
def test_an_order_is_repeated_after_a_whole_pass_or_after_several(repeats, is_found):
    expected = [("duplicate_data", "same_order", "warning", [0, 1])] if is_found else []
    assert verdict(reading(1, repeats=repeats), reading(2, repeats=repeats)) == expected


def test_a_healthy_ranks_part_of_the_digest_is_small():
    draws = [Draw(100_000 + step, 2**32 - 1, 2**32 - 1, True, False) for step in range(4)]
    assert len(msgspec.msgpack.encode(Learning(data=Data(draws, "distributed", (10_000, 16_384))))) <= 128


def rising(step=100, series="loss", **fields):
    known = {"steps": 200, "seconds": 10.0, "low": 1.0, "high": 2.0, "first": 50.0, "level": 60.0}
    return {"learning": Learning(**{series: Excursion(step, **known | fields)})}


@pytest.mark.parametrize(
    ("ranks", "named"),
    [
        ([rising(is_abrupt=True)] * 3, [0, 1, 2]),
        ([rising(101), rising(is_abrupt=True), rising(101)], [1]),
        ([rising(103), rising(), rising(101)], [0, 1, 2]),
        ([rising(101), rising(is_abrupt=True, rates=(0.1, 1.0)), rising(101)], [0, 1, 2]),
        ([{}, rising(), {}], [1]),
        ([{"loss": None}, {"loss": None}, rising(is_abrupt=True)], [0, 1, 2]),
        ([rising(series="gradient_norm")] * 3, [0, 1, 2]),
    ],
    ids=["at once", "one leaps", "gradual", "after the rate", "one alone", "a pipeline", "the norm"],
)
def test_a_spike_names_the_rank_that_led_it_or_else_the_job(ranks, named):
    (finding,) = findings(*ranks)
    assert (finding.kind, finding.severity, finding.ranks, finding.step) == ("loss_spike", "warning", named, 100)


@pytest.mark.parametrize("fields", [{"steps": 20}, {"seconds": 2.0}, {"usual_steps": 150}])
def test_a_spike_must_last_and_outlast_earlier_ones(fields):
    assert verdict(rising(**fields)) == []


def bad(gradient_step=42, loss_step=42, **fields):
    return {
        "non_finite": NonFinite(
            loss_step, loss_step, "nan", 1, weights_step=42, gradient_step=gradient_step, gradient_batch=gradient_step
        ),
        **fields,
    }


@pytest.mark.parametrize(
    ("ranks", "named", "says"),
    [
        ([bad(), bad(41)], [1], "gradients that are not finite in step 41"),
        ([bad(), bad(41, loss_step=41)], [1], "a loss of nan in step 41"),
        ([bad(5), bad(41, loss_step=41)], [1], "a loss of nan in step 41"),
        ([bad(), bad()], [0, 1], "weights that are not finite"),
        ([bad(blind=["gradients"]), bad(41)], [0, 1], "weights that are not finite"),
    ],
    ids=["a gradient", "a loss", "beside gradients that are repaired", "an update", "one does not look"],
)
def test_a_nan_is_blamed_on_where_it_began(ranks, named, says):
    (finding,) = findings(*ranks)
    assert (finding.kind, finding.ranks) == ("non_finite", named)
    assert says in finding.summary


@pytest.mark.parametrize(("began", "kind"), [(STEPS + 1, "non_finite"), (5, "rank_died")])
def test_bad_gradients_explain_only_an_exit_in_their_first_step(began, kind):
    ended = {"ending": Ending(code=1, called_exit=True)}
    assert findings(ended, ended | {"learning": Learning(bad_gradient_step=began)})[0].kind == kind


def test_bad_gradients_that_do_no_harm_are_no_finding():
    assert verdict({}, {"learning": Learning(bad_gradient_step=STEPS + 1)}) == []


def test_a_nan_waits_for_the_digest_of_a_rank_that_has_not_met_it_yet():
    assert verdict(bad(), {"steps": 41}) == []
