"""Names the rank, the line and the reason when a distributed PyTorch job goes wrong.

Importing this package loads neither torch nor a server. Its public names are those here, in `distobs.dumper` and in
`distobs.debug`, as docs/api.md lists them. Every other module is private.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distobs.config import SettingError as SettingError
    from distobs.probe.knobs import knob
    from distobs.probe.spans import span
    from distobs.probe.user_metrics import Counter as Counter
    from distobs.probe.user_metrics import Gauge as Gauge
    from distobs.probe.user_metrics import Histogram as Histogram

# The classes are public too, but `from distobs import *` must not replace a script's `collections.Counter`.
__all__ = ["counter", "gauge", "histogram", "knob", "span", "start", "step", "stop"]
__version__ = "0.2.0"

# Bound at their first use. `knob` and `span` are too hot for a wrapper that imports on each call.
_LOADED_ON_USE = {
    "knob": "distobs.probe.knobs",
    "span": "distobs.probe.spans",
    "Counter": "distobs.probe.user_metrics",
    "Gauge": "distobs.probe.user_metrics",
    "Histogram": "distobs.probe.user_metrics",
    "SettingError": "distobs.config",
}


def __getattr__(name: str) -> object:
    if name == "dumper":
        package = importlib.import_module("distobs.dumper")
        package.dumper  # noqa: B018  # reads its variables now, as SGLang's does, and not inside compiled code
        return package
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'distobs' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LOADED_ON_USE[name]), name)
    return globals()[name]


def start(**settings: object) -> None:
    """Watch this process. Call it on every rank, before or after `init_process_group`.

    It waits for nothing, and does nothing if the process is already watched. Arguments are the
    settings' names in lower case. A bad one raises `SettingError`; any later failure is a warning.
    """
    from distobs.probe.session import session

    session.start(settings)


def stop() -> None:
    """Stop watching this process. The node's agent ends once all of its ranks have stopped."""
    from distobs.probe.session import session

    session.stop()


def step() -> None:
    """End a step. After the first call, only this counts steps. Call it from the training thread."""
    from distobs.probe.session import session

    session.step()


def counter(name: str, description: str = "") -> Counter:
    """The counter of that name, exported as `NAME_total`. Any thread may use it."""
    from distobs.probe.user_metrics import Counter, declare

    return declare(Counter, name, description)


def gauge(name: str, description: str = "") -> Gauge:
    """The gauge of that name. Any thread may use it."""
    from distobs.probe.user_metrics import Gauge, declare

    return declare(Gauge, name, description)


def histogram(name: str, description: str = "", buckets: Sequence[float] | None = None) -> Histogram:
    """The histogram of that name; `buckets` are its upper bounds. Any thread may use it."""
    from distobs.probe.user_metrics import Histogram, declare

    return declare(Histogram, name, description, buckets)
