"""What scripts hand to the dumper: lazy values, objects with fields, tags, and tensors inside other things."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from distobs.probe.hooks import interrupts, passive

MAX_DEPTH = 6
MAX_TENSORS = 256
MAX_VISITED = 4096

ATOMS = frozenset({type(None), bool, int, float, str})
# Not every callable: calling a module or a class that is being dumped would change the job.
LAZY = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)


def tensors_in(value: object, passively: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in tuples, lists, dicts, dataclasses and model outputs, each with a suffix such as ".0.logits".

    `passively` is for what the script has not handed over itself: none of its code may then run.
    """
    visited = itertools.islice(_walk("", value, MAX_DEPTH, _stored_items if passively else _items), MAX_VISITED)
    tensors = ((path, item) for path, item in visited if passive.is_a(item, torch.Tensor))
    return itertools.islice(tensors, MAX_TENSORS)


def _walk(path: str, value: Any, depth: int, items: Callable[[Any], Any]) -> Iterator[tuple[str, Any]]:
    yield path, value
    if depth:
        for key, item in items(value):
            yield from _walk(f"{path}.{key}", item, depth - 1, items)


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return ()


def _stored_items(value: Any) -> Iterable[tuple[Any, Any]]:
    if entries := passive.entries(value):
        return [(key if type(key) in ATOMS else at, item) for at, (key, item) in enumerate(entries.items())]
    if names := passive.stored(value, "__dataclass_fields__"):
        return [(name, passive.stored(value, name)) for name in names]
    return enumerate(passive.contents(value))


def fields_of(data: object) -> dict[Any, object]:
    """A mapping's items, or an object's attributes that are data."""
    if isinstance(data, Mapping):
        return dict(data)
    found: dict[Any, object] = {}
    for name in dir(data):
        if not name.startswith("__"):
            with interrupts.suppress(Exception):  # a property that cannot be read now
                found[name] = getattr(data, name)
    return {name: value for name, value in found.items() if not callable(value)}


def plain(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A copy of a tag that `weights_only` loads: numbers, text and containers as they are, the rest as text."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if depth and kind in (list, tuple):
        return kind(plain(item, depth - 1) for item in value)
    if depth and kind is dict:
        return {plain(key, 0): plain(item, depth - 1) for key, item in value.items()}
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0 and type(value.item()) in ATOMS:
        return value.item()
    return str.__str__(str(value))
