"""Lets a Ray job's name stand for its groups, each of which is a run."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from distobs.cli.errors import CannotTell
from distobs.config import Settings
from distobs.model.runs.record import LIVE_STATES
from distobs.model.text import plural
from distobs.runs import store

MAX_LISTED = 50


def run_meant(target: str, settings: Settings, live_folders: Iterable[str | None]) -> str:
    """The run id of that Ray job's only group, or else the target as it is. Raises CannotTell if there are several."""
    from distobs.runs import listing

    own = store.run_folder(settings.state_dir, target)
    if not target or os.path.exists(own):
        return target
    # A folder's name begins with the run's id, as far as that is plain, and at most 64 characters of it.
    start = store.run_folder("", f"{target} ").name.rpartition("-")[0].removesuffix("_")
    folders = {Path(folder) for folder in live_folders if folder}
    with contextlib.suppress(OSError):
        folders |= set(Path(settings.state_dir).iterdir())
    records = {}
    for path in sorted(folder / store.FILE_NAME for folder in folders if folder.name.startswith(start)):
        with contextlib.suppress(store.RecordError):
            if (record := store.read(path)).ray_job == target:
                records[record.run_id] = (str(path), record)
    groups = listing.list_runs(records.values(), time.time())
    if len(groups) < 2:
        return groups[0].run_id if groups else target
    groups.sort(key=lambda run: (run.state not in LIVE_STATES, run.run_id))
    rows = ([run.run_id, plural(run.world_size, "rank"), run.state, run.finding] for run in groups[:MAX_LISTED])
    listed = "".join("\n  " + "  ".join(filter(None, row)) for row in rows)
    raise CannotTell(f"Ray job {target} has {len(groups)} groups; name one:{listed}")
