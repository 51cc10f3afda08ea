"""Writes the file that `--html` names."""

from __future__ import annotations

from pathlib import Path

import click

from distobs.cli.errors import CannotTell
from distobs.model.text import printable


def write_page(page: str, path: Path) -> None:
    try:
        if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
            raise CannotTell(f"{path} exists and is no .html file; --html takes the name of the page to write")
        path.write_bytes(page.encode(errors="replace"))
    except OSError as error:
        raise CannotTell(f"the page cannot be written to {path}: {error.strerror}") from None
    click.echo(printable(f"distobs: wrote {path}"), err=True)
