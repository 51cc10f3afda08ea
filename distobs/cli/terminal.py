"""Verdicts for a terminal: wrapped to its width, plain when piped, and with other people's text made harmless."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

import click
import msgspec
from rich.console import Console
from rich.text import Text

from distobs.model.findings import Diagnosis, Finding
from distobs.model.ranks import name_ranks
from distobs.model.runs.record import LIVE_STATES
from distobs.model.text import plural, printable

PIPED_WIDTH = 80
STYLES = {"healthy": "bold green", "warning": "bold yellow", "critical": "bold red", "unknown": "bold"}
_EXIT_STATUS = {"healthy": 0, "warning": 1, "critical": 1}


class Styled(NamedTuple):
    text: str
    style: str = ""


def exit_status(diagnosis: Diagnosis) -> int:
    return _EXIT_STATUS.get(diagnosis.status, 2)


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def width() -> int:
    return max(20, shutil.get_terminal_size().columns) if sys.stdout.isatty() else PIPED_WIDTH


def console() -> Console:
    coloured = is_terminal() and not os.environ.get("NO_COLOR")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    return Console(force_terminal=is_terminal(), color_system="standard" if coloured else None, soft_wrap=True)


def show(lines: Iterable[Text]) -> None:
    console().print(Text("\n").join(lines))


def show_json(document: object, notes: Iterable[str] = ()) -> None:
    """Prints the document. The notes have no place in it, and go to stderr."""
    click.echo(msgspec.json.format(msgspec.json.encode(document)))
    for note in notes:
        click.echo(printable(f"distobs: {note}"), err=True)


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def wrapped(text: str, style: str = "", indent: int = 0, hang: int = 2) -> list[Text]:
    """The text as lines of the terminal's width. Spaces within a line are kept, as they line evidence up."""
    text = one_line(text)
    first = " " * indent
    later = " " * (indent + hang)
    if not text.isascii():  # only rich knows how wide such characters are
        lines = Text(text).wrap(Console(), width() - len(later), overflow="fold")
        return [Text((first if at == 0 else later) + line.plain.rstrip(), style) for at, line in enumerate(lines)]
    plain = textwrap.wrap(text, width(), initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
    return [Text(line, style) for line in plain]


def heading(diagnosis: Diagnosis, source: str, is_past: bool = False) -> str:
    """`is_past`: the verdict is of an earlier moment, and the run may have ended since."""
    run = f"Run {diagnosis.run_id}, {plural(diagnosis.world_size, 'rank')}"
    if is_past and diagnosis.state in LIVE_STATES:
        return f"{run}, while it was still {diagnosis.state}, {source}"
    return f"{run}, {diagnosis.state}, {source}"


def headline(finding: Finding) -> Styled:
    return Styled(f"{finding.severity.upper()}  {finding.summary}", STYLES.get(finding.severity, ""))


def remark(diagnosis: Diagnosis) -> Styled | None:
    """What there is to say besides the findings."""
    if diagnosis.unseen_ranks:
        return Styled(f"Nothing is known of {name_ranks(diagnosis.unseen_ranks)}.")
    if diagnosis.findings:
        return None
    if diagnosis.status == "healthy":
        return Styled("Nothing is wrong.", STYLES["healthy"])
    return Styled("There is no verdict.")
