"""Comparisons of generated runs: how often noise trips the gate, and how often a regression passes it."""

import math
import random
from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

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
    print(name, verdicts)
    assert verdicts["slower"] <= 0.01 * PAIRS and verdicts["faster"] <= 0.01 * PAIRS


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_regression_on_a_shared_machine_is_found_in_its_part(name):
    before, after, part = REGRESSIONS[name]
    found = sum(each.verdict == "slower" and each.changes[0].cause == part for each in outcomes(before, after))
    print(name, found)
    assert found >= 0.8 * PAIRS


@pytest.mark.parametrize("name", REGRESSIONS)
def test_on_a_quiet_machine_a_regression_is_slower_and_its_reverse_faster(name):
    before, after, part = REGRESSIONS[name]
    worse, better = compare(generated(**after), generated(**before)), compare(generated(**before), generated(**after))
    assert (worse.verdict, [change.cause for change in worse.changes]) == ("slower", [part])
    assert (better.verdict, better.changes[0].seconds_per_step) == ("faster", -worse.changes[0].seconds_per_step)
