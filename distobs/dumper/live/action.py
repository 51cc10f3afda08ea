"""The control action that captures modules of a running job. Its other half is `aggregator/control/captures.py`."""

from __future__ import annotations

import os
from pathlib import Path

from distobs.config import DumperConfig
from distobs.dumper import settings
from distobs.dumper.live.capture import Capture
from distobs.dumper.live.module_names import ROOT, matches, named_modules, nearest
from distobs.dumper.live.status import KEPT_CAPTURES, dumper_slot
from distobs.probe.sources.steps.clock import clock
from distobs.probe.sources.steps.forward import forwards
from distobs.protocol import capture_limits
from distobs.protocol.control import CaptureRequest, PatternMatches

_captures: dict[str, Capture] = {}


def directory() -> Path:
    """From the environment alone, which no request can change."""
    if text := settings.texts(os.environ, ["dir"]).get("dir"):
        return Path(os.path.abspath(os.path.expanduser(text)))
    anothers = os.path.exists(DumperConfig.dir) and not os.access(DumperConfig.dir, os.W_OK)
    return Path(f"{DumperConfig.dir}-{os.geteuid()}" if anothers else DumperConfig.dir)


def answer(patterns: list[str]) -> list[PatternMatches] | None:
    """What each pattern matches in this rank. None if no model has been called."""
    modules = named_modules()
    answers = []
    for pattern in patterns:
        found = [each for each in modules if matches(pattern, each.name)]
        compiled = len([each for each in found if each.compiled])
        hints = [] if found else nearest(pattern, [each.name for each in modules])
        if compiled:
            # Every module inside a compiled one is compiled too, so the last name above them is where to listen.
            outer = [each.name for each in modules if not each.compiled]
            hints = [name for name in outer if name == ROOT or found[0].name.startswith(f"{name}.")][-1:]
        answers.append(PatternMatches(plain=len(found) - compiled, compiled=compiled, hints=hints))
    return answers if modules else None


def check(request: CaptureRequest) -> None:
    capture_limits.check(request)
    if request["cancel"]:
        return
    folder = directory() / request["name"]
    if request["name"] in _captures or os.path.lexists(folder):
        raise ValueError(f"{folder} is taken; choose another name")
    existing = next(parent for parent in folder.parents if os.path.exists(parent))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ValueError(f"the job cannot write to {existing}; it takes its dump directory from DISTOBS_DUMPER_DIR")
    untouched = not clock.steps and not forwards.knows_a_model
    if request["at"] is not None and request["at"] <= clock.steps + 1 and not untouched:
        raise ValueError(f"step {request['at']} is not ahead of the job, which is in step {clock.steps + 1}")


def run(request: CaptureRequest) -> None:
    """A cancellation may overtake its capture, which then finds its name taken and does nothing."""
    busy = any(each.state in ("waiting", "capturing") for each in list(_captures.values()))
    fresh = Capture(request, directory() / request["name"])
    capture = _captures.setdefault(request["name"], fresh)
    if capture is fresh:
        dumper_slot.captures.append(capture.status)
    if request["cancel"]:
        capture.finish("cancelled")
    elif capture is fresh and busy:
        capture.finish("failed", "another capture was running")
    elif capture is fresh:
        capture.arm()
    for old in list(_captures)[: -10 * KEPT_CAPTURES]:
        _captures.pop(old, None)
    dumper_slot.refresh()
