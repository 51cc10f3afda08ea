"""`distobs knob`: shows and changes the knobs of a live job."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

import click

from distobs.cli.options import Duration, resolve, setting_flags
from distobs.model.ranks import format_ranks, name_ranks
from distobs.model.text import aligned, printable

if TYPE_CHECKING:
    from distobs.aggregator.control.coordinator import ChangeDocument
    from distobs.aggregator.control.knobs import JobKnob

_ROUTE = "/api/v1/knobs"
_MAX_VALUE = 57
_wait = click.option(
    "--wait",
    type=Duration(0.001, 300),
    default=10.0,
    show_default=True,
    help="How long to wait for the ranks to reach the step at which the change applies.",
)


class _KnobsDocument(TypedDict):
    """The part of /api/v1/knobs that is shown."""

    knobs: list[JobKnob]
    knobs_left_out: int
    changes: list[ChangeDocument]
    asked: int
    failed: list[dict[str, Any]]  # each has a `rank`


def _common(command: Callable[..., Any]) -> Callable[..., Any]:
    command = setting_flags(["token"])(command)
    command = click.option("--json", "as_json", is_flag=True, help=f"Print JSON, as {_ROUTE} does.")(command)
    return click.argument("job", required=False)(command)


@click.group()
def knob() -> None:
    """Show or change the knobs of a live job.

    A knob is a value that the script reads with distobs.knob(). A change reaches every rank at the same step.

    JOB is a run id or an address. Without it, the job that you are running on this machine.

    \b
    Examples:
      distobs knob list
      distobs knob set log_every 10
      distobs knob unset log_every
    """


@knob.command("set", context_settings={"ignore_unknown_options": True})  # a value may be negative
@click.argument("name")
@click.argument("value")
@_common
@_wait
@click.option("--force", is_flag=True, help="Set it though no rank has read it yet.")
def set_(name: str, value: str, force: bool, **options: Any) -> None:
    """Set a knob.

    Exits with 0 if the ranks have agreed to the change, 1 if it is called off or a rank missed it, 2 if it is refused.

    \b
    Examples:
      distobs knob set log_every 10
      distobs knob set skip_validation true node-0:26000
    """
    for word in (name, value, options["job"] or ""):
        if word.startswith("--"):
            raise click.NoSuchOption(word)
    _change({"name": name, "value": value, "force": force}, **options)


@knob.command()
@click.argument("name")
@_common
@_wait
def unset(name: str, **options: Any) -> None:
    """Undo `set` for a knob. Exits as `set` does.

    \b
    Example:
      distobs knob unset log_every
    """
    _change({"name": name, "value": None}, **options)


@knob.command("list")
@_common
def list_(job: str | None, as_json: bool, **flags: object) -> None:
    """List the knobs that the job reads. Exits with 0 if the ranks agree, 1 if they differ, 2 if it cannot tell.

    \b
    Example:
      distobs knob list --json node-0:26000
    """
    from distobs.cli.live_jobs import find_job

    document: _KnobsDocument = find_job(job, resolve(flags)).read_whole(_ROUTE, "knobs")
    click.echo(json.dumps(document, indent=2) if as_json else printable("\n".join(_table(document))))
    if any(each["differs"] for each in document["knobs"]):
        sys.exit(1)
    sys.exit(2 if document["failed"] or not document["asked"] else 0)


def _change(request: dict[str, object], job: str | None, as_json: bool, wait: float, **flags: object) -> None:
    from distobs.cli.live_jobs import find_job

    change: ChangeDocument = find_job(job, resolve(flags)).control(f"{_ROUTE}?timeout={wait:g}", request, "state", wait)
    message = change["message"]
    if change["state"] == "committed" and not change["ranks"]:
        message += "; the job has not reached that step yet"
    click.echo(json.dumps(change, indent=2) if as_json else printable(message))
    sys.exit(0 if change["state"] in ("committed", "applied") and not change["ranks"] else 1)


def _table(document: _KnobsDocument) -> list[str]:
    rows = [("KNOB", "VALUE", "SOURCE", "RANKS", "")]
    notes = []
    for each in document["knobs"]:
        for seen in each["values"]:
            text = seen["text"] if len(seen["text"]) <= _MAX_VALUE else f"{seen['text'][:_MAX_VALUE]}..."
            remark = _remark(each) if seen["read"] else "not read yet"
            rows.append((each["name"], text, seen["source"], format_ranks(seen["ranks"], most=8), remark))
            if seen["problem"]:
                notes.append(f"Ignored on {name_ranks(seen['ranks'])}: {seen['problem']}")
    notes += [f"Pending: {change['message']}" for change in document["changes"] if change["state"] == "committed"]
    if document["failed"]:
        notes.append(f"Nothing is known of {name_ranks(each['rank'] for each in document['failed'])}.")
    if document["knobs_left_out"]:
        notes.append(f"{document['knobs_left_out']} more knobs do not fit in a rank's file.")
    return (aligned(rows) if document["knobs"] else ["No knob has been read yet."]) + notes


def _remark(knob: JobKnob) -> str:
    if knob["differs"]:
        return "ranks differ"
    return "fixed at start" if knob["fixed"] else ""
