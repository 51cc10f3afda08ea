"""`distobs runs`: the runs under DISTOBS_DIR, or the hosts that were their culprits."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from distobs.cli.errors import CannotTell
from distobs.cli.options import resolve, setting_flags
from distobs.model.text import first_few, plural, printable

if TYPE_CHECKING:
    from distobs.runs.listing import BlamedHost, RunSummary

MOST_ALIGNED = 40  # characters; a longer cell shifts its own row, and not every other


@click.command()
@click.option("--by-host", is_flag=True, help="Show which hosts findings have blamed, how often and for what.")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@setting_flags(["dir"])
def runs(by_host: bool, as_json: bool, **flags: object) -> None:
    """List the recorded runs, live and ended, the newest first.

    A record that cannot be read is named on stderr. Exits with 0, or 2 if the folder cannot be read.

    \b
    Examples:
      distobs runs | head
      distobs runs --by-host --dir /shared/distobs
    """
    import msgspec

    from distobs.runs import listing

    root = Path(resolve(flags).state_dir)
    unread: list[listing.UnreadRecord] = []
    try:
        # Nobody has made the usual folder before the first run, whereas one that is asked for may be mistyped.
        records = listing.records_under(root, unread) if flags["dir"] or root.exists() else iter(())
        hosts = listing.blamed_hosts(record for _, record in records) if by_host else []
        listed = [] if by_host else listing.list_runs(records, time.time())
    except OSError as error:
        raise CannotTell(f"{root} cannot be read: {error.strerror}") from None
    if as_json:
        document = {"hosts": hosts} if by_host else {"runs": listed}
        click.echo(msgspec.json.format(msgspec.json.encode({**document, "unreadable": unread})))
    elif hosts or listed:
        _show(_table(_host_rows(hosts), {2}) if by_host else _table(_run_rows(listed), {3, 4, 5, 6}))
    else:
        _show([printable(f"No {'host was a culprit in a run' if by_host else 'run is recorded'} under {root}.")])
    for each in unread:
        click.echo(f"distobs: warning: {each.problem}", err=True)


def _show(lines: list[str]) -> None:
    click.echo("\n".join(lines).encode(sys.stdout.encoding or "utf-8", errors="replace"))


def _run_rows(listed: list[RunSummary]) -> list[list[str]]:
    from distobs.runs import wording

    rows = [["RUN", "STATE", "BEGAN", "RANKS", "TIME", "STEPS", "GOODPUT", "FINDING OR BOTTLENECK"]]
    for run in listed:
        more = f" and {run.finding_count - 1} more" if run.finding_count > 1 else ""
        remarks = [f"{run.finding}{more}"] if run.finding else []
        if run.bottleneck:
            remarks.append(f"{wording.label(run.bottleneck)} {wording.percent(run.bottleneck_share or 0)}")
        rows.append(
            [
                run.run_id,
                run.state,
                wording.date(run.started),
                f"{run.world_size:,}",
                wording.span(run.wall_seconds),
                f"{run.steps:,}",
                "-" if run.goodput is None else wording.percent(run.goodput),
                "; ".join(remarks),
            ]
        )
    return rows


def _host_rows(hosts: list[BlamedHost]) -> list[list[str]]:
    from distobs.runs import wording

    rows = [["HOST", "CULPRIT IN", "TIMES", "LAST IN", "BEGAN", "OF WHAT"]]
    for host in hosts:
        what = [f"{each.kind}{f' ({each.cause})' if each.cause else ''} x{each.times}" for each in host.findings]
        share = f"{host.culprit_in} of {plural(host.runs, 'run')}"
        began = wording.date(host.last_started)
        rows.append([host.host, share, str(host.times), host.last_run_id, began, first_few(what, 4)])
    return rows


def _table(rows: list[list[str]], numeric: set[int]) -> list[str]:
    rows = [[cell if cell.isprintable() else repr(cell)[1:-1] for cell in row] for row in rows]
    widths = [min(MOST_ALIGNED, max(map(len, column))) for column in zip(*rows, strict=True)]
    template = "  ".join(f"{{:{'>' if at in numeric else '<'}{width}}}" for at, width in enumerate(widths))
    return [template.format(*row).rstrip() for row in rows]
