"""A verdict from torch's own flight-recorder dumps, for jobs that ran without distobs. Imports no torch.

Child processes condense the files; the calling thread matches them across ranks and runs the rules.
"""

from __future__ import annotations

from pathlib import Path

from distobs.model.text import plural, printable
from distobs.unwatched.flight_recorder.files import DumpSet, RecordingError, dump_files, find_sets
from distobs.unwatched.flight_recorder.verdict import DumpVerdict, examine_set

__all__ = ["DumpVerdict", "RecordingError", "examine", "holds_dumps"]

SAME_MOMENT_SECONDS = 2.0
MAX_SETS_EXAMINED = 4
_GRAVEST_FIRST = ("critical", "warning", "healthy", "unknown")


def holds_dumps(path: Path) -> bool:
    """Whether this file, or one in this folder, looks like a dump. Reads only the start of files."""
    try:
        return any(file.is_dump or file.has_torch_name for file in dump_files(path))
    except RecordingError:
        return False


def examine(path: Path) -> DumpVerdict:
    """The newest set of dumps in a folder, or the set to which a file belongs. Forks processes to read them."""
    sets = find_sets(path)
    # Gloo and NCCL each have a recorder, so one moment can leave several sets.
    newest = [each for each in sets if sets[0].written - each.written <= SAME_MOMENT_SECONDS][:MAX_SETS_EXAMINED]
    results: list[tuple[DumpVerdict, DumpSet]] = []
    for each in newest:
        try:
            results.append((examine_set(each), each))
        except RecordingError:
            if not results and each is newest[-1]:
                raise
    examination, chosen = min(
        results, key=lambda result: (_GRAVEST_FIRST.index(result[0].diagnosis.status), -len(result[1].files))
    )
    if others := [each for each in sets if each is not chosen]:
        examination.notes.append(
            f"This is the set of {chosen.example}. For one of the {plural(len(others), 'other set')}, "
            f"name its folder or one of its files: {', '.join(each.example for each in others[:5])}."
        )
    examination.notes = list(map(printable, examination.notes))
    return examination
