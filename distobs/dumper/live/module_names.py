"""Names the modules of the running model as its author would, and matches patterns against those names."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from distobs.probe.hooks import model_reading, passive
from distobs.probe.sources.steps.forward import forwards, layers_with_parameters

ROOT = "root"
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_MOST_COMPARED = 500


class NamedModule(NamedTuple):
    name: str
    module: nn.Module
    compiled: bool  # it is inside a compiled module, so Python never calls it


def named_modules() -> list[NamedModule]:
    """The model's modules, then those of other networks that the script calls, under their class's name."""
    roots = [pair for pair in forwards.called_modules() if layers_with_parameters(pair[0])]
    inner = {id(layer) for root, _ in roots for layer in model_reading.layers(root).values() if layer is not root}
    found: list[NamedModule] = []
    seen: set[int] = set()
    classes: Counter[str] = Counter()
    for root, _ in sorted(roots, key=lambda pair: not pair[1]):
        if id(root) in inner:
            continue
        prefix = ""
        if found:
            kind = type(_with_wrapped(root)[-1]).__name__
            classes[kind] += 1
            prefix = kind if classes[kind] == 1 else f"{kind}_{classes[kind]}"
        found += _walk(root, prefix, False, seen)
    return found


def _with_wrapped(module: nn.Module) -> list[nn.Module]:
    """The module, then what it wraps, and so on."""
    children = model_reading.children(module)
    # DDP, and wrappers that imitate it.
    only_module = list(children) == ["module"] and not model_reading.own_parameters(module)
    inner = next((child for key, child in children.items() if key in _WRAPPED or only_module), None)
    return [module] if inner is None else [module, *_with_wrapped(inner)]


def _walk(module: nn.Module, name: str, compiled: bool, seen: set[int]) -> Iterator[NamedModule]:
    """A wrapper stands for what it wraps."""
    if id(module) in seen:
        return
    yield NamedModule(name or ROOT, module, compiled)
    layers = _with_wrapped(module)
    seen.update(map(id, layers))
    for layer in layers:
        if "_orig_mod" in model_reading.children(layer) or passive.stored(layer, "_compiled_call_impl") is not None:
            compiled = True
    for key, child in model_reading.children(layers[-1]).items():
        yield from _walk(child, f"{name}.{key}" if name else key, compiled, seen)


def parameters_of(named: NamedModule) -> Iterator[tuple[str, nn.Parameter]]:
    for key, parameter in model_reading.named_parameters(_with_wrapped(named.module)[-1]).items():
        parts = [part for part in key.split(".") if part not in _WRAPPED]
        yield ".".join(parts if named.name == ROOT else [named.name, *parts]), parameter


def matches(pattern: str, name: str) -> bool:
    """Against the name's last parts. `*` stays within one part, and `**` stands for any number of them."""
    wanted = [part for part in pattern.split(".") if part not in _WRAPPED]
    parts = name.split(".")
    if wanted[:1] == ["module"] and "module" not in parts:
        wanted = wanted[1:]
    ends = set(range(len(parts)))
    for each in wanted or [ROOT]:
        if each == "**":
            ends = set(range(min(ends, default=len(parts) + 1), len(parts) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(parts) and fnmatchcase(parts[end], each)}
    return len(parts) in ends


def nearest(pattern: str, names: list[str]) -> list[str]:
    """As patterns, so that one layer's modules do not crowd out the rest."""
    general = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names))[:_MOST_COMPARED]
    general = [name for name in general if name != "*"] + [name for name in names if name.isdigit()][:5]
    depth = pattern.count(".") + 1

    def likeness(name: str) -> float:
        return difflib.SequenceMatcher(None, pattern, ".".join(name.split(".")[-depth:])).ratio()

    return sorted(general, key=likeness, reverse=True)[:5]
