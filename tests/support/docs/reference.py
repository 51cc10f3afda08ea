"""Writes the docs' tables of settings and metrics from their declarations."""

import re
from pathlib import Path

from distobs import config
from distobs.model.catalogue import CATALOGUE

DOCS = Path(__file__).resolve().parents[3] / "docs"


def settings():
    yield "| Variable | Default | Allowed | Meaning |\n|---|---|---|---|"
    for name, setting in config.FIELDS.items():
        default = f"{setting.default:g}" if isinstance(setting.default, float) else setting.default or ""
        yield f"| `{config.variable(name)}` | {default} | {setting.metadata['allowed']} | {setting.metadata['meaning']} |"


def metrics():
    for scope, title in (("rank", "Per rank (label `rank`)"), ("node", "Per node (label `agent`)"), ("job", "Per job")):
        yield f"\n### {title}\n\n| Name | Type | Labels | Meaning |\n|---|---|---|---|"
        for metric in CATALOGUE.values():
            if metric.scope == scope:
                yield f"| `{metric.name}` | {metric.kind} | {', '.join(metric.labels)} | {metric.help} |"


TABLES = {DOCS / "settings.md": settings, DOCS / "metrics.md": metrics}


def updated(page):
    table = "\n".join(TABLES[page]())
    return re.sub(
        r"(?s)(<!-- make docs -->\n).*(<!-- end -->)", lambda marks: f"{marks[1]}{table}\n{marks[2]}", page.read_text()
    )


if __name__ == "__main__":
    for page in TABLES:
        page.write_text(updated(page))
