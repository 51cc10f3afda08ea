"""`distobs dump`: captures tensors from a live job."""

from __future__ import annotations

import json
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from distobs.cli.commands.dump_show import show
from distobs.cli.errors import CannotTell
from distobs.cli.options import Duration, resolve, setting_flags
from distobs.model.text import printable
from distobs.protocol.capture_limits import MAX_STEPS, OPEN_STATES

if TYPE_CHECKING:
    from distobs.aggregator.control.captures import JobCapture
    from distobs.cli.live_jobs import LiveJob

_ROUTE = "/api/v1/captures"
_POLL_SECONDS = 0.2


class _DumpGroup(click.Group):
    """A first word that is no subcommand names the job."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = not (args and args[0] in self.commands)
        if not ctx.allow_interspersed_args:
            return super().parse_args(ctx, args)
        words = click.Command.parse_args(self, ctx, args)
        if len(words) > 1:
            raise click.UsageError(f"only one job can be named, not {' '.join(words)!r:.100}. Quote patterns.", ctx)
        ctx.params["job"] = words[0] if words else None
        ctx.args = []
        return []


@click.group(cls=_DumpGroup, commands=[show], invoke_without_command=True, subcommand_metavar="[JOB] | show FOLDER")
@click.option("--modules", "-m", multiple=True, metavar="PATTERN", help="Modules by name. Repeatable.  [default: all]")
@click.option("--steps", type=click.IntRange(1, MAX_STEPS), default=1, show_default=True, help="How many steps.")
@click.option("--grads", is_flag=True, help="Also the gradients of the inputs, outputs and parameters.")
@click.option("--stats-only", is_flag=True, help="Statistics and hashes, but no tensor files.")
@click.option("--at", type=click.IntRange(1), metavar="STEP", help="The first step.  [default: as soon as possible]")
@click.option("--name", metavar="NAME", help="The folder's name in the job's dump directory.  [default: generated]")
@click.option(
    "--wait",
    type=Duration(0, 86400),
    default=10.0,
    show_default=True,
    help="How long to wait for a job that has stopped taking steps. With 0, do not wait for the capture at all.",
)
@click.option("--cancel", is_flag=True, help="End the capture that is under way.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@setting_flags(["token"])
@click.pass_context
def dump(
    ctx: click.Context,
    /,
    wait: float,
    cancel: bool,
    as_json: bool,
    token: str | None,
    job: str | None = None,
    **request: Any,
) -> None:
    """Capture modules' inputs and outputs from a live job.

    Every rank captures the same steps.

    JOB is a run id or an address. Without it, the job that you are running on this machine.
    Exits with 0 if it is captured, 1 if it is incomplete or the job cannot reach the step, 2 if it is refused.

    \b
    Examples:
      distobs dump --steps 2 --modules 'layers.*.attn' --grads
      distobs dump --at 500 --name before node-0:26000
      distobs dump show /tmp/dumper/before
    """
    if ctx.invoked_subcommand:
        return
    from distobs.cli.live_jobs import find_job

    live = find_job(job, resolve({"token": token}))
    if cancel:
        name = _cancel(live, request["name"])
        click.echo(json.dumps({"name": name}) if as_json else printable(f"Cancelled {name}."))
        return
    started = live.control(_ROUTE, request | {"modules": list(request["modules"]) or ["*"]}, "name")
    if not wait:
        lines = [f"Capture {started['name']} will begin at step {started['first_step']}.", *started["notes"]]
        click.echo(json.dumps(started, indent=2) if as_json else printable("\n".join(lines)))
        return
    try:
        capture = _follow(live, started["name"], wait)
    except KeyboardInterrupt:
        click.echo(printable(_call_off(live, started["name"])), err=True)
        sys.exit(130)
    capture["notes"] += started["notes"]
    state = "stalled" if capture["state"] in OPEN_STATES else capture["state"]
    click.echo(json.dumps({**capture, "state": state}, indent=2) if as_json else printable(_report(capture)))
    sys.exit(0 if state == "done" else 1)


def _cancel(job: LiveJob, name: str | None) -> str:
    return str(job.control(f"{_ROUTE}/cancel", {"name": name}, "name")["name"])


def _capture(job: LiveJob, name: str) -> JobCapture:
    try:
        listed: list[JobCapture] = job.read_whole(_ROUTE, "captures")["captures"]
    except CannotTell as error:
        raise CannotTell(f"{error.message}. The job may have ended; what {name} had recorded is kept.") from None
    for capture in listed:
        if capture["name"] == name:
            return capture
    raise CannotTell(f"the job ended or restarted before capture {name} began")


def _follow(job: LiveJob, name: str, wait: float) -> JobCapture:
    """Waits for the capture's end. If the job stalls for `wait`, calls it off and returns it as it was, still open."""
    began = time.monotonic()
    said = ""
    while True:
        capture = _capture(job, name)
        if capture["state"] not in OPEN_STATES:
            return capture
        if min(capture["stalled_for"] or 0, time.monotonic() - began) >= wait:
            capture["notes"].append(_call_off(job, name))
            return capture
        if not capture["stalled_for"] and capture["state"] not in (said, "writing"):
            said = capture["state"]
            click.echo(printable(capture["message"]), err=True)
        time.sleep(_POLL_SECONDS)


def _call_off(job: LiveJob, name: str) -> str:
    try:
        _cancel(job, name)
    except CannotTell as error:
        return f"The capture could not be cancelled, and goes on if the job does: {error.message}"
    return "The capture is cancelled."


def _report(capture: JobCapture) -> str:
    hosts = capture["hosts"]
    where = f"  (each rank's part is on its own node: {', '.join(hosts[:4])})" if len(hosts) > 1 else ""
    lines = [capture["message"], *capture["notes"], *(f"  {folder}{where}" for folder in capture["folders"])]
    if capture["folders"]:
        lines.append(f"List it with: distobs dump show {capture['folders'][0]}")
    return "\n".join(lines)
