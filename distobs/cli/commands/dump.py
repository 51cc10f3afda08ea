"""`distobs dump`: captures tensors from a live job."""

from __future__ import annotations

import json
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from distobs.cli.commands.dump_show import show
from distobs.cli.options import CannotTell, Duration, parsed, resolve, setting_flags
from distobs.model.text import printable
from distobs.protocol.capture_limits import MAX_STEPS, OPEN_STATES

if TYPE_CHECKING:
    from distobs.cli.live_jobs import LiveJob

_ROUTE = "/api/v1/captures"
_POLL_SECONDS = 0.2


class _Dump(click.Group):
    """A first word that is no subcommand names the job."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = not (args and args[0] in self.commands)
        if not ctx.allow_interspersed_args:
            return super().parse_args(ctx, args)
        words = click.Command.parse_args(self, ctx, args)
        if len(words) > 1:
            raise click.UsageError(f"only one job can be named, not {' '.join(words)!r:.100}. Quote patterns.", ctx)
        ctx.params["job"], ctx.args = next(iter(words), None), []
        return []


@click.group(cls=_Dump, commands=[show], invoke_without_command=True, subcommand_metavar="[JOB] | show FOLDER")
@click.option("--modules", "-m", multiple=True, metavar="PATTERN", help="Modules by name. Repeatable.  [default: all]")
@click.option("--steps", type=click.IntRange(1, MAX_STEPS), default=1, show_default=True, help="How many steps.")
@click.option("--grads", is_flag=True, help="Also the gradients of the inputs, outputs and parameters.")
@click.option("--stats-only", is_flag=True, help="Statistics and hashes, but no tensor files.")
@click.option("--at", type=click.IntRange(1), metavar="STEP", help="The first step.  [default: as soon as can be]")
@click.option("--name", metavar="NAME", help="The folder's name in the job's dump directory.  [default: generated]")
@click.option(
    "--wait",
    type=Duration(0, 86400),
    default=10.0,
    show_default=True,
    help="How long to wait for a job that has stopped taking steps. With 0, do not wait for the capture at all.",
)
@click.option("--cancel", is_flag=True, help="End the capture that is open.")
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
    **wish: Any,
) -> None:
    """Capture modules' inputs and outputs from a live job, at the same step on every rank.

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

    settings, _ = resolve({"token": token})
    client = _Client(find_job(job, settings), settings.token)
    if cancel:
        name = client.cancel(wish["name"])
        click.echo(json.dumps({"name": name}) if as_json else printable(f"Cancelled {name}."))
        return
    started = client.post(_ROUTE, wish | {"modules": list(wish["modules"]) or ["*"]})
    if not wait:
        lines = [f"Capture {started['name']} will begin at step {started['first_step']}.", *started["notes"]]
        click.echo(json.dumps(started, indent=2) if as_json else printable("\n".join(lines)))
        return
    try:
        capture = _follow(client, started["name"], wait)
    except KeyboardInterrupt:
        click.echo(printable(_call_off(client, started["name"])), err=True)
        sys.exit(130)
    capture["notes"] += started["notes"]
    click.echo(json.dumps(capture, indent=2) if as_json else printable("\n".join(_report(capture))))
    sys.exit(0 if capture["state"] == "done" else 1)


class _Client:
    def __init__(self, job: LiveJob, token: str | None) -> None:
        self._job, self._token = job, token

    def post(self, route: str, body: object) -> Any:
        return parsed(self._job.control(route, body, self._token), "name")

    def cancel(self, name: str | None) -> str:
        return str(self.post(f"{_ROUTE}/cancel", {"name": name})["name"])

    def capture(self, name: str) -> Any:
        try:
            listed = parsed(self._job.get(_ROUTE), "captures")["captures"]
        except CannotTell as error:
            raise CannotTell(f"{error.message}. The job may have ended; what {name} had recorded is kept.") from None
        if (found := next((each for each in listed if each["name"] == name), None)) is None:
            raise CannotTell(f"the job ended or restarted before capture {name} began")
        return found


def _follow(client: _Client, name: str, wait: float) -> Any:
    began, said = time.monotonic(), ""
    while (capture := client.capture(name))["state"] in OPEN_STATES:
        if min(capture["stalled_for"] or 0, time.monotonic() - began) >= wait:
            capture["notes"].append(_call_off(client, name))
            capture["state"] = "stalled"
            break
        if not capture["stalled_for"] and capture["state"] not in (said, "writing"):
            said = capture["state"]
            click.echo(printable(capture["message"]), err=True)
        time.sleep(_POLL_SECONDS)
    return capture


def _call_off(client: _Client, name: str) -> str:
    try:
        client.cancel(name)
    except CannotTell as error:
        return f"The capture could not be cancelled, and goes on if the job does: {error.message}"
    return "The capture is cancelled."


def _report(capture: dict[str, Any]) -> list[str]:
    hosts = f"  (each rank's part is on its own node: {', '.join(capture['hosts'][:4])})" * (len(capture["hosts"]) > 1)
    lines = [capture["message"], *capture["notes"], *(f"  {folder}{hosts}" for folder in capture["folders"])]
    return lines + [f"List it with: distobs dump show {folder}" for folder in capture["folders"][:1]]
