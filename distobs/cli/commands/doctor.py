"""`distobs doctor`: the verdict on a live job, a saved incident, or a job that never had distobs."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from distobs.cli.errors import CannotTell
from distobs.cli.options import pid_option, resolve, setting_flags
from distobs.cli.page_file import write_page
from distobs.config import Settings
from distobs.model.text import first_few, printable, sentence

if TYPE_CHECKING:
    from distobs.cli.live_jobs import LiveJob
    from distobs.cli.subjects import Subject

_HAS_STDERR = "The last lines of the ranks' stderr are in the bundle, as stderr.txt. --html shows them too."


@click.command()
@click.argument("target", metavar="[TARGET | LOG]", required=False)
@click.argument("more_logs", metavar="[LOG]...", nargs=-1)
@pid_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, as /api/v1/diagnosis does.")
@click.option("--html", type=click.Path(path_type=Path), help="Also write the incident to this file, as one HTML page.")
@click.option("--save", is_flag=True, help="Also save an incident bundle of the live job.")
@setting_flags(["dir", "token"])
def doctor(
    target: str | None,
    more_logs: tuple[str, ...],
    pid: int | None,
    as_json: bool,
    html: Path | None,
    save: bool,
    **flags: object,
) -> None:
    """Say what is wrong with a job.

    TARGET is a run id, a host or address, an incident bundle (also unzipped, gzipped or tarred), a folder or archive
    of bundles (the newest counts) or a folder of torch's flight-recorder dumps. Without it, the job that you are
    running on this machine. A run that has ended and left no bundle is judged by its record.

    LOG is a text log of one job, even one that ran without distobs: a file (also gzipped), a folder, or - for
    standard input.

    Exits with 0 if all is well, 1 on a finding, 2 if it cannot tell.

    \b
    Examples:
      distobs doctor
      distobs doctor --save node-0:26000
      distobs doctor ~/.local/state/distobs --html incident.html
      distobs doctor --pid 4242
      distobs doctor ~/.cache/torch
      distobs doctor slurm-123.out
      kubectl logs -l job-name=train --prefix --tail=-1 | distobs doctor -
    """
    from distobs.cli import subjects, terminal

    settings = resolve(flags)
    subject = subjects.find_subject_or_logs([] if target is None else [target, *more_logs], pid, settings)
    if save and subject.job is None:
        raise CannotTell("--save is for a live job under distobs; --html keeps the evidence of any other")
    if subject.job is not None and (save or html):
        content = subject.job.get("/api/v1/incident")
        if save:
            _save(content, subject.job, subject.diagnosis.run_id, settings, own_folder=flags["dir"] is not None)
        if html:
            subject = subjects.with_evidence(subject, content)
    if as_json:
        terminal.show_json(subject.diagnosis, filter(None, [subject.remark, *subject.notes]))
    else:
        _show(subject)
    if html:
        _write_page(subject, html)
    sys.exit(terminal.exit_status(subject.diagnosis))


def _save(content: bytes, job: LiveJob, run_id: str, settings: Settings, own_folder: bool) -> None:
    from distobs.aggregator.incidents import saving
    from distobs.runs.store import run_folder

    folder = run_folder(settings.state_dir, run_id)
    if job.run_folder and not own_folder:
        folder = Path(job.run_folder)
    try:
        path = saving.save(content, folder, settings.keep_incidents)
    except OSError as error:
        raise CannotTell(f"the bundle cannot be saved in {folder}: {error.strerror}") from None
    click.echo(printable(f"distobs: saved {path}"), err=True)


def _write_page(subject: Subject, path: Path) -> None:
    from distobs.web.views.incident_page import incident_page

    origin = f"{sentence(subject.source)}."
    notes = [subject.remark, *subject.notes]
    write_page(incident_page(subject.diagnosis, subject.snapshot, origin, subject.stderr, subject.command, notes), path)


def _show(subject: Subject) -> None:
    """Prints the verdict unwrapped: it gets searched and pasted, so a path or a command must stay whole."""
    from rich.text import Text

    from distobs.cli import terminal
    from distobs.model.findings import NO_RANK  # it needs msgspec, which `distobs diff` must start without

    lines = []

    def add(text: str = "", style: str = "") -> None:
        lines.append(Text(terminal.one_line(text).rstrip(), style))

    diagnosis = subject.diagnosis
    add(subject.heading or terminal.heading(diagnosis, subject.source, subject.is_past))
    for finding in diagnosis.findings:
        add()
        add(*terminal.headline(finding))
        for text in finding.lines()[1:]:
            add(text)
        if subject.heading and finding.hosts:  # of logs, whose reader has no page to look them up on
            add(f"  {'Host' if len(finding.hosts) == 1 else 'Hosts'}: {first_few(finding.hosts, 8)}")
        for place in finding.where:
            add(f"    rank {'?' if place.rank == NO_RANK else place.rank}  {place.file}:{place.line}  {place.text}")
    if subject.remark:
        add(subject.remark, terminal.STYLES[diagnosis.status])
    elif remark := terminal.remark(diagnosis):
        if diagnosis.findings:
            add()
        add(*remark)
    notes = [*subject.notes, _HAS_STDERR] if subject.stderr else subject.notes
    if subject.job and subject.job.run_id and (diagnosis.state, diagnosis.status) == ("finished", "healthy"):
        notes = [*notes, f"Where its time went: distobs report {shlex.quote(diagnosis.run_id)}"]
    if notes:
        add()
    for note in notes:
        for text in note.splitlines():
            add(text)
    terminal.show(lines)
