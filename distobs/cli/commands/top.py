"""`distobs top`: the overview, live."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import click

from distobs.cli.errors import CannotTell
from distobs.cli.options import Duration, resolve, setting_flags

if TYPE_CHECKING:
    from distobs.cli.live_jobs import LiveJob
    from distobs.model.overview import Overview

ROUTE = "/api/v1/overview"
ANSWER_SECONDS = 3.0


class _LastSeen(NamedTuple):
    overview: Overview
    silent_for: float | None = None  # its age, if the job has stopped answering


@click.command()
@click.argument("job", required=False)
@click.option("--once", is_flag=True, help="Print it once, as when the output is piped.")
@click.option("--interval", type=Duration(0.2, 3600), help="From 0.2s to 1h. By default 1s, or more for huge jobs.")
@click.option("--json", "as_json", is_flag=True, help=f"Print the document of {ROUTE}, once.")
@setting_flags(["token"])
def top(job: str | None, once: bool, interval: float | None, as_json: bool, **flags: object) -> None:
    """Show a live job at a glance, until you press q.

    JOB is a run id or an address. Without it, the job that you are running on this machine. Exits with 0 if all
    is well, 1 on a finding, 2 if it cannot tell.

    \b
    Examples:
      distobs top
      distobs top node-0:26000 --once
    """
    from distobs.cli import terminal, top_screen
    from distobs.cli.live_jobs import find_job
    from distobs.model.overview import Overview

    live = find_job(job, resolve(flags))
    overview = live.read(ROUTE, Overview)
    silent_for = None
    if as_json:
        terminal.show_json(overview)
    else:
        if terminal.is_terminal() and not once:
            overview, silent_for = _follow(live, overview, interval or max(1.0, overview.diagnosis.world_size / 2048))
        terminal.show(top_screen.lines(overview, live.url, silent_for))
    status = terminal.exit_status(overview.diagnosis)
    sys.exit(2 if status == 0 and silent_for is not None and not top_screen.has_ended(overview) else status)


def _follow(job: LiveJob, overview: Overview, interval: float) -> _LastSeen:
    """Redraws the screen until the user quits."""
    from rich.live import Live
    from rich.text import Text

    from distobs.cli import terminal, top_screen

    console = terminal.console()
    seen = _LastSeen(overview)
    heard = time.monotonic()
    job.timeout = ANSWER_SECONDS
    with (
        contextlib.suppress(KeyboardInterrupt),
        _single_keys() as keyboard,
        Live(console=console, screen=True, auto_refresh=False) as screen,
    ):
        while True:
            lines = top_screen.lines(seen.overview, job.url, seen.silent_for, console.height - 1)
            screen.update(Text("\n").join([*lines, Text("q quits", "dim")]), refresh=True)
            if select.select(keyboard, [], [], interval)[0] and os.read(keyboard[0], 1) in (b"q", b"Q", b""):
                break
            try:
                seen = _LastSeen(job.read(ROUTE, type(overview)))
                heard = time.monotonic()
            except CannotTell:
                seen = _LastSeen(seen.overview, time.monotonic() - heard)
    return seen


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    """The keyboard's descriptor, if there is one, giving each key as it is pressed."""
    import termios
    import tty

    if not sys.stdin.isatty():
        yield []
        return
    keyboard = sys.stdin.fileno()
    before = termios.tcgetattr(keyboard)
    try:
        tty.setcbreak(keyboard)
        yield [keyboard]
    finally:
        termios.tcsetattr(keyboard, termios.TCSADRAIN, before)
