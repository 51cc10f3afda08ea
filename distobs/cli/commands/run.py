"""`distobs run`: starts a command so that its ranks are watched."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

import click

from distobs import config
from distobs.cli.commands.env import watching_variables
from distobs.cli.options import resolve, setting_flags
from distobs.host import runtime

if TYPE_CHECKING:
    from distobs.cli.supervise.supervisor import Prompts


@click.command(context_settings={"allow_interspersed_args": False})
@setting_flags(config.FIELDS)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **flags: object) -> None:
    """Run COMMAND and watch its ranks. Signals and the exit status pass through.

    Each option can also be given as an environment variable, such as DISTOBS_PORT.

    \b
    Example:
      distobs run -- torchrun --nproc-per-node 4 train.py
    """
    if config.disables_all(flags, os.environ):
        _run_unwatched(command, _usable(flags))
    run_watched(command, resolve(flags, serves=True), config.as_variables(flags))


def _usable(flags: Mapping[str, object]) -> dict[str, str]:
    """The valid flags as variables: a script that is not watched may still read knobs or call `distobs.start()`."""
    variables: dict[str, str] = {}
    for name, value in flags.items():
        with contextlib.suppress(config.SettingError):
            variables |= config.as_variables({name: value})
    return variables | {config.variable("disable"): "all"}


def _run_unwatched(command: Sequence[str], variables: dict[str, str]) -> NoReturn:
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores them, and the command would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), os.environ | variables)
    except OSError as error:
        _cannot_run(command, error)


def run_watched(
    command: Sequence[str], settings: config.Settings, variables: dict[str, str], prompts: Prompts | None = None
) -> NoReturn:
    if "all" in settings.disable or sys.platform != "linux":
        _run_unwatched(command, variables)
    from distobs.cli.supervise.supervisor import Supervisor

    if os.path.basename(command[0]) == "ray" and list(command[1:3]) == ["job", "submit"]:
        right = "ray job submit ... -- distobs run -- python SCRIPT"
        click.echo(f"distobs: warning: a submitted job runs in the cluster, and is watched this way: {right}", err=True)
    environ = os.environ | watching_variables(settings, variables)
    supervisor = Supervisor(settings.termination_log, prompts)
    environ[runtime.RUN_SOCKET_VARIABLE] = supervisor.name
    environ.pop(runtime.PARENT_VARIABLE, None)
    try:
        supervisor.start(command, environ)
    except OSError as error:
        _cannot_run(command, error)
    supervisor.finish()


def _cannot_run(command: Sequence[str], error: OSError) -> NoReturn:
    click.echo(f"distobs: cannot run {command[0]!r}: {error.strerror}", err=True)
    sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
