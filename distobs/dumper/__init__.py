"""The tensor dumper. It runs inside a rank: the script's threads copy values, and one background thread writes them.

`from distobs import dumper` gives this package, so it answers for the object of the same name. That object is made
at its first use, since `tensor_diff` imports from here too and must start nothing.
"""

from __future__ import annotations

import importlib
from typing import Any

_LOADED_ON_USE = {
    "Dumper": "distobs.dumper.script_dumper",  # which warns of misspelt variables
    "DumperConfig": "distobs.config",
    "get_tensor_info": "distobs.dumper.sglang.console",
    "get_truncated_value": "distobs.dumper.sglang.console",
}
_METHODS = (
    "apply_source_patches capture_output check_configuration close configure configure_default ctx dump dump_dict "
    "dump_model flush get_state on_forward_pass_start record register_non_intrusive_dumper reset set_ctx status step"
).split()


def __getattr__(name: str) -> Any:
    if name in ("dumper", "may_enable", "_config", *_METHODS):
        if "dumper" not in globals():
            made = importlib.import_module("distobs.dumper.script_dumper").dumper
            globals().update({method: getattr(made, method) for method in _METHODS}, dumper=made)
        return globals()[name] if name in globals() else getattr(globals()["dumper"], name)
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'distobs.dumper' has no attribute {name!r}")
    return getattr(importlib.import_module(_LOADED_ON_USE[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LOADED_ON_USE, *_METHODS, "dumper", "may_enable"})
