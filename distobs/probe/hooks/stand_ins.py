"""Takes the place of one of the interpreter's functions, such as `sys.exit`, and passes for it."""

from __future__ import annotations

import copyreg
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any

Listener = Callable[[FrameType | None, tuple[Any, ...]], None]  # given the caller's frame and the arguments
_by_original: dict[int, _StandIn] = {}


class _StandIn:
    """No function, since a function that is kept on a class becomes a method, and a built-in one does not."""

    __slots__ = ("__dict__", "__weakref__", "_listener", "_original")  # `functools.wraps` copies the dict

    def __init__(self, original: Any, listener: Listener) -> None:
        self._original = original
        self._listener = listener
        if type(original) is BuiltinFunctionType:
            self.__module__ = original.__module__
            self.__doc__ = original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._listener(sys._getframe().f_back, (*args, *kwargs.values()))
        return self._original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._original.__name__ if id(self._original) in _by_original else _pickled_as(self._original)


def _pickled_as(thing: object) -> tuple[Any, ...]:
    return operator.getitem, ((thing,), 0)


def _reduce_built_in(function: Any) -> Any:
    """The script may have imported the original earlier. pickle would refuse it, as no longer the one of its name."""
    return _pickled_as(_by_original[id(function)]) if id(function) in _by_original else function.__reduce__()


def listen(listener: Listener, *places: tuple[object, str]) -> None:
    """Call `listener` before the function in the first place. The other places that hold it stay the same as that."""
    original = getattr(*places[0])
    stand_in = _StandIn(original, listener)
    if type(original) is BuiltinFunctionType and any(module is original.__self__ for module, _ in places):
        _by_original[id(original)] = stand_in
        copyreg.pickle(BuiltinFunctionType, _reduce_built_in)
    for module, name in places:
        if getattr(module, name) is original:
            setattr(module, name, stand_in)
