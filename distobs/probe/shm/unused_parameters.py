"""The names of the parameters that DDP's error about unused ones gives only by their numbers."""

from __future__ import annotations

import re
import traceback
from typing import Any

from distobs.probe.hooks import passive
from distobs.probe.shm.call_sites import traceback_of

MAX_NAMES = 8
_NUMBERS = re.compile(r"Parameter indices which did not receive grad for rank \d+:((?: \d{1,9})+)")


def names_in(error: BaseException, message: str) -> list[str]:
    """Empty for any other error. Reading a frame's variables keeps them alive, so the error must be fatal."""
    listed = _NUMBERS.search(message)
    frames = [frame for frame, _ in traceback.walk_tb(traceback_of(error))] if listed else []
    if not listed or not frames or not frames[-1].f_code.co_filename.endswith("/torch/nn/parallel/distributed.py"):
        return []
    names = _reduced_parameters(frames[-1].f_locals.get("self"))
    return [names[number][:200] for number in map(int, listed[1].split()[:MAX_NAMES]) if number < len(names)]


def _reduced_parameters(wrapper: Any) -> list[str]:
    """In the order in which DDP numbers them."""
    from distobs.probe.hooks import model_reading  # it needs torch, which a process that exits early may lack

    ignored = passive.fields(wrapper).get("parameters_to_ignore")
    names: dict[int, str] = {}
    with model_reading.unseen():
        for name, parameter in model_reading.named_parameters(model_reading.children(wrapper)["module"]).items():
            if model_reading.requires_grad(parameter) and not (type(ignored) is set and name in ignored):
                names.setdefault(id(parameter), name)
    return list(names.values())
