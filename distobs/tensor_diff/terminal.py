"""A comparison or a listing as text of 80 columns, and the progress bar."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import click
from rich.cells import cell_len, chop_cells

from distobs.model.text import column_widths, plural, size
from distobs.tensor_diff import wording
from distobs.tensor_diff.documents import DiffReport, FileProblems, RunListing, TensorComparison
from distobs.tensor_diff.wording import figure, label, one_line, with_status

WIDTH = 80
MOST_ROWS = 15
MOST_LISTED = 10
MOST_CLOSE = 5
MOST_RECORDS = 40
_COLOURS = {"same": "green", "finite": "green", "unknown": "yellow", "different": "red", "non_finite": "red"}
Item = TypeVar("Item")


def track(items: Sequence[Item]) -> Iterable[Item]:
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track as with_bar

    return with_bar(items, description="Reading", console=Console(stderr=True), transient=True)


def echo(lines: Iterable[str]) -> None:
    text = "\n".join(lines).encode(sys.stdout.encoding or "utf-8", "backslashreplace")
    click.echo(text.decode(sys.stdout.encoding or "utf-8"), color=False if os.environ.get("NO_COLOR") else None)


def comparison(document: DiffReport, everything: bool) -> Iterator[str]:
    yield from _headline(wording.headline(document), document["status"], wording.explanation(document))
    if everything:
        paired = with_status(document, "identical", "close", "differs", "unchecked")
        yield from _errors("All comparisons, in execution order", paired, document)
    else:
        yield from _errors("Different, in execution order", with_status(document, "differs"), document, MOST_ROWS)
        yield from _errors("Undecided", with_status(document, "unchecked"), document, MOST_CLOSE)
        if not document["counts"]["differs"]:
            close = sorted(with_status(document, "close"), key=lambda tensor: -float(tensor["max_rel"] or 0))
            yield from _errors("The largest errors within tolerance", close[:MOST_CLOSE], document)
    most_listed = None if everything else MOST_LISTED
    yield from _unpaired("Only in A", with_status(document, "only_in_a"), most_listed)
    yield from _unpaired("Only in B", with_status(document, "only_in_b"), most_listed)
    yield from _problems(document, most_listed)
    yield ""
    for side, run in zip("AB", document["runs"], strict=False):
        yield from wrap(f"{side}: {run['folder']} ({wording.describe_run(run)})", "", "   ")
    if totals := wording.totals(document):
        yield from wrap(f"{totals}.")
    for note in document["notes"]:
        yield from wrap(note)


def listing(document: RunListing, everything: bool) -> Iterator[str]:
    records = document["records"]
    details = []
    if first := document["first_non_finite"]:
        title = f"First non-finite tensor: {label(first)}"
        count = plural(first["non_finite"] or 0, "value is", "values are")
        details = [wording.where(first), f"{count} NaN or infinite on rank {first['rank']}"]
    elif document["checked"]:
        title = f"No NaN or infinity in {plural(document['checked'], 'record')}"
        title += ", but some files cannot be read." if document["unreadable"] else "."
    else:
        title = "No tensor was read."
    yield from _headline(title, document["status"], details)
    start = 0
    if first and not everything:
        place = next(place for place, record in enumerate(records) if record["non_finite"])
        start = max(0, min(place - MOST_RECORDS // 2, len(records) - MOST_RECORDS))
    shown = records if everything else records[start : start + MOST_RECORDS]
    cells = [
        [str(record["step"]), str(record["rank"]), label(record)]
        + [figure(number, ".3g") for number in (record["norm"], record["min"], record["max"], record["non_finite"])]
        for record in shown
    ]
    kinds = [[f"{record['dtype'] or 'not read'} {record['shape'] or ''}"] for record in shown]
    table = _table(["step", "rank", "tensor", "norm", "min", "max", "non-finite"], cells, kinds)
    title = f"In execution order{f', from record {start + 1}' if start else ''}"
    yield from _section(title, table, records, len(shown))
    yield from _problems(document, None if everything else MOST_LISTED)
    yield ""
    run = document["run"]
    yield from wrap(f"{run['folder']} ({wording.describe_run(run)}, {size(run['bytes'])})", "", "  ")
    for note in document["notes"]:
        yield from wrap(note)


def wrap(text: str, first: str = "", later: str = "") -> list[str]:
    """Safe for a terminal, and broken at spaces where it can be. Wide characters count as two."""
    lines = [first]
    fresh = True
    for word in one_line(text).split(" "):
        if not fresh and cell_len(lines[-1]) + 1 + cell_len(word) <= WIDTH:
            lines[-1] += f" {word}"
            continue
        for part in chop_cells(word, WIDTH - max(len(first), len(later))):
            if fresh:
                lines[-1] += part
            else:
                lines.append(later + part)
            fresh = False
    return [line.rstrip() for line in lines]


def _headline(title: str, status: str, details: list[str]) -> Iterator[str]:
    for line in wrap(title, "", "  "):
        yield click.style(line, fg=_COLOURS[status], bold=True)
    for detail in details:
        yield from wrap(detail, "  ", "    ")


def _section(title: str, lines: Iterable[str], items: Sequence[object], most: int | None = None) -> Iterator[str]:
    if items:
        yield ""
        yield click.style(f"{title}:", bold=True)
        yield from lines
        if most is not None and len(items) > most:
            yield f"... and {len(items) - most} more (--all lists them)"


def _problems(document: FileProblems, most: int | None) -> Iterator[str]:
    def named(path: str, reason: str) -> Iterator[str]:
        folder, name = os.path.split(path.rstrip("/"))
        for part in [path] if cell_len(path) <= WIDTH - 2 else [f"{folder}/", name]:
            yield from wrap(part, "  ", "  ")
        if reason:
            yield from wrap(reason, "    ", "    ")

    unreadable = [(each["file"], each["reason"]) for each in document["unreadable"]]
    foreign = [(path, "") for path in document["foreign"]]
    for title, files in (("Cannot be read", unreadable), ("Not part of a dump, and ignored", foreign)):
        yield from _section(title, (line for file in files[:most] for line in named(*file)), files, most)


def _unpaired(title: str, tensors: list[TensorComparison], most: int | None) -> Iterator[str]:
    cells = [[str(wording.own_step(tensor)), wording.ranks_of(tensor), label(tensor)] for tensor in tensors[:most]]
    return _section(title, _table(["step", "rank", "tensor"], cells, [[] for _ in cells]), tensors, most)


def _errors(title: str, tensors: list[TensorComparison], report: DiffReport, most: int | None = None) -> Iterator[str]:
    mixed = len({tensor["status"] for tensor in tensors}) > 1
    cells = []
    details = []
    for tensor in tensors[:most]:
        counts = "/".join(map(str, tensor["non_finite"] or "-"))
        errors = [figure(tensor["max_abs"]), figure(tensor["max_rel"]), figure(tensor["cosine"], ".6f"), counts]
        cells.append([str(tensor["step"]), wording.ranks_of(tensor), label(tensor), *errors])
        worst = wording.worst_element(tensor, report["across_ranks"])
        texts = [text for text in (worst and f"worst {worst}", tensor["note"]) if text]
        if mixed and tensor["status"] != "identical":
            texts = ["; ".join([wording.STATUS_WORDS[tensor["status"]], *texts])]
        details.append(texts)
    rank = "rank A:B" if not report["across_ranks"] and any(":" in row[1] for row in cells) else "rank"
    table = _table(["step", rank, "tensor", "max abs", "max rel", "cosine", "non-finite"], cells, details)
    return _section(title, table, tensors, most)


def _table(heads: list[str], rows: list[list[str]], details: list[list[str]]) -> Iterator[str]:
    """The third column takes the width that is left. A name that is too long for it gets a line of its own."""
    widths = [min(12, width) for width in column_widths([heads, *rows])]
    indent = " " * (widths[0] + widths[1] + 4)
    name_width = WIDTH - len(indent) - sum(width + 2 for width in widths[3:])

    def lines(row: list[str]) -> list[str]:
        start = f"{row[0]:>{widths[0]}}  {row[1]:<{widths[1]}}  "
        figures = "".join(f"  {cell:>{width}}" for cell, width in zip(row[3:], widths[3:], strict=True))
        name = one_line(row[2])
        if cell_len(name) <= name_width and len(start) + name_width + len(figures) <= WIDTH:
            return [(start + name + " " * (name_width - cell_len(name)) + figures).rstrip()]
        below = [one_line(figures.lstrip())[:WIDTH].rjust(WIDTH)] if figures else []
        return wrap(row[2], start[: WIDTH // 2], indent) + below

    yield from (click.style(line, dim=True) for line in lines(heads))
    for row, texts in zip(rows, details, strict=True):
        yield from lines(row)
        for detail in texts:
            yield from (click.style(line, dim=True) for line in wrap(detail, f"{indent}  ", f"{indent}  "))
