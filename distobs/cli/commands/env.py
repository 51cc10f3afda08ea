"""`distobs env`: the variables that get a process watched with no wrapper."""

from __future__ import annotations

import json
import os
import shlex
import sys

import click

from distobs import config
from distobs.cli.errors import exit_on
from distobs.cli.options import resolve, setting_flags
from distobs.host import runtime

_NEED_A_WRAPPER = ("abort_after",)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@setting_flags(name for name in config.FIELDS if name not in _NEED_A_WRAPPER)
def env(as_json: bool, **flags: object) -> None:
    """Print environment variables to use instead of `distobs run`.

    With them set, distobs watches the PyTorch jobs that you start. Settings that are given as options are printed too.

    \b
    Example:
      eval "$(distobs env)"
      torchrun --nproc-per-node 4 train.py
    """
    variables = watching_variables(resolve(flags, serves=True), config.as_variables(flags))
    if as_json:
        click.echo(json.dumps(variables, indent=2))
        return
    for name, value in variables.items():
        click.echo(os.fsencode(f"export {name}={shlex.quote(value)}"))


def watching_variables(settings: config.Settings, given: dict[str, str]) -> dict[str, str]:
    """`given`, and what makes a process load the probe and start the agent with this interpreter."""
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != runtime.BOOT_FOLDER]
    search_path = [runtime.BOOT_FOLDER, *others] if others != [""] else [runtime.BOOT_FOLDER]
    variables = {"PYTHONPATH": os.pathsep.join(search_path), runtime.PYTHON_VARIABLE: sys.executable, **given}
    if settings.knobs:
        from distobs.model import knobs

        with exit_on(config.SettingError):
            variables[config.variable("knobs")] = knobs.read_file(settings.knobs).path
    return variables
