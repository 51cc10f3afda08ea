"""Writes the docs' tables of settings, sources and metrics from their declarations."""

import re
from pathlib import Path

from distobs import config
from distobs.dumper import metrics as dumper_metrics
from distobs.model.catalogue import CATALOGUE, EXTRA
from distobs.probe.sources.loading import import_source, source_metrics
from distobs.source_list import SOURCES

DOCS = Path(__file__).resolve().parents[3] / "docs"
ALL_METRICS = [*CATALOGUE.values(), *source_metrics(), *(metric.declared for metric in dumper_metrics.ALL)]


def settings():
    yield "| Variable | Default | Allowed | Meaning |\n|---|---|---|---|"
    for name, setting in config.FIELDS.items():
        default = f"{setting.default:g}" if isinstance(setting.default, float) else setting.default or ""
        default = "true" if default is True else default
        yield f"| `{config.variable(name)}` | {default} | {setting.metadata['allowed']} | {setting.metadata['meaning']} |"


def sources():
    yield "| Source | Records |\n|---|---|"
    for listed in SOURCES:
        if listed.optional:
            yield f"| `{listed.name}` | {import_source(listed).records} |"


def metrics():
    for scope, title in (("rank", "Per rank (label `rank`)"), ("node", "Per node (label `agent`)"), ("job", "Per job")):
        yield f"\n### {title}\n\n| Name | Type | Labels | Meaning |\n|---|---|---|---|"
        for metric in ALL_METRICS:
            if metric.scope == scope:
                kind = metric.kind + (", extra" if metric.name in EXTRA else "")
                yield f"| `{metric.name}` | {kind} | {', '.join(metric.labels)} | {metric.help} |"


TABLES = {DOCS / "settings.md": (settings, sources), DOCS / "metrics.md": (metrics,)}


def updated(page):
    tables = ("\n".join(table()) for table in TABLES[page])
    marked = r"(?s)(<!-- make docs -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda marks: f"{marks[1]}{next(tables)}\n{marks[2]}", page.read_text())


if __name__ == "__main__":
    for page in TABLES:
        page.write_text(updated(page))
