"""A comparison or a listing as text of 80 columns, and the progress bar."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import click
from rich.cells import cell_len, chop_cells

from distobs.model.text import plural, size
from distobs.tensor_diff import wording
from distobs.tensor_diff.wording import Document, figure, label, one_line

WIDTH = 80
MOST_ROWS, MOST_LISTED, MOST_CLOSE, MOST_RECORDS = 15, 10, 5, 40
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


def comparison(document: Document, everything: bool) -> Iterator[str]:
    yield from _headline(wording.headline(document), document["status"], wording.explanation(document))
    tensors = document["tensors"]
    paired = [tensor for tensor in tensors if not tensor["status"].startswith("only")]
    if everything:
        yield from _section("All comparisons, in execution order", _errors(paired, document), paired)
    else:
        for status, title in (("differs", "Different, in execution order"), ("unchecked", "Undecided")):
            rows = [tensor for tensor in paired if tensor["status"] == status]
            most = MOST_ROWS if status == "differs" else MOST_CLOSE
            yield from _section(title, _errors(rows[:most], document), rows, most)
        if not document["counts"]["differs"]:
            close = [tensor for tensor in paired if tensor["status"] == "close"]
            close = sorted(close, key=lambda tensor: -float(tensor["max_rel"] or 0))[:MOST_CLOSE]
            yield from _section("The largest errors within tolerance", _errors(close, document), close)
    most_listed = None if everything else MOST_LISTED
    for side in "ab":
        rows = [tensor for tensor in tensors if tensor["status"] == f"only_in_{side}"]
        steps = [row["step" if side == "a" else "step_b"] for row in rows]
        cells = [
            [str(step), wording.ranks_of(row), label(row)] for step, row in zip(steps, rows[:most_listed], strict=False)
        ]
        yield from _section(f"Only in {side.upper()}", _table(["step", "rank", "tensor"], cells), rows, most_listed)
    yield from _problems(document, most_listed)
    yield ""
    for side, run in zip("AB", document["runs"], strict=False):
        yield from wrap(f"{side}: {run['folder']} ({wording.describe_run(run)})", "", "   ")
    if tally := wording.tally(document):
        yield from wrap(f"{tally}.")
    for note in document["notes"]:
        yield from wrap(note)


def listing(document: Document, everything: bool) -> Iterator[str]:
    records, details = document["records"], []
    if first := document["first_non_finite"]:
        title = f"First non-finite tensor: {label(first)}"
        count = plural(first["non_finite"], "value is", "values are")
        details = [wording.where(first, first["ranks"]), f"{count} NaN or infinite on rank {first['rank']}"]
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
        + [figure(record[key], ".3g") for key in ("norm", "min", "max", "non_finite")]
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


def wrap(text: str, first: str = "", later: str = "", width: int = WIDTH) -> list[str]:
    """Safe for a terminal, and broken at spaces where it can be. Wide characters count as two."""
    lines = [first]
    fresh = True
    for word in one_line(text).split(" "):
        if not fresh and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
            continue
        for part in chop_cells(word, width - max(len(first), len(later))):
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


def _problems(document: Document, most: int | None) -> Iterator[str]:
    def named(path: str, reason: str = "") -> list[str]:
        folder, name = os.path.split(path.rstrip("/"))
        parts = [path] if cell_len(path) <= WIDTH - 2 else [f"{folder}/", name]
        return [line for part in parts for line in wrap(part, "  ", "  ")] + wrap(reason, "    ", "    ") * bool(reason)

    unreadable = [(each["file"], each["reason"]) for each in document["unreadable"]]
    foreign = [(path, "") for path in document["foreign"]]
    for title, files in (("Cannot be read", unreadable), ("Not part of a dump, and ignored", foreign)):
        yield from _section(title, (line for file in files[:most] for line in named(*file)), files, most)


def _errors(tensors: list[Document], document: Document) -> Iterator[str]:
    cells, details = [], []
    for tensor in tensors:
        counts = "/".join(map(str, tensor["non_finite"] or "-"))
        errors = [figure(tensor["max_abs"]), figure(tensor["max_rel"]), figure(tensor["cosine"], ".6f"), counts]
        cells.append([str(tensor["step"]), wording.ranks_of(tensor), label(tensor), *errors])
        worst = wording.worst_element(tensor, document["across_ranks"])
        details.append([text for text in (worst and f"worst {worst}", tensor["note"]) if text])
    mixed = len({tensor["status"] for tensor in tensors}) > 1
    for tensor, texts in zip(tensors, details, strict=True):
        if mixed and tensor["status"] != "identical":
            texts[:] = ["; ".join([wording.STATUS_WORDS[tensor["status"]], *texts])]
    rank = "rank A:B" if not document["across_ranks"] and any(":" in row[1] for row in cells) else "rank"
    return _table(["step", rank, "tensor", "max abs", "max rel", "cosine", "non-finite"], cells, details)


def _table(heads: list[str], rows: list[list[str]], details: Sequence[list[str]] = ()) -> Iterator[str]:
    """The third column takes the room that is left. A name that is too long for it gets a line of its own."""
    widths = [min(12, max(len(row[column]) for row in [heads, *rows])) for column in range(len(heads))]
    indent = " " * (widths[0] + widths[1] + 4)
    room = WIDTH - len(indent) - sum(width + 2 for width in widths[3:])

    def lines(row: list[str]) -> list[str]:
        start = f"{row[0]:>{widths[0]}}  {row[1]:<{widths[1]}}  "
        figures = "".join(f"  {cell:>{width}}" for cell, width in zip(row[3:], widths[3:], strict=True))
        name = one_line(row[2])
        if cell_len(name) <= room and len(start) + room + len(figures) <= WIDTH:
            return [(start + name + " " * (room - cell_len(name)) + figures).rstrip()]
        below = [one_line(figures.lstrip())[:WIDTH].rjust(WIDTH)] if figures else []
        return wrap(row[2], start[: WIDTH // 2], indent) + below

    yield from (click.style(line, dim=True) for line in lines(heads))
    for number, row in enumerate(rows):
        yield from lines(row)
        for detail in details[number] if details else ():
            yield from (click.style(line, dim=True) for line in wrap(detail, f"{indent}  ", f"{indent}  "))
