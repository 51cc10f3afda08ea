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
_GOES_ON = "distobs: open the address above to look around. Press Enter or Ctrl-C to end the demo.\n"
_IS_OVER = "distobs: the job's pages stay up at the address above. Press Enter or Ctrl-C to end the demo.\n"


@click.command()
@click.option("--fault", type=click.Choice(FAULTS), help="Let this go wrong, to see it caught.")
@click.option("--ranks", type=click.IntRange(3, 16), default=4, show_default=True)
@click.option("--seconds", type=Duration(1, 3600), default=30, show_default=True, help="About how long to train.")
@setting_flags(["port", "bind", "dir"])
def demo(fault: str | None, ranks: int, seconds: float, **flags: object) -> None:
    """Train a small model with DDP on the CPU, under distobs.

    With --fault in a terminal, the pages stay up until you press Enter or Ctrl-C. Otherwise it ends by itself.

    \b
    Example:
      distobs demo --fault hang
    """
    require_torch("demo")
    stays = fault is not None and _has_terminal()
    abort_after = _CRITICAL_SECONDS if fault == "hang" and not stays else None
    defaults = {"bind": "127.0.0.1", "linger": "0", "abort_after": abort_after}
    given = {name: value for name, value in flags.items() if value is not None}
    flags = {name: value for name, value in defaults.items() if config.variable(name) not in os.environ} | given
    quiet = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore:Failed to initialize NumPy"}
    command = [sys.executable, "-m", "distobs.demo.launch", str(ranks), str(_SCRIPT), str(seconds), fault or "none"]
    prompts = None
    if stays:
        import termios  # only here: where distobs cannot watch, these may not load

        from distobs.cli.supervise.supervisor import Prompts

        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # an Enter from before the start is not meant for the demo
        prompts = Prompts(_GOES_ON if fault in ("hang", "straggler") else "", _IS_OVER)
    run_watched(command, resolve(flags), config.as_variables(flags) | quiet, prompts)


def _has_terminal() -> bool:
    """Someone sees the output and can press a key. A job in the shell's background would be stopped if it read one."""
    try:
        return sys.platform == "linux" and os.isatty(1) and os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
