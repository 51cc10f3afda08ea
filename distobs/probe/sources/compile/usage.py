"""The hooks that report a single event: signposts, Triton builds, insights, export and TorchScript.

Each takes the arguments of torch's hook of the same name, and whatever a later release adds.
"""

from __future__ import annotations

import threading
from time import monotonic
from typing import Any

from distobs.probe import spans
from distobs.probe.shm.metrics import MAX_LABEL_LENGTH, RankMetric
from distobs.probe.sources.compile import series
from distobs.probe.sources.compile.dynamo_messages import short

_exporting = threading.local()


def _label(value: object) -> str:
    return short(value, MAX_LABEL_LENGTH)


def instant(span: str, metric: RankMetric, failed: bool = False, /, **labels: str) -> None:
    metric.add(**labels)
    spans.record(span, monotonic(), 0.0, {f"distobs.{name}": value for name, value in labels.items()}, failed)


def signpost_event(category: object = "", name: object = "", *_: Any, **__: Any) -> None:
    instant("torch.signpost", series.SIGNPOSTS, category=_label(category), event=_label(name))


def add_mlhub_insight(category: object = "", *_: Any, **__: Any) -> None:
    instant("compile.insight", series.INSIGHTS, category=_label(category))


def log_triton_builds(fail: object = None, *_: Any, **__: Any) -> None:
    failed = fail is not None
    instant("compile.triton_build", series.TRITON_BUILDS, failed, outcome="failed" if failed else "ok")


def log_torchscript_usage(api: object = "", *_: Any, **__: Any) -> None:
    instant("torch.jit", series.TORCHSCRIPT, api=_label(api))


def log_trace_structured_event(name: object = "", *_: Any, **__: Any) -> None:
    series.TRACE_RECORDS.add(record=_label(name))


def log_export_usage(*_: Any, **facts: Any) -> None:
    event = str(facts.get("event"))
    if event == "export.enter":
        _exporting.since = monotonic()
    elif event in ("export.time", "export.error.classified", "export.error.unclassified"):
        # Two nested wrappers report each ending. The inner one clears the flags.
        since = getattr(_exporting, "since", None)
        _exporting.since = None
        if since is not None or facts.get("flags") is not None:
            seconds = facts.get("metrics") or (monotonic() - since if since is not None else 0.0)
            _exported("export", seconds, None if event == "export.time" else facts.get("type", "unknown"))
    else:
        instant("torch.export.event", series.EXPORT_EVENTS, event=_label(event))


def log_draft_export_usage(*_: Any, **facts: Any) -> None:
    _exported(
        "draft_export", facts.get("export_time") or 0.0, facts.get("type", "unknown") if facts.get("error") else None
    )


def _exported(api: str, seconds: float, error: object) -> None:
    seconds = max(0.0, seconds)
    failed = error is not None
    series.EXPORTS.add(api=api, outcome="failed" if failed else "ok")
    series.EXPORT_SECONDS.add(seconds, api=api)
    attributes = {"error.type": _label(str(error).rpartition(".")[2])} if failed else None
    spans.record(f"torch.{api}", monotonic() - seconds, seconds, attributes, failed)


HOOKS = (
    signpost_event, add_mlhub_insight, log_triton_builds, log_torchscript_usage, log_trace_structured_event,
    log_export_usage, log_draft_export_usage,
)  # fmt: skip
