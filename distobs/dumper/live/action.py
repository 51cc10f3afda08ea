"""The control action that captures modules of a running job. Its other half is `aggregator/control/captures.py`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from distobs.dumper.live.capture import Capture
from distobs.dumper.live.module_names import matches, named_modules, nearest
from distobs.dumper.live.status import KEPT_CAPTURES, board
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.protocol import capture_limits

_DEFAULT_DIRECTORY = "/tmp/dumper"
_captures: dict[str, Capture] = {}


def directory() -> Path:
    """From the environment alone, which no request can change."""
    for prefix in ("DISTOBS_DUMPER_", "DUMPER_", "SGLANG_DUMPER_"):
        if text := os.environ.get(f"{prefix}DIR", "").strip():
            return Path(os.path.abspath(os.path.expanduser(text)))
    anothers = os.path.exists(_DEFAULT_DIRECTORY) and not os.access(_DEFAULT_DIRECTORY, os.W_OK)
    return Path(f"{_DEFAULT_DIRECTORY}-{os.geteuid()}" if anothers else _DEFAULT_DIRECTORY)


def answer(patterns: list[str]) -> list[dict[str, Any]] | None:
    """What each pattern matches in this rank. None if no model has been called."""
    if not (modules := named_modules()):
        return None
    answers = []
    for pattern in patterns:
        found = [each for each in modules if matches(pattern, each.name)]
        compiled = sum(each.compiled for each in found)
        # Every module inside a compiled one is compiled too, so the last name above them is where to listen.
        outer = [each.name for each in modules if not each.compiled] if compiled else []
        above = [name for name in outer if name == "root" or any(e.name.startswith(f"{name}.") for e in found[:1])]
        hints = above[-1:] if found else nearest(pattern, [each.name for each in modules])
        answers.append({"plain": len(found) - compiled, "compiled": compiled, "hints": hints})
    return answers


def check(wish: dict[str, Any]) -> None:
    capture_limits.check(wish)
    if wish["cancel"]:
        return
    folder = directory() / wish["name"]
    if wish["name"] in _captures or os.path.lexists(folder):
        raise ValueError(f"{folder} is taken; choose another name")
    existing = next(parent for parent in folder.parents if os.path.exists(parent))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ValueError(f"the job cannot write to {existing}; it takes its dump directory from DISTOBS_DUMPER_DIR")
    untouched = not clock.steps and not forwards.knows_a_model
    if wish["at"] is not None and wish["at"] <= clock.steps + 1 and not untouched:
        raise ValueError(f"step {wish['at']} is not ahead of the job, which is in step {clock.steps + 1}")


def run(wish: dict[str, Any]) -> None:
    """A cancellation may overtake its capture, which then finds its name taken and does nothing."""
    busy = any(each.state in ("waiting", "capturing") for each in list(_captures.values()))
    fresh = Capture(wish, directory() / wish["name"])
    capture = _captures.setdefault(wish["name"], fresh)
    if capture is fresh:
        board.captures.append(capture.status)
    if wish["cancel"]:
        capture.finish("cancelled")
    elif capture is fresh and busy:
        capture.finish("failed", "another capture was running")
    elif capture is fresh:
        capture.arm()
    for old in list(_captures)[: -10 * KEPT_CAPTURES]:
        _captures.pop(old, None)
    board.refresh()
