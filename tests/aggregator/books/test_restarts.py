"""An attempt as one that follows others."""

from distobs.aggregator.books import restarts
from distobs.model.runs.record import Attempt


def attempt(state, steps, compute=1.0):
    return Attempt(key="", started=0.0, state=state, world_size=2, steps=steps, seconds={"compute": compute})


def test_an_attempt_that_only_repeats_steps_is_left_with_no_negative_time():
    for thousandths in range(1, 1000):
        again = restarts.after([attempt("cancelled", 26)], attempt("finished", 12, thousandths / 1000))
        assert (again.repeated_steps, again.seconds["compute"]) == (12, 0.0)


def test_a_stage_after_a_finished_one_repeats_nothing_that_was_lost_before_that():
    earlier = [attempt("cancelled", 26)]
    earlier.append(restarts.after(earlier, attempt("finished", 12)))
    stage = restarts.after(earlier, attempt("finished", 12))
    assert (stage.repeated_steps, stage.seconds) == (0, {"compute": 1.0})
