"""Which series leave their range, at 20 steps a second. The expected answers are model-labelled."""

import math
import random

import pytest

from distobs.agent.rank.learning import LOSS_FACTOR
from distobs.diagnosis import diagnose
from distobs.diagnosis.learning.ranges import RangeTracker, StepValue
from distobs.model.learning import Learning
from distobs.model.snapshot import RankState, Snapshot

STEP_SECONDS = 0.05


def found_at(value_of, steps=1500, rate_of=lambda step: 0.01, seed=0, before_step=lambda tracker, step: None):
    """The first finding, and the step in which it came."""
    chance, tracker = random.Random(seed), RangeTracker(LOSS_FACTOR)
    for step in range(1, steps):
        before_step(tracker, step)
        tracker.add(StepValue(step, value_of(step, chance), rate_of(step - 1), step * STEP_SECONDS))
        if excursion := tracker.excursion():
            state = RankState(0, steps=step, loss="1", learning=Learning(loss=excursion))
            if findings := diagnose(Snapshot("run", 1, ranks={0: state})).findings:
                return findings[0], step
    return None


def falling(step, chance):
    return (0.05 + 16 * math.exp(-step / 20)) * chance.lognormvariate(0, 0.4)


def of_language(step, chance):
    return 2.5 + 8.5 * math.exp(-step / 100) + chance.gauss(0, 0.03)


HEALTHY = {
    "a policy's, rising from zero": lambda step, chance: 1e-8 * step**2 * (1 + step // 30) ** 0.5 * chance.uniform(0.8, 1.2),
    "falling": falling,
    "heavy tail": lambda step, chance: chance.lognormvariate(0, 2.5),
    "negative": lambda step, chance: -step / 10 + chance.gauss(0, 5),
    "around zero": lambda step, chance: chance.gauss(0, 1e-3),
    "mostly zero": lambda step, chance: chance.random() * (chance.random() < 0.05 + step / 2000),
    "bursts near zero": lambda step, chance: falling(step, chance) - 0.05 if step < 300 else 1e-7 * 1e4 ** (step // 200 % 2),
    "single spikes": lambda step, chance: falling(step, chance) * (1e6 if step % 50 == 0 else 1),
    "a spike that fades": lambda step, chance: of_language(step, chance) + (step >= 800) * 8 * 0.9 ** abs(step - 800),
    "two tasks in turn": lambda step, chance: falling(step, chance) + 100 * (step % 2),
    "two tasks in blocks": lambda step, chance: falling(step, chance) + 100 * (step // 40 % 2),
    "a rare task after a burst": lambda step, chance: falling(step, chance) + 100 * (300 < step < 320 or (step > 300 and step % 3 == 0)),
    "sorted by length": lambda step, chance: 1 + step % 150 / 15 + chance.random(),
    "slowly rising": lambda step, chance: 0.7 + step / 200 + chance.gauss(0, 0.1),
    "a harder mix of data": lambda step, chance: of_language(step, chance) + 0.7 * (step > 800),
    "warm restarts": lambda step, chance: falling(step, chance) * (1 + 4 * math.cos(step % 300 / 200)),
}  # fmt: skip
# Each leaves its range in step 800, or soon after.
FAULTY = {
    "a thousandfold": lambda step, chance: falling(step, chance) * (1000 if step >= 800 else 1),
    "back at chance": lambda step, chance: of_language(step, chance) if step < 800 else 7.5 + chance.gauss(0, 0.1),
    "step by step": lambda step, chance: of_language(step, chance) * 1.05 ** min(500, max(0, step - 800)),
    "from below zero": lambda step, chance: -min(step, 400) / 4 + chance.gauss(0, 1) + 150 * (step >= 800),
    "wildly": lambda step, chance: falling(step, chance) * (chance.lognormvariate(10, 3) if step >= 800 else 1),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loss_stays_in_its_range(name):
    assert [seed for seed in range(10) if found_at(HEALTHY[name], seed=seed)] == []


@pytest.mark.parametrize("name", FAULTY)
def test_a_loss_that_leaves_its_range_is_found_within_five_seconds(name):
    for seed in range(10):
        finding, step = found_at(FAULTY[name], seed=seed)
        assert 800 <= finding.step <= 830 and step <= 900


def test_the_first_descent_does_not_hide_a_return_to_where_it_began():
    finding, _ = found_at(lambda step, chance: falling(step if step < 150 else 0, chance))
    assert finding.step == 150


@pytest.mark.parametrize(("raised_in", "is_named"), [(799, True), (790, True), (700, False)])
def test_only_a_rise_of_the_rate_just_before_is_named(raised_in, is_named):
    finding, _ = found_at(FAULTY["a thousandfold"], rate_of=lambda step: 3.0 if step >= raised_in else 0.01)
    assert (f"In step {raised_in} the learning rate rose from 0.01 to 3." in finding.evidence) == is_named


def test_a_new_optimizer_may_begin_again_where_the_first_did():
    def two_folds(step, chance):
        return of_language(step % 800, chance)

    assert found_at(two_folds)
    assert not found_at(two_folds, before_step=lambda tracker, step: step == 800 and tracker.allow_a_new_start())


@pytest.mark.parametrize(("later", "seconds"), [(1.0, 0.05), (100.0, 5.0)], ids=["it comes back", "it has settled"])
def test_an_excursion_ends(later, seconds):
    tracker, seen = RangeTracker(LOSS_FACTOR), []
    for step, value in enumerate([1.0] * 100 + [100.0] * 100 + [later] * 1000):
        tracker.add(StepValue(step, value, 0.01, step * seconds))
        seen.append(tracker.excursion() is not None)
    assert (seen[99], seen[199], seen[-1]) == (False, True, False)
