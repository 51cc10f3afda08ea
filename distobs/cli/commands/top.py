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
    from pathlib import Path

    from distobs.cli.live_jobs import LiveJob
    from distobs.cli.subjects import Subject
    from distobs.model.overview import Overview

ROUTE = "/api/v1/overview"
ANSWER_SECONDS = 3.0


class _LastSeen(NamedTuple):
    overview: Overview
    source: str
    silent_for: float | None = None  # its age, if the job has stopped answering


@click.command()
@click.argument("job", required=False)
@click.option("--once", is_flag=True, help="Print it once, as when the output is piped.")
@click.option("--interval", type=Duration(0.2, 3600), help="How often to refresh. Default: 1s, or more for huge jobs.")
@click.option("--json", "as_json", is_flag=True, help=f"Print it once as JSON, as {ROUTE} does.")
@setting_flags(["dir", "token"])
def top(job: str | None, once: bool, interval: float | None, as_json: bool, **flags: object) -> None:
    """Show a live job at a glance, until you press q.

    JOB is a run id or an address. Without it, the job that you are running on this machine. A run that has ended
    is shown once, as it was last saved. Exits with 0 if all is well, 1 on a finding, 2 if it cannot tell.

    \b
    Examples:
      distobs top
      distobs top node-0:26000 --once
    """
    from distobs.cli import records, subjects, terminal, top_screen
    from distobs.cli.live_jobs import find_job
    from distobs.model.overview import Overview
    from distobs.runs import store

    settings = resolve(flags)
    if folder := records.bundles_without_record(job, settings):
        seen = _as_saved(subjects.from_bundles_alone(folder), folder / store.FILE_NAME)
    elif record := job and records.unless_live(job, settings):
        seen = _as_saved(subjects.from_saved_run(record, settings), record)
    else:
        live = find_job(job, settings)
        seen = _LastSeen(live.read(ROUTE, Overview), f"at {live.url}")
        if terminal.is_terminal() and not once and not as_json:
            seen = _follow(live, seen, interval or max(1.0, seen.overview.diagnosis.world_size / 2048))
    overview, source, silent_for = seen
    if as_json:
        terminal.show_json(overview)
    else:
        terminal.show(top_screen.lines(overview, source, silent_for))
    status = terminal.exit_status(overview.diagnosis)
    sys.exit(2 if status == 0 and silent_for is not None and not top_screen.has_ended(overview) else status)


def _as_saved(subject: Subject, record: Path) -> _LastSeen:
    from distobs.aggregator.overview import overview
    from distobs.cli import records
    from distobs.model.overview import Caveat, Overview
    from distobs.runs.reporting import report_of

    if subject.snapshot:
        shown = overview(subject.diagnosis, subject.snapshot)
        shown.step_age = None  # it would count from the bundle's moment
    else:
        found = records.read(record)
        report = report_of(found.record, found.now)
        shown = Overview(diagnosis=subject.diagnosis, uptime=report.wall_seconds, steps=(report.steps, report.steps))
    shown.caveats = [Caveat("stale", note) for note in subject.notes]
    return _LastSeen(shown, subject.source)


def _follow(job: LiveJob, seen: _LastSeen, interval: float) -> _LastSeen:
    """Redraws the screen until the user quits."""
    from rich.live import Live
    from rich.text import Text

    from distobs.cli import terminal, top_screen
    from distobs.cli.live_jobs import moved

    console = terminal.console()
    heard = time.monotonic()
    with (
        contextlib.suppress(KeyboardInterrupt),
        _single_keys() as keyboard,
        Live(console=console, screen=True, auto_refresh=False) as screen,
    ):
        while True:
            lines = top_screen.lines(seen.overview, seen.source, seen.silent_for, console.height - 1)
            screen.update(Text("\n").join([*lines, Text("q quits", "dim")]), refresh=True)
            if select.select(keyboard, [], [], interval)[0] and os.read(keyboard[0], 1) in (b"q", b"Q", b""):
                break
            try:
                job.timeout = ANSWER_SECONDS
                seen = _LastSeen(job.read(ROUTE, type(seen.overview)), f"at {job.url}")
                heard = time.monotonic()
            except CannotTell:
                seen = seen._replace(silent_for=time.monotonic() - heard)
                job = moved(job)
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
