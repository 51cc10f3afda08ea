"""`distobs dump show`: lists a dump, and names its first non-finite tensor."""

from __future__ import annotations

import json
import sys
from typing import Any

import click

from distobs.cli.commands.diff import reading_options
from distobs.cli.errors import exit_on, require_torch

_EXIT_CODES = {"finite": 0, "non_finite": 1, "unknown": 2}


@click.command()
@click.argument("folder")
@reading_options
def show(folder: str, as_json: bool, everything: bool, **filters: Any) -> None:
    """List a dump, and name its first tensor with a NaN or an infinity.

    FOLDER was written by distobs's dumper or SGLang's. Exits with 0 if every value is finite, 1 if one is not, and 2
    if that cannot be told.

    \b
    Example:
      distobs dump show /tmp/dumper/run --filter attn --steps 3-5
    """
    require_torch("dump show")

    from distobs.tensor_diff import files, listing, matching, terminal

    with exit_on(files.CannotCompare):
        document = listing.listing(folder, matching.Selection(**filters), terminal.track)
    if as_json:
        click.echo(json.dumps(document))
    else:
        terminal.echo(terminal.listing(document, everything))
    sys.exit(_EXIT_CODES[document["status"]])
