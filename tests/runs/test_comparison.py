"""Comparisons of generated runs: how often noise trips the gate, and how often a regression passes it."""

import math
import random
from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distobs.model.runs.comparison import VERDICTS, Comparison
from distobs.model.runs.parts import STEP_PARTS
from distobs.model.runs.record import MAX_POINTS, Line, Point
from distobs.model.runs.report import Report
from distobs.runs.comparison import compare, comparison_lines

PAIRS = 200
USUAL = {"compute": 0.09, "communication": 0.007, "input": 0.002, "script": 0.001}
TINY = {part: seconds / 50 for part, seconds in USUAL.items()}


def generated(rng=None, steps=80, costs=USUAL, pauses=(), spacing=1.0, **fields):
    """A run with a point every `spacing` seconds. A pause is a part, its seconds, and the steps it comes in.

    With `rng` the machine is a shared one: it has a speed of its own in each run and each part, jitter in each step, a
    slow start, in some runs a slow spell over a third of the steps, and in some a stall of up to 5 s.
    """
    speeds = dict.fromkeys(STEP_PARTS, 1.0)
    spell, stall = range(0), None
    if rng:
        machine = rng.lognormvariate(0, 0.04)
        speeds = {part: machine * rng.lognormvariate(0, 0.02 if part == "compute" else 0.08) for part in STEP_PARTS}
        start = rng.randrange(steps)
        spell = range(start, start + steps // 3) if rng.random() < 0.3 else spell
        stall = (rng.randrange(steps), rng.choice(STEP_PARTS), rng.uniform(0.5, 5)) if rng.random() < 0.3 else None
    history, spent, now = [], Counter(), 0.0
    for step in range(2, steps + 1):
        own = Counter(costs)
        for part, seconds, when in pauses:
            own[part] += seconds if when(step) else 0
        slowness = (1.8 if step in spell else 1) * (3 if rng and step < 4 else 1)
        for part, seconds in own.items():
            spent[part] += seconds * speeds[part] * slowness * (rng.lognormvariate(0, 0.15) if rng else 1)
        if stall and stall[0] == step:
            spent[stall[1]] += stall[2]
        if spent.total() >= spacing or step == steps:
            now += spent.total()
            made = step - (history[-1].step if history else 1)
            history.append(Point(at=now, step=step, steps=made, seconds=dict(+spent)))
            spent = Counter()
    usual = {"run_id": "run", "state": "finished", "world_size": 2, "started": 0, "attempts": 1, "wall_seconds": now}
    return Report(steps=steps, history=history, **usual | fields)


def every(count, part, seconds):
    return (part, seconds, lambda step: step % count == 0)


def more(**seconds):
    return {"costs": dict(Counter(USUAL) + Counter(seconds))}


def saving(count, seconds, steps=80):
    return {"pauses": [every(count, "checkpoint", seconds)], "steps": steps}


def outcomes(before, after):
    rng = random.Random(1)
    for _ in range(PAIRS):
        yield compare(generated(rng, **after), generated(rng, **before))


SAME_SCRIPT = {
    "8 s": ({}, {}),
    "3 s": ({"steps": 25}, {"steps": 25}),
    "tiny steps": ({"costs": TINY, "steps": 300, "spacing": 0.1},) * 2,
    "steps of 2 s": ({"costs": {"compute": 2.0}, "steps": 6},) * 2,
    "different lengths": ({"steps": 40}, {"steps": 400}),
    "frequent saves": (saving(20, 0.5), saving(20, 0.5)),
    "frequent saves, different lengths": (saving(20, 1, steps=39), saving(20, 1, steps=200)),
    "a save in one run only": (saving(90, 5), saving(90, 5, steps=95)),
    "saves in the longer run only": (saving(100, 5), saving(100, 5, steps=500)),
    "saves within merged points": (saving(100, 5), saving(100, 5, steps=1000) | {"spacing": 40}),
    "epochs in the longer run only": tuple({"pauses": [every(90, "input", 4)], "steps": n} for n in (80, 600)),
    "a cold compiler cache": tuple({"pauses": [("compile", s, lambda step: step < 6)]} for s in (0.1, 5)),
}
REGRESSIONS = {
    "50 ms of input": ({}, more(input=0.05), "input"),
    "50 ms of input, in 3 s": ({"steps": 25}, more(input=0.05) | {"steps": 20}, "input"),
    "25 ms of input": ({}, more(input=0.025), "input"),
    "twice the compute": ({}, more(compute=0.09), "compute"),
    "60% more compute": ({}, more(compute=0.054), "compute"),
    "a new line": ({}, more(script=0.04), "script"),
    "a new line in every tenth step": ({}, {"pauses": [every(10, "script", 0.5)]}, "script"),
    "a recompile in each step": ({}, more(compile=0.3) | {"steps": 25}, "compile"),
    "a slow collective": ({}, more(communication=0.05), "communication"),
    "slower saves": (saving(20, 0.2), saving(20, 0.8), "checkpoint"),
    "more saves": (saving(40, 0.5), saving(10, 0.5), "checkpoint"),
    "new evaluations": ({}, {"pauses": [every(20, "evaluation", 0.8)]}, "evaluation"),
}


@pytest.mark.parametrize("name", SAME_SCRIPT)
def test_two_runs_of_one_script_on_a_shared_machine_hardly_ever_differ(name):
    verdicts = Counter(found.verdict for found in outcomes(*SAME_SCRIPT[name]))
    print(f"{name}: {dict(verdicts)}")
    assert verdicts["same"] >= 0.98 * PAIRS


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_regression_on_a_shared_machine_is_found_in_its_part(name):
    before, after, part = REGRESSIONS[name]
    found = sum(each.verdict == "slower" and each.changes[0].cause == part for each in outcomes(before, after))
    print(f"{name}: {found} of {PAIRS}")
    assert found >= (0.6 if name == "60% more compute" else 0.8) * PAIRS  # a slow spell adds more than that


@pytest.mark.parametrize("name", REGRESSIONS)
def test_on_a_quiet_machine_a_regression_is_slower_and_its_reverse_faster(name):
    before, after, part = REGRESSIONS[name]
    worse, better = compare(generated(**after), generated(**before)), compare(generated(**before), generated(**after))
    assert (worse.verdict, [change.cause for change in worse.changes]) == ("slower", [part])
    assert (better.verdict, better.changes[0].seconds_per_step) == ("faster", -worse.changes[0].seconds_per_step)


def verdict(after, before=None):
    return compare(generated(**after), generated(**before or {})).verdict


def test_where_the_points_happen_to_fall_makes_no_evaluation_more_frequent():
    """Two real runs of one script, as the steps of each point and its seconds of evaluation."""
    runs = []
    for points in (
        [(7, 0.02), (2, 1.52), (18, 0.02), (12, 1.5), (8, 0.02)],
        [(11, 0), (19, 1.53), (1, 0), (9, 1.51), (11, 0)],
    ):
        runs.append(generated())
        runs[-1].history = [
            Point(at=at, step=20 * at, steps=steps, seconds={"compute": 0.051 * steps, "evaluation": seconds})
            for at, (steps, seconds) in enumerate(points)
        ]
    assert compare(*runs).verdict == compare(*runs[::-1]).verdict == "same"


def test_a_change_is_given_in_seconds_a_step_and_the_largest_comes_first():
    found = compare(generated(**more(script=0.02, input=0.05)), generated(run_id="base"))
    assert [(change.cause, change.seconds_per_step) for change in found.changes] == [("input", 0.05), ("script", 0.02)]
    assert (
        found.summary == "Slower than base: a typical step takes 170 ms, against 100 ms (+70%), most of all in input."
    )


def test_the_fields_can_join_a_reports():
    assert not set(Comparison.__struct_fields__) & set(Report.__struct_fields__)


@pytest.mark.parametrize(("seconds", "expected"), [(0.009, "same"), (0.011, "slower")])
def test_it_takes_a_tenth_of_a_step(seconds, expected):
    found = compare(generated(**more(input=seconds)), generated())
    assert (found.verdict, [change.cause for change in found.changes]) == (expected, ["input"])


def test_time_that_only_moved_to_another_part_is_no_regression():
    assert verdict({"costs": {"compute": 0.075, "stalled": 0.025}}, {"costs": {"compute": 0.1}}) == "same"
    assert verdict({"costs": {"compute": 0.05, "input": 0.05}}, {"costs": {"compute": 0.1}}) == "same"


@pytest.mark.parametrize("part", STEP_PARTS)
def test_one_long_pause_neither_makes_a_regression_nor_hides_one(part):
    once = {"pauses": [every(50, part, 60)]}
    assert verdict(once) == verdict({}, once) == "same"
    assert verdict(more(input=0.05), once) == "slower"


@pytest.mark.parametrize("shares", [(0.9, 0.1), (0.5, 0.5), (0.1, 0.8, 0.1)])
def test_one_save_that_lies_in_several_points_is_one(shares):
    run = generated()
    for point, share in zip(run.history[3:], shares, strict=False):
        point.seconds["checkpoint"] = 10 * share
    assert compare(run, generated()).verdict == "same"


def test_a_long_run_that_slows_down_late_is_slower():
    hours = {"steps": 3000, "costs": {"compute": 2.0}, "spacing": 6000 / MAX_POINTS}
    assert verdict(hours | {"pauses": [("input", 2.0, lambda step: step > 1700)]}, hours) == "slower"
    assert verdict(hours | {"pauses": [("input", 2.0, lambda step: step > 2600)]}, hours) == "same"


@pytest.mark.parametrize("steps", [1, 2, 8])
def test_too_few_steps_give_no_verdict(steps):
    short = generated(steps=steps, run_id="short")
    for found in (compare(short, generated()), compare(generated(), short)):
        assert (found.verdict, found.changes) == ("unknown", []) and "short has" in found.summary


def test_two_points_are_enough_for_plain_evidence_only():
    before = generated(steps=18)
    assert len(before.history) == 2
    assert compare(generated(steps=14, **more(input=0.05)), before).verdict == "slower"
    found = compare(generated(steps=16, **more(compute=0.03)), before)
    assert found.verdict == "same" and "too short" in found.summary


def test_a_machine_whose_imports_were_as_slow_explains_compute_but_no_new_cost():
    def importing(seconds):
        return {"parts": {"startup": {"imports": seconds}}}

    found = compare(generated(**more(compute=0.06), **importing(4)), generated(**importing(2)))
    assert found.verdict == "same" and "busier" in found.summary
    assert verdict(more(compute=0.06) | importing(2), importing(4)) == "slower"
    assert verdict(more(compute=0.2) | importing(60), importing(2)) == "slower"
    assert verdict(more(input=0.05) | importing(60), importing(2)) == "slower"


def test_a_measured_wait_for_a_cpu_explains_as_much_as_it_took_and_replaces_the_imports():
    def waiting(seconds, **fields):
        run = generated(**fields)
        for point in run.history:
            point.cpu_wait = seconds * point.steps
        return run

    quiet = waiting(0.001, parts={"startup": {"imports": 2}})
    found = compare(waiting(0.2, **more(compute=0.2)), quiet)
    assert found.verdict == "same" and "busier" in found.summary
    assert compare(quiet, waiting(0.2, **more(compute=0.2))).verdict == "same"
    assert compare(waiting(0.2, **more(compute=0.25)), quiet).verdict == "slower"
    assert [each.cause for each in compare(waiting(0.2, **more(compute=0.2, input=0.05)), quiet).changes] == ["input"]
    assert compare(waiting(0.001, **more(compute=0.05), parts={"startup": {"imports": 4}}), quiet).verdict == "slower"


def test_steps_of_another_size_are_compared_for_equal_work():
    before = {"samples": 80 * 16, "tokens": 80 * 16 * 100}
    twice = {"costs": {part: 2 * seconds for part, seconds in USUAL.items()}}
    for counts, unit in (({"samples": 80 * 32}, "sample"), ({"samples": 80 * 16, "tokens": 80 * 16 * 200}, "token")):
        found = compare(generated(**twice, **counts), generated(**before))
        assert (found.verdict, found.compared_per, found.changes) == ("same", unit, [])
        assert [each.name for each in found.differences] == [f"{unit}s a step"]
    assert compare(generated(samples=80 * 16 - 8), generated(**before)).compared_per == "step"
    assert verdict({"world_size": 1, "samples": 80 * 8}, before) == "slower"
    assert verdict({"world_size": 4, "samples": 80 * 32}, before) == "faster"
    uncounted = compare(generated(world_size=4), generated(**before))
    assert uncounted.verdict == "same" and "may not be the same work" in uncounted.remarks[0]


def test_costs_that_are_paid_once_and_a_failure_get_a_remark_and_no_verdict():
    after = generated(seconds={"startup": 40, "compile": 90, "stalled": 1}, state="failed")
    found = compare(after, generated(seconds={"startup": 8, "compile": 80}))
    assert found.verdict == "same" and len(found.remarks) == 2
    assert found.remarks[0].startswith("Start-up took 40 s in all, against 8.0 s.") and "failed" in found.remarks[1]


def line(number, text, share, file="/b/train.py", **fields):
    return Line(file=file, line=number, text=text, share=share, **fields)


def test_the_lines_are_those_that_grew_though_an_edit_has_moved_the_others():
    earlier = [line(10, "log(loss)", 1.0, file="/a/train.py")]
    later = [line(12, "log(loss)", 0.6), line(10, "upload()", 0.38), line(30, "step += 1", 0.02)]
    found = compare(
        generated(**more(script=0.1), lines={"script": later}),
        generated(**more(script=0.06), lines={"script": earlier}),
    )
    assert found.changes[0].where == [later[1]] and found.summary.endswith("at train.py:10.")


def test_a_workers_line_comes_before_the_one_that_waits_for_it():
    lines = [line(20, "for batch in loader:", 1.0), line(5, "decode(path)", 0.7, worker=True)]
    assert compare(generated(**more(input=0.05), lines={"input": lines}), generated()).changes[0].where == lines[::-1]


def test_the_text_has_the_changes_their_lines_and_what_else_differs():
    before = generated(
        run_id="base",
        hosts=["a", "b"],
        versions={"torch": "2.8.0", "Python": "3.11"},
        variables={"OMP_NUM_THREADS": "4"},
        command=["python", "train.py", *["--flag"] * 30, "--workers=2"],
    )
    after = generated(
        **more(input=0.05),
        lines={"input": [line(5, "decode(path)", 0.9, worker=True)]},
        hosts=["c", "b"],
        versions={"torch": "2.9.0", "Python": "3.11"},
        variables={"NCCL_DEBUG": "\x1b[2J\nINFO"},
        command=["python", "train.py", *["--flag"] * 30, "--workers=0"],
    )
    assert comparison_lines(compare(after, before)) == [
        "Slower than base: a typical step takes 150 ms, against 100 ms (+50%), most of all in input, at train.py:5.",
        "  input  +50 ms a step  2.0 ms -> 52 ms",
        "    /b/train.py:5  decode(path)  (in a DataLoader's worker)",
        "What else differs:",
        "  torch            2.8.0 -> 2.9.0",
        "  hosts            a and 1 in both runs -> c and 1 in both runs",
        "  command          ... --flag --flag --workers=2 -> ... --flag --flag --workers=0",
        "  NCCL_DEBUG       (none) -> \\x1b[2J\\nINFO",
        "  OMP_NUM_THREADS  4 -> (none)",
    ]


def test_the_text_counts_the_differences_that_it_leaves_out():
    lines = comparison_lines(compare(generated(variables={f"NCCL_{n}": "" for n in range(50)}), generated()))
    assert lines[-1] == "  and 30 more, which --json lists" and lines[-2].endswith("(none) -> (empty)")


AMOUNTS = st.sampled_from([0.0, 1e-5, 0.1, 3.0, 1e10, -1.0, math.nan, math.inf])
COUNTS = st.sampled_from([0, 1, 7, 10**10])
POINTS = st.builds(
    Point,
    at=AMOUNTS,
    step=COUNTS,
    steps=COUNTS,
    seconds=st.dictionaries(st.sampled_from([*STEP_PARTS, "of a later release"]), AMOUNTS, max_size=2),
)
REPORTS = st.builds(
    lambda **fields: msgspec.structs.replace(generated(steps=1), **fields),
    history=st.lists(POINTS, min_size=4, max_size=12),
    steps=COUNTS,
    samples=st.none() | COUNTS,
    lines=st.just({part: [line(1, "", 0.0), line(2, "", 1.0)] for part in STEP_PARTS}),
)
MIRRORED = {"slower": "faster", "faster": "slower"}


@given(REPORTS, REPORTS)
def test_any_two_histories_get_a_verdict_and_a_run_equals_itself(first, second):
    found = compare(first, second)
    assert found.verdict in VERDICTS and comparison_lines(found)
    assert all(math.isfinite(change.seconds_per_step) for change in found.changes)
    assert compare(first, first).verdict in ("same", "unknown")
    if found.compared_per == "step":
        assert compare(second, first).verdict == MIRRORED.get(found.verdict, found.verdict)
