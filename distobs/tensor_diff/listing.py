"""The document of `distobs dump show --json`: a run's records, and its first non-finite tensor."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from torch import Tensor

from distobs.tensor_diff.files import Unreadable
from distobs.tensor_diff.matching import Selection, groups_of
from distobs.tensor_diff.measure import dtype_name
from distobs.tensor_diff.report import Document, Track, identity, jsonable, problems
from distobs.tensor_diff.runs import Record, Run, open_run
from distobs.tensor_diff.values import leaves, stats_of

_FIGURES = ("shape", "dtype", "norm", "min", "max", "non_finite", "hash")


def listing(folder: str, selection: Selection, track: Track = iter) -> Document:
    run = open_run(folder)
    records: list[Document] = []
    first = None
    for group in track(groups_of([run], selection)):
        described = [_describe(run, record) for record in group.sides[0]]
        if first is None and (spoiled := [each for each in described if each["non_finite"]]):
            first = spoiled[0] | {"ranks": [each["rank"] for each in spoiled]}
        records += described
    checked = sum(record["non_finite"] is not None for record in records)
    return {
        "status": "non_finite" if first else "unknown" if run.unreadable or not checked else "finite",
        "first_non_finite": first,
        "checked": checked,
        "run": run.describe() | {"bytes": sum(record["bytes"] for record in records)},
        "notes": run.notes + ([] if records or not run.records else ["No record matches the filters."]),
        **problems([run]),
        "records": records,
    }


def _describe(run: Run, record: Record) -> Document:
    size = 0
    stats = record.stats
    if record.file is not None:
        try:
            size = os.path.getsize(run.path(record.file))
        except OSError:
            run.unreadable[record.file] = "it is missing"
        if stats is None:
            with contextlib.suppress(Unreadable):
                stats = _stats(run.load(record).value)
    figures = {key: jsonable((stats or {}).get(key)) for key in _FIGURES}
    figures["dtype"] = figures["dtype"] and dtype_name(figures["dtype"])
    place = {"step": record.step, "rank": record.rank, "dump_index": record.dump_index}
    return place | identity(record) | figures | {"file": record.file, "bytes": size}


def _stats(value: Any) -> dict[str, Any] | None:
    try:
        if isinstance(value, Tensor):
            return stats_of(value)
        count = sum((stats_of(leaf) or {}).get("non_finite") or 0 for _, leaf in leaves(value) if type(leaf) is not int)
        return {"dtype": type(value).__name__, "non_finite": count}
    except (RuntimeError, TypeError, ValueError):
        return {"dtype": type(value).__name__}
