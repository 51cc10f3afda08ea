"""What a restart costs: the time until training goes on, and the steps that are made again."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from distobs.model.runs.parts import CATEGORIES, STEADY_PARTS
from distobs.model.runs.record import LIVE_STATES, MAX_ATTEMPTS, Attempt, Traits
from distobs.runs.reporting import furthest_step


def _end_of(attempt: Attempt) -> float:
    return attempt.started + sum(attempt.seconds.values())


def caught_up(earlier: Sequence[Attempt], attempt: Attempt) -> list[Attempt]:
    """An attempt that was killed with its aggregator may have made steps after its last record, and saved them.

    The next one's optimizer tells how many. They are added at that attempt's pace, if they fit into the gap.
    """
    last = earlier[-1] if earlier else None
    if last is None or not last.steps or last.first_step is None or last.state not in LIVE_STATES:
        return list(earlier)
    unseen = (attempt.first_step or 0) - last.first_step - last.steps
    share = unseen / last.steps
    more = {part: last.seconds[part] * share for part in STEADY_PARTS if part in last.seconds}
    if unseen <= 0 or sum(more.values()) > attempt.started - _end_of(last):
        return list(earlier)
    whole = replace(
        last,
        seconds=last.seconds | {part: last.seconds[part] + seconds for part, seconds in more.items()},
        steps=last.steps + unseen,
        samples=last.samples and round(last.samples * (1 + share)),
        tokens=last.tokens and round(last.tokens * (1 + share)),
        flops=last.flops and last.flops * (1 + share),
        repeated_steps=min(last.lost_steps, last.steps + unseen),
    )
    return [*earlier[:-1], whole]


def after(earlier: Sequence[Attempt], attempt: Attempt) -> Attempt:
    """The attempt as one that follows those: its start-up, and the time since their end, are the restart.

    What follows an attempt that has finished is a further stage. Nobody waits for it, so the gap is no part of the run.
    """
    if not earlier:
        return attempt
    seconds = dict(attempt.seconds)
    gap = 0.0
    if earlier[-1].state != "finished":
        gap = max(0.0, attempt.started - _end_of(earlier[-1]))
        seconds["restart"] = gap + sum(seconds.pop(part, 0.0) for part in CATEGORIES["startup"])
    lost = _lost_steps(earlier, attempt)
    repeated = min(lost, attempt.steps)
    if repeated:
        share = repeated / attempt.steps  # first, or rounding could take more from a part than it has
        again = {part: seconds.get(part, 0.0) * share for part in STEADY_PARTS}
        seconds |= {part: seconds.get(part, 0.0) - spent for part, spent in again.items()}
        seconds["repeated"] = sum(again.values())
    return replace(attempt, started=attempt.started - gap, seconds=seconds, lost_steps=lost, repeated_steps=repeated)


def _lost_steps(earlier: Sequence[Attempt], attempt: Attempt) -> int:
    """How far behind the furthest step it begins, by the best evidence that there is."""
    stepped = [each for each in earlier if each.steps]
    if not stepped:
        return 0
    last = stepped[-1]
    if attempt.first_step and last.first_step is not None:
        newly_lost = last.first_step + last.steps - attempt.first_step
    elif last.state == "finished":
        return 0  # a further stage makes up for nothing that was lost before
    elif "checkpoints" in last.traits.blind:
        newly_lost = 0
    elif attempt.first_weights is not None and attempt.first_weights == stepped[0].first_weights:
        return furthest_step(earlier)  # it has loaded nothing that the run has saved
    else:
        newly_lost = last.steps - last.saved_step
    return min(furthest_step(earlier), max(0, last.lost_steps - last.repeated_steps + newly_lost))


def followed_by(earlier: Sequence[Attempt], attempt: Attempt) -> list[Attempt]:
    """The attempts that lie behind once this one is over too. Its shutting down was the restart's beginning."""
    seconds = dict(attempt.seconds)
    if attempt.state != "finished":
        seconds["restart"] = seconds.get("restart", 0.0) + seconds.pop("exit", 0.0)
    attempts = [*earlier, replace(attempt, seconds=seconds)]
    while len(attempts) >= MAX_ATTEMPTS:
        attempts[:2] = [_merged(*attempts[:2])]
    return attempts


def _merged(first: Attempt, second: Attempt) -> Attempt:
    stepped = [each for each in (first, second) if each.steps]
    samples = [each.samples for each in stepped]
    tokens = [each.tokens for each in stepped]
    flops = [each.flops_per_rank for each in stepped]
    repeated = first.repeated_steps + second.repeated_steps
    last = stepped[-1] if stepped else second
    steps = first.steps + second.steps
    return Attempt(
        key=second.key,
        started=first.started,
        state=last.state,
        world_size=second.world_size,
        count=first.count + second.count,
        seconds={
            part: first.seconds.get(part, 0.0) + second.seconds.get(part, 0.0)
            for part in first.seconds | second.seconds
        },
        steps=steps,
        samples=None if None in samples else sum(filter(None, samples)),
        tokens=None if None in tokens else sum(filter(None, tokens)),
        flops=None if None in flops else sum(filter(None, flops)) * second.world_size,
        repeated_steps=repeated,
        lost_steps=repeated + last.lost_steps - last.repeated_steps,
        saved_step=steps - last.steps + last.saved_step,
        first_weights=stepped[0].first_weights if stepped else None,
        traits=joint_traits([first.traits, second.traits]),
    )


def joint_traits(attempts: Sequence[Traits]) -> Traits:
    """The counts of all, and the ways of the latest that shows any."""
    return Traits(
        on_device=any(each.on_device for each in attempts),
        loader_workers=next((each.loader_workers for each in attempts[::-1] if each.loader_workers is not None), None),
        reductions_per_step=next((each.reductions_per_step for each in attempts[::-1] if each.reductions_per_step), 0),
        checkpoints=sum(each.checkpoints for each in attempts),
        savers=next((each.savers for each in attempts[::-1] if each.savers), []),
        saved_by_one=any(each.saved_by_one for each in attempts),
        evaluations=sum(each.evaluations for each in attempts),
        evaluated_by_one=any(each.evaluated_by_one for each in attempts),
        compiles=sum(each.compiles for each in attempts),
        recompiles=sum(each.recompiles for each in attempts),
        blind=sorted({source for each in attempts for source in each.blind}),
    )
