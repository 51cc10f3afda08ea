"""The target whose input is a run's record."""

import contextlib
import io
import json
import re
from pathlib import Path

import msgspec

from distobs.cli import report_text, subjects
from distobs.cli.commands import doctor, runs
from distobs.config import Settings
from distobs.runs import listing, store
from distobs.runs.comparison import compare, comparison_lines
from distobs.runs.reporting import report_of
from distobs.web.views.report_page import report_page
from fuzz import trees
from support.run_records import record, with_attempt, with_finding

SAMPLE = Path(__file__).parents[1] / "runs" / "samples" / "version_1.json"
USUAL = report_of(record(points=12), 0.0)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def documents():
    pauses = dict.fromkeys(("input", "checkpoint", "evaluation", "compile", "gc", "script", "communication"), 0.1)
    bound = with_attempt(with_finding(record(points=12, **pauses)), points=2, repeated=10)
    bound.traits.checkpoints = bound.traits.evaluations = bound.traits.compiles = bound.traits.recompiles = 2
    built = [record(points=12), record(state="running", points=0), bound]
    return [json.loads(SAMPLE.read_bytes()), *map(msgspec.to_builtins, built)]


def seeds():
    return [*map(trees.encode, documents()), SAMPLE.read_bytes(), SAMPLE.read_text().encode("utf-16")]


def run_records(data, folder):
    """A document to write as JSON, or else the file's own bytes. Gives whether it was accepted."""
    path, document = folder / store.FILE_NAME, trees.decode(data)
    try:
        path.write_bytes(msgspec.json.encode(document) if isinstance(document, dict) else data)
    except TypeError:
        return False
    store.written_at(path)
    try:
        found = store.read(path)
    except store.RecordError as error:
        assert str(path) in str(error)
        return False
    assert store.parse(msgspec.json.encode(found), "its copy") == found
    report = report_of(found, found.updated + 1000)
    comparisons = [compare(report, USUAL), compare(USUAL, report), compare(report, report)]
    for each in (report, *comparisons):
        # JSON has null for a figure that is not finite, and that would not read back.
        assert msgspec.json.decode(msgspec.json.encode(each), type=type(each)) == each
    compared = [line for each in comparisons for line in comparison_lines(each)]
    lines = [line.plain for line in report_text.lines(report, found.findings, "", compared)]
    lines += runs._table(runs._run_rows(listing.list_runs([("", found)], 0.0)), set())
    lines += runs._table(runs._host_rows(listing.blamed_hosts([found])), set())
    with contextlib.redirect_stdout(io.StringIO()) as verdict:
        doctor._show(subjects.find_subject_or_logs([str(path)], None, Settings()))
    assert not _CONTROL.search("".join(lines) + verdict.getvalue())
    page = report_page(found, report, comparisons[0])
    assert "<script" not in page
    assert not re.search(r' (d|x|width|style)="[^"]*(nan|inf)', page)
    return True
