"""Reads the script's objects without running any of their code: no property, `__getattr__`, `__iter__` or `__str__`."""

from __future__ import annotations

from collections import UserDict
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_is_subclass = type.__subclasscheck__


def is_a(thing: object, kind: type) -> bool:
    """`isinstance` may ask the object for its `__class__`, and an abstract class asks its subclasses."""
    return _is_subclass(kind, type(thing))


def fields(thing: object) -> dict[str, Any]:
    """Its own `__dict__`, or an empty one."""
    for kind in type(thing).__mro__:
        found = kind.__dict__.get("__dict__")
        if type(found) is GetSetDescriptorType:
            return found.__get__(thing)  # type: ignore[no-any-return]
    return {}


def stored(thing: object, name: str) -> Any:
    """An attribute as it is stored in the object, a slot or the class, or None. A property is not called."""
    value = fields(thing).get(name)
    if value is not None:
        return value
    for kind in type(thing).__mro__:
        value = kind.__dict__.get(name)
        if type(value) is MemberDescriptorType:
            try:
                return value.__get__(thing)
            except AttributeError:
                return None
        if value is not None:
            return value
    return None


def contents(container: Any) -> Any:
    """What a tuple, list, dict or UserDict holds, as a built-in type would iterate it. Nothing for anything else."""
    kind = type(container)
    if kind is list or kind is tuple:
        return container
    if _is_subclass(dict, kind):
        return dict.values(container)
    for base in (tuple, list):
        if _is_subclass(base, kind):
            return base.__iter__(container)
    data = fields(container).get("data") if _is_subclass(UserDict, kind) else None
    return dict.values(data) if is_a(data, dict) else ()  # type: ignore[arg-type]


def entries(mapping: Any) -> dict[Any, Any]:
    """What a dict or a UserDict stores, as a plain dict. Hugging Face's batches are UserDicts."""
    if type(mapping) is dict:
        return mapping
    if is_a(mapping, UserDict):
        data = fields(mapping).get("data")
        return entries(data) if is_a(data, dict) else {}
    return dict(dict.items(mapping)) if is_a(mapping, dict) else {}


def number(value: Any) -> float | None:
    """A float or an int, also one of a subclass such as NumPy's."""
    if is_a(value, float):
        return float.__float__(value)
    return int.__float__(value) if is_a(value, int) else None
