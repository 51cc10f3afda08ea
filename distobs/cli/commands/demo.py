"""`distobs demo`: a small DDP job to watch."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from distobs import config
from distobs.cli.commands.run import run_watched
from distobs.cli.errors import require_torch
from distobs.cli.options import Duration, resolve, setting_flags

FAULTS = ("hang", "straggler", "crash", "nan", "slow-input")
_SCRIPT = Path(__file__).resolve().parents[2] / "demo" / "train.py"
_CRITICAL_SECONDS = "3"


@click.command()
@click.option("--fault", type=click.Choice(FAULTS), help="Let this go wrong, to see it caught.")
@click.option("--ranks", type=click.IntRange(3, 16), default=4, show_default=True)
@click.option("--seconds", type=Duration(1, 3600), default=30, show_default=True, help="About how long to train.")
@setting_flags(["port", "bind", "dir"])
def demo(fault: str | None, ranks: int, seconds: float, **flags: object) -> None:
    """Train a small model with DDP on the CPU, under distobs. It ends by itself.

    \b
    Example:
      distobs demo --fault hang
    """
    require_torch("demo")
    defaults = {"bind": "127.0.0.1", "linger": "0", "abort_after": _CRITICAL_SECONDS if fault == "hang" else None}
    given = {name: value for name, value in flags.items() if value is not None}
    flags = {name: value for name, value in defaults.items() if config.variable(name) not in os.environ} | given
    quiet = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore:Failed to initialize NumPy"}
    command = [sys.executable, "-m", "distobs.demo.launch", str(ranks), str(_SCRIPT), str(seconds), fault or "none"]
    run_watched(command, resolve(flags), config.as_variables(flags) | quiet)
