"""The document of `distobs dump show --json`: a run's records, and its first non-finite tensor."""

from __future__ import annotations

import contextlib
import os

from torch import Tensor

from distobs.dumper.stats import dtype_name
from distobs.model.dump_format import TensorStats
from distobs.tensor_diff.documents import FirstNonFinite, ListedRecord, RunListing, jsonable
from distobs.tensor_diff.files import UnreadableRecord
from distobs.tensor_diff.matching import Selection, Track, groups_of
from distobs.tensor_diff.runs import DumpRun, SavedRecord, open_run, problems
from distobs.tensor_diff.values import leaves, stats_of


def listing(folder: str, selection: Selection, track: Track) -> RunListing:
    run = open_run(folder)
    records: list[ListedRecord] = []
    first: FirstNonFinite | None = None
    for group in track(groups_of([run], selection)):
        described = [_describe(run, record) for record in group.sides[0]]
        spoiled = [each for each in described if each["non_finite"]]
        if spoiled and first is None:
            first = {**spoiled[0], "ranks": [each["rank"] for each in spoiled]}
        records += described
    checked = len([record for record in records if record["non_finite"] is not None])
    document: RunListing = {
        "status": "unknown" if run.unreadable or not checked else "finite",
        "first_non_finite": first,
        "checked": checked,
        "run": {**run.describe(), "bytes": sum(record["bytes"] for record in records)},
        "notes": run.notes + ([] if records or not run.records else ["No record matches the filters."]),
        **problems([run]),
        "records": records,
    }
    return document | {"status": "non_finite"} if first else document


def _describe(run: DumpRun, record: SavedRecord) -> ListedRecord:
    size = 0
    stats = record.stats
    if record.file is not None:
        try:
            size = os.path.getsize(run.path(record.file))
        except OSError:
            run.unreadable[record.file] = "it is missing"
        if stats is None:
            with contextlib.suppress(UnreadableRecord):
                stats = _stats(run.load(record).value)
    stats = stats or TensorStats()
    return {
        "step": record.step,
        "rank": record.rank,
        "dump_index": record.dump_index,
        **record.identity(),
        "shape": stats.get("shape"),
        "dtype": dtype_name(stats["dtype"]) if stats.get("dtype") else None,
        "norm": jsonable(stats.get("norm")),
        "min": jsonable(stats.get("min")),
        "max": jsonable(stats.get("max")),
        "non_finite": stats.get("non_finite"),
        "hash": stats.get("hash"),
        "file": record.file,
        "bytes": size,
    }


def _stats(value: object) -> TensorStats | None:
    try:
        if isinstance(value, Tensor):
            return stats_of(value)
        count = sum((stats_of(leaf) or {}).get("non_finite") or 0 for _, leaf in leaves(value) if type(leaf) is not int)
        return {"dtype": type(value).__name__, "non_finite": count}
    except (RuntimeError, TypeError, ValueError):
        return {"dtype": type(value).__name__}
