"""The document of `distobs diff --json`, from which the terminal's text and the HTML page are made too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from distobs.model.ranks import format_ranks
from distobs.model.text import plural
from distobs.tensor_diff.compare import Comparer, ResultRow
from distobs.tensor_diff.documents import DiffReport, FirstDivergence, Status, TensorComparison, jsonable
from distobs.tensor_diff.matching import Selection, Track, groups_of
from distobs.tensor_diff.measure import Tolerance
from distobs.tensor_diff.runs import open_run, problems
from distobs.tensor_diff.tokens.aligner import Aligner
from distobs.tensor_diff.whole_tensors import Overrides


class Options(NamedTuple):
    selection: Selection
    tolerance: Tolerance
    overrides: Overrides
    allow_missing: bool
    align: Literal["tokens", "steps"] | None = None


def diff(folders: Sequence[str], options: Options, track: Track) -> DiffReport:
    """Compares two runs, or the replicas within one."""
    runs = [open_run(folder) for folder in folders]
    comparer = Comparer(runs, options.tolerance, options.overrides)
    aligner = Aligner(comparer, by_ids=options.align == "tokens")
    if options.align:
        rows = aligner.rows(options.selection, track)
    else:
        rows = [row for group in track(groups_of(runs, options.selection)) for row in comparer.rows(group)]
    notes = [*aligner.notes, *_notes(comparer, options, rows), *(note for run in runs for note in run.notes)]
    tensors = [_tensor(row) for row in rows]
    found = Counter(row.outcome.status for row in rows)
    counts: dict[Status, int] = {status: found[status] for status in get_args(Status)}
    compared = counts["identical"] + counts["close"] + counts["differs"]
    missing = 0 if options.allow_missing else counts["only_in_a"] + counts["only_in_b"]
    undecided = not compared or counts["unchecked"] or any(run.unreadable for run in runs)
    status: Literal["same", "different", "unknown"] = "unknown" if undecided else "same"
    return {
        "status": "different" if counts["differs"] or (compared and missing) else status,
        "first_divergence": _first(rows, tensors),
        "compared": compared,
        "counts": counts,
        "across_ranks": len(runs) == 1,
        "aligned": options.align,
        "runs": [run.describe() for run in runs],
        "notes": notes,
        **problems(runs),
        "tensors": tensors,
    }


def _tensor(row: ResultRow) -> TensorComparison:
    outcome = row.outcome
    in_a, in_b = row.group.sides
    # Of the two, the one that knows more: SGLang's gradients have no context, and its files no module.
    record = max(in_a[:1] + in_b[:1], key=lambda record: (len(record.tags), bool(record.entry.get("module"))))
    return {
        "status": outcome.status,
        "step": row.group.record.step if in_a else row.group.step,
        "step_b": in_b[0].step if in_b else None,
        **record.identity(),
        "layer": record.layer,
        "ranks_a": row.ranks[0],
        "ranks_b": row.ranks[1],
        "max_abs": jsonable(outcome.max_abs),
        "max_rel": jsonable(outcome.max_rel),
        "cosine": outcome.cosine,
        "worst": outcome.worst,
        "non_finite": outcome.non_finite,
        "shapes": outcome.shapes,
        "dtypes": outcome.dtypes,
        "rtol": outcome.rtol,
        "atol": outcome.atol,
        "note": outcome.note,
    }


def _first(rows: list[ResultRow], tensors: list[TensorComparison]) -> FirstDivergence | None:
    place = next((place for place, row in enumerate(rows) if row.outcome.status == "differs"), None)
    if place is None:
        return None
    group = rows[place].group
    failed = [row for row in rows[place:] if row.group is group and row.outcome.status == "differs"]
    wider = 0 if len(group.sides[0]) > len(group.sides[1]) > 0 else 1
    before = [tensor for row, tensor in zip(rows[:place], tensors, strict=False) if row.group is not group]
    agreed = [tensor for tensor in before if tensor["status"] in ("identical", "close")]
    return {
        **tensors[place],
        "ranks": sorted({rank for row in failed for rank in row.ranks[wider]}),
        "agreed_before": len(agreed),
        "not_compared_before": len(before) - len(agreed),
        "first_inexact": next((tensor for tensor in agreed if tensor["status"] == "close" and tensor["max_abs"]), None),
    }


def _are_other_tokens(row: ResultRow) -> bool:
    return row.outcome.status == "differs" and row.group.record.name == "input_ids"


def _notes(comparer: Comparer, options: Options, rows: list[ResultRow]) -> Iterable[str]:
    runs = comparer.runs
    by_step = not options.align
    if by_step and runs[0].old_layout != runs[-1].old_layout and options.selection.step_offset is None:
        yield "The older layout counts passes from 1, and the newer steps from 0. Steps are given as A counts them."
    if len(runs) == 2 and rows and not any(all(row.group.sides) for row in rows):
        steps = [sorted({record.step for record in run.records}) for run in runs]
        if by_step and all(steps) and steps[0][0] != steps[1][0] and runs[0].old_layout == runs[1].old_layout:
            a, b = (format_ranks(each, most=4) for each in steps)
            yield f"A has steps {a}, and B has {b}. To pair them: --step-offset {steps[1][0] - steps[0][0]}"
        else:
            yield "No tensor has the same step, name and tags in both runs. --ignore-tag leaves a tag out."
    if by_step and not rows and not (comparer.without_data or comparer.without_replica):
        yield "No record matches the filters." if any(run.records for run in runs) else "There are no records."
    if by_step and len(runs) == 2 and any(map(_are_other_tokens, rows)):
        yield "The input_ids differ. If the runs batch the same sequences in other ways, try --align tokens."
    if comparer.without_data:
        yield f"Left out: {plural(comparer.without_data, 'record')} with neither a saved value nor statistics."
    if comparer.without_replica:
        yield f"Left out: {plural(comparer.without_replica, 'tensor')} with no replica (sharded, or on one rank only)."
    if len(runs) == 1 and any(row.outcome.status == "differs" and row.group.record.kind != "param" for row in rows):
        yield "Ranks with different batches have different activations; --filter ^param__ keeps to the parameters."
    for label, run in zip("AB", runs, strict=False):
        ranks = {record.rank for record in run.records}
        if ranks and run.world_size and len(ranks) < run.world_size:
            yield f"{label} had {run.world_size} ranks, and holds records of {format_ranks(ranks, most=8)} only."
    shared = [row for row in rows if row.outcome.status in ("identical", "close") and any(row.outcome.non_finite or ())]
    if shared:
        first = shared[0].group
        yield (
            f"Both sides have the same NaNs or infinities in {plural(len(shared), 'tensor')}, "
            f"first in {first.record.label:.200} at step {first.record.step}."
        )
