"""`distobs diff`: finds the first tensor that differs between two runs."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from distobs.cli.errors import CannotTell, exit_on, require_torch
from distobs.host.runtime import write_atomically

_EXIT_CODES = {"same": 0, "different": 1, "unknown": 2}


class StepRange(NamedTuple):
    first: int
    last: int


def _pattern(_: object, __: object, text: str | None) -> re.Pattern[str] | None:
    if text is None:
        return None
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise click.BadParameter(f"{text[:60]!r} is not a regular expression: {error!s:.100}") from None


def _steps(_: object, __: object, text: str | None) -> StepRange | None:
    if text is None:
        return None
    span = re.fullmatch(r"([0-9]{1,18})(-([0-9]{1,18})?)?", text)
    if not span:
        raise click.BadParameter(f"{text[:60]!r} is not a step or a range such as 3-5")
    low = int(span[1])
    high = int(span[3] or sys.maxsize) if span[2] else low
    if low > high:
        raise click.BadParameter(f"the range {text} runs backwards")
    return StepRange(low, high)


def _tolerance(_: object, __: object, number: float | None) -> float | None:
    if number is not None and not 0 <= number < math.inf:
        raise click.BadParameter(f"{number} is not a finite number of 0 or more")
    return number


def reading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that `distobs dump show` has too."""
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print everything as JSON."),
        click.option("--all", "everything", is_flag=True, help="List every tensor."),
        click.option("--steps", callback=_steps, metavar="RANGE", help="Only these steps: 3, 3-5 or 3-."),
        click.option("--exclude", callback=_pattern, metavar="REGEX", help="Leave out the tensors that match."),
        click.option(
            "--filter", "only", callback=_pattern, metavar="REGEX", help="Only tensors whose 'name tag=value' matches."
        ),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("a")
@click.argument("b", required=False)
@click.option("--across-ranks", is_flag=True, help="Compare the replicas within A.")
@click.option("--rtol", type=float, callback=_tolerance, help="Relative tolerance.  [default: by dtype]")
@click.option("--atol", type=float, callback=_tolerance, help="Absolute tolerance.  [default: by dtype]")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a report with a plot.")
@reading_options
@click.option("--step-offset", type=int, metavar="N", help="Pair step S of A with step S+N of B.")
@click.option(
    "--align",
    type=click.Choice(["tokens", "steps"]),
    help="For runs that batch differently: pair tokens by their input_ids, or put the steps end to end.",
)
@click.option("--ignore-tag", multiple=True, metavar="TAG", help="Ignore this tag when pairing tensors.")
@click.option("--dims", nargs=2, multiple=True, metavar="REGEX DIMS", help="How these names are sharded: 'b h[tp]'.")
@click.option("--allow-missing", is_flag=True, help="Pass even if some tensors are in one run only.")
def diff(a: str, b: str | None, across_ranks: bool, html: Path | None, **flags: Any) -> None:
    """Find the first tensor that differs between two dumps.

    A and B are folders written by distobs's dumper or SGLang's. Shards are put together, so the runs may have
    different numbers of ranks. Exits with 0 if they agree, 1 if they differ, and 2 if that cannot be told.

    \b
    Examples:
      distobs diff /tmp/dumper/good /tmp/dumper/bad --html report.html
      distobs diff /tmp/dumper/run --across-ranks --filter ^param__
    """
    if across_ranks == (b is not None):
        raise click.UsageError("Give two runs, or one run and --across-ranks.")
    if flags["align"] and (across_ranks or flags["steps"] or flags["step_offset"] is not None):
        raise click.UsageError("--align takes all steps of two runs: leave out --across-ranks, --steps, --step-offset.")
    if html and not html.parent.is_dir():
        raise CannotTell(f"cannot write {html}: there is no folder {html.parent}")
    require_torch("diff")

    from distobs.tensor_diff import dims, files, matching, measure, placements, report, terminal

    overrides = []
    for name, text in flags["dims"]:
        with exit_on(placements.CannotJoin):
            dims.parse(text)
        overrides.append((_pattern(None, None, name) or re.compile(""), text))
    selection = matching.Selection(
        flags["only"], flags["exclude"], flags["steps"], frozenset(flags["ignore_tag"]), flags["step_offset"]
    )
    tolerance = measure.Tolerance(flags["rtol"], flags["atol"])
    options = report.Options(selection, tolerance, overrides, flags["allow_missing"], flags["align"])
    with exit_on(files.CannotCompare):
        document = report.diff([a] if b is None else [a, b], options, terminal.track)
    if flags["as_json"]:
        click.echo(json.dumps(document))
    else:
        terminal.echo(terminal.comparison(document, flags["everything"]))
    if html:
        from distobs.tensor_diff import page

        _write_report(html, page.render(document).encode())
    sys.exit(_EXIT_CODES[document["status"]])


def _write_report(path: Path, content: bytes) -> None:
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout: not to be replaced
            path.write_bytes(content)
        else:
            write_atomically(path, content, mode=0o666)
    except OSError as error:
        raise CannotTell(f"cannot write {path}: {error.strerror}") from None
