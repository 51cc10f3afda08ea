"""What a job is bound by, and what to try given what was seen of it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from distobs.model.runs.parts import STEP_PARTS, Split
from distobs.model.runs.record import Line, RunRecord
from distobs.model.runs.report import Bottleneck
from distobs.model.text import duration, plural

LEAST_SHARE = 0.05  # of the time that the steps took
LEAST_SECONDS = 0.5
LEAST_LINE_SHARE = 0.05
MOST_LINES = 5
_REPEATED_REDUCTIONS = 1.5  # a step; fewer may be an epoch's ragged end
_ASYNCHRONOUS = "torch.distributed.checkpoint.async_save"


class _Account(NamedTuple):
    what: str  # took the time
    advice: str
    avoidable: float = 1.0  # the share of it that the advice could save at best


def _each(count: int, seconds: float, noun: str) -> str:
    return f"{plural(count, noun)} of {duration(seconds / count)}{' each' if count > 1 else ''}"


def _input(record: RunRecord, seconds: float) -> _Account:
    workers = record.traits.loader_workers
    if workers == 0:
        advice = (
            "The DataLoader has num_workers=0, so each batch is made while training waits. Set num_workers to 2 or "
            "more, and workers will make the next batches during the step."
        )
    elif workers is None:
        advice = "Make batches ahead of the step, or do less work for each sample."
    else:
        advice = (
            f"The DataLoader has num_workers={workers}, which cannot keep up. Raise it if the node has cores to "
            "spare, or do the slow work once, before training."
        )
    return _Account("Waiting for input", advice)


def _communication(record: RunRecord, seconds: float) -> _Account:
    what = "Waiting for collectives"
    reductions = record.traits.reductions_per_step
    if reductions >= _REPEATED_REDUCTIONS:
        advice = (
            f"DDP reduces the gradients {reductions:.0f} times in each step. If the script accumulates them, run all "
            "passes but the last, forward and backward, under model.no_sync()."
        )
        return _Account(what, advice, 1 - 1 / reductions)
    advice = (
        "Use a larger batch per rank, to do more work between collectives, or send less, such as gradients in "
        "bfloat16. This time includes waiting for ranks whose steps vary in length."
    )
    return _Account(what, advice)


def _checkpoint(record: RunRecord, seconds: float) -> _Account:
    traits = record.traits
    what = _each(traits.checkpoints, seconds, "checkpoint") if traits.checkpoints else "Checkpoints"
    if _ASYNCHRONOUS in traits.savers:
        return _Account(
            what, "async_save blocks while it copies the state to the host. Save less often, or save less data."
        )
    who = "One rank saves while the others wait" if traits.saved_by_one else "Training waits for each save"
    saver = f", as {traits.savers[0]} is synchronous" if traits.savers else ""
    return _Account(what, f"{who}{saver}. Save in the background with {_ASYNCHRONOUS}, or less often.")


def _evaluation(record: RunRecord, seconds: float) -> _Account:
    traits = record.traits
    what = _each(traits.evaluations, seconds, "evaluation") if traits.evaluations else "Evaluation"
    if traits.evaluated_by_one and record.world_size > 1:
        advice = "One rank evaluates while the others wait. Give each rank a share of the data, or evaluate less often."
        return _Account(what, advice)
    return _Account(what, "Evaluate less often or on fewer batches, or in a job of its own that reads the checkpoints.")


def _compile(record: RunRecord, seconds: float) -> _Account:
    traits = record.traits
    if traits.recompiles:
        advice = (
            f"{traits.recompiles} of {plural(traits.compiles, 'compilation')} recompiled a function. "
            "TORCH_LOGS=recompiles says why; pad inputs to a few shapes, or pass dynamic=True to torch.compile."
        )
    else:
        advice = "Keep the compiler's cache between runs: set TORCHINDUCTOR_CACHE_DIR to a persistent folder."
    return _Account("torch.compile", advice)


def _gc(record: RunRecord, seconds: float) -> _Account:
    if any("collect(" in line.text for line in record.lines.get("gc", ())):
        advice = "The script calls gc.collect(). Call it less often, and in the same step on every rank."
    else:
        advice = "Call gc.freeze() after set-up, or gc.disable() and then gc.collect() every few hundred steps."
    return _Account("Python's garbage collector", advice)


def _script(record: RunRecord, seconds: float) -> _Account:
    advice = (
        "This code is outside the DataLoader, forward, backward and optimizer step. Run it less often or on another "
        "thread; if it makes batches, move it into a DataLoader with workers."
    )
    return _Account("Lines outside any phase", advice)


_ACCOUNTS: dict[str, Callable[[RunRecord, float], _Account]] = {
    "input": _input,
    "communication": _communication,
    "checkpoint": _checkpoint,
    "evaluation": _evaluation,
    "compile": _compile,
    "gc": _gc,
    "script": _script,
}


def bottlenecks(record: RunRecord, split: Split) -> list[Bottleneck]:
    """The largest first. Time lost to a finding is in none, as it is `stalled`."""
    if not any(attempt.steps for attempt in record.attempts):
        return []
    least = max(LEAST_SECONDS, LEAST_SHARE * sum(split[part] for part in STEP_PARTS))
    causes = sorted((cause for cause in _ACCOUNTS if split[cause] >= least), key=lambda cause: -split[cause])
    return [_bottleneck(record, cause, split[cause], sum(split.values())) for cause in causes]


def _bottleneck(record: RunRecord, cause: str, seconds: float, wall_seconds: float) -> Bottleneck:
    account = _ACCOUNTS[cause](record, seconds)
    where = _telling(_without_stalls(record) if cause == "script" else record.lines.get(cause, []))
    place = f", most of all at {os.path.basename(where[0].file)}:{where[0].line}" if where else ""
    return Bottleneck(
        cause=cause,
        seconds=round(seconds, 3),
        share=round(seconds / wall_seconds, 4),
        most_saved=round(seconds * account.avoidable, 3),
        summary=f"{account.what} took {duration(seconds)}, {seconds / wall_seconds:.0%} of the run{place}.",
        where=where,
        advice=account.advice,
    )


def _without_stalls(record: RunRecord) -> list[Line]:
    """Samples also find the line at which a rank stood still, though that time is `stalled`."""
    stops = (past.finding for past in record.findings if past.finding.costs_everything)
    stuck_at = {(place.file, place.line) for stop in stops for place in stop.where if place.rank in stop.ranks}
    lines = record.lines.get("script", [])
    rest = 1 - sum(line.share for line in lines if (line.file, line.line) in stuck_at)
    kept = [line for line in lines if (line.file, line.line) not in stuck_at]
    return [replace(line, share=round(line.share / max(rest, line.share, 1e-6), 4)) for line in kept]


def _telling(lines: list[Line]) -> list[Line]:
    """A worker's lines come first: the rank's own only shows that it waits for them."""
    frequent = [line for line in lines if line.share >= LEAST_LINE_SHARE]
    return sorted(frequent, key=lambda line: (not line.worker, -line.share))[:MOST_LINES]
