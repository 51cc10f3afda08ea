"""Imports the listed sources by name, so that one that cannot be imported fails alone, and turns them on."""

from __future__ import annotations

import importlib

from distobs.model.catalogue import Metric
from distobs.probe.hooks import interrupts, torch_requirements
from distobs.probe.sources.base import Source
from distobs.source_list import SOURCES, ListedSource


def import_source(listed: ListedSource) -> Source:
    module = importlib.import_module(f"distobs.probe.sources.{listed.module}")
    for value in vars(module).values():
        if isinstance(value, Source) and value.name == listed.name:
            return value
    raise LookupError(f"{module.__name__} makes no source named {listed.name}")


def load(listed: ListedSource) -> Source:
    """The source, or a failed one in its place."""
    try:
        return import_source(listed)
    except Exception as error:
        stand_in = Source()
        stand_in.name = listed.name
        stand_in.fail(error)
        return stand_in


def _needing(path: str) -> list[str]:
    names = []
    for listed in SOURCES:
        with interrupts.suppress(Exception):  # one that cannot be imported has a warning of its own
            if path in import_source(listed).needs:
                names.append(listed.name)
    return names


def turn_on(source: Source) -> None:
    """If torch lacks what it needs, one warning names all sources that need the same."""
    try:
        missing = None if source.installed or source.failed else torch_requirements.first_missing(source.needs)
        if missing:
            source.turn_off(missing, torch_requirements.explain(missing, _needing(missing)))
        source.turn_on()
    except Exception as error:
        source.fail(error)


def source_metrics() -> list[Metric]:
    """Those of all sources, for the docs and the dashboards. This imports torch."""
    return [metric.declared for listed in SOURCES for metric in import_source(listed).metrics]
