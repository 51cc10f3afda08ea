"""A run's report as one HTML file, to send to the team. It has no script, and no link that leaves it."""

from __future__ import annotations

import shlex

from distobs.model.runs.comparison import Comparison
from distobs.model.runs.record import RunRecord
from distobs.model.runs.report import Report
from distobs.runs import wording
from distobs.web import rendering
from distobs.web.views.run_plots import plots_of

_TONES = {"finished": "healthy", "failed": "critical", "lost": "critical", "slower": "critical", "faster": "healthy"}


def report_values(record: RunRecord, report: Report, comparison: Comparison | None = None) -> dict[str, object]:
    """What report.html shows, for the live page too."""
    return {
        "report": report,
        "record": record,
        "comparison": comparison,
        "history": plots_of(record, report.wall_seconds),
        "command": shlex.join(report.command),
        "say": wording,
        "tone": lambda word: _TONES.get(word, "unknown"),
    }


def report_page(record: RunRecord, report: Report, comparison: Comparison | None = None) -> str:
    template = rendering.own_templates().get_template("report.html")
    return template.render(report_values(record, report, comparison), is_file=True)
