"""`distobs report`: where a run's time went, and what has changed since another run."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from distobs.cli.options import resolve, setting_flags

_EXIT_STATUS = {"slower": 1, "unknown": 2}


@click.command()
@click.argument("target", metavar="[RUN]", required=False)
@click.option("--against", metavar="RUN", help="Also compare with this earlier run.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, as /api/v1/report does.")
@click.option("--html", type=click.Path(path_type=Path), help="Also write the report to this file, as one HTML page.")
@setting_flags(["dir", "token"])
def report(target: str | None, against: str | None, as_json: bool, html: Path | None, **flags: object) -> None:
    """Say where a run's time went, and what would make it faster.

    RUN is a run id, a host or address, a run's folder or its run.json, a folder of runs (the newest counts) or an
    incident bundle. Without it, the job that you are running on this machine, or else the newest run.

    Exits with 0, or 2 if it cannot tell. With --against, 1 means that RUN is slower beyond the noise.

    \b
    Examples:
      distobs report
      distobs report brave-otter-4821 --html report.html
      distobs report --against baseline/run.json
    """
    import msgspec

    from distobs.cli import page_file, records, report_text, terminal
    from distobs.runs.comparison import compare, comparison_lines
    from distobs.runs.reporting import report_of

    settings = resolve(flags)
    found = records.find_record(target, settings)
    shown = report_of(found.record, found.now)
    comparison = None
    if against is not None:
        earlier = records.find_record(against, settings)
        comparison = compare(shown, report_of(earlier.record, earlier.now))
        if (earlier.record.run_id, earlier.record.started) == (shown.run_id, shown.started):
            click.echo("distobs: warning: this compares a run with itself", err=True)
    if as_json:
        terminal.show_json(msgspec.to_builtins(shown) | msgspec.to_builtins(comparison or {}))
    else:
        compared = comparison_lines(comparison) if comparison else []
        terminal.show(report_text.lines(shown, found.record.findings, found.source, compared))
    if html:
        from distobs.web.views.report_page import report_page

        page_file.write_page(report_page(found.record, shown, comparison), html)
    sys.exit(_EXIT_STATUS.get(comparison.verdict, 0) if comparison else 0)
