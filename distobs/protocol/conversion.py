"""Checks what a rank wrote against its declaration. For readers only: a rank has no msgspec."""

import types
from functools import cache
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, Union, get_args, get_origin, is_typeddict

import msgspec

Shape = TypeVar("Shape")


def convert(raw: object, shape: type[Shape]) -> Shape:
    """Decoded JSON as that shape, without the keys that it does not declare. Raises ValueError."""
    declared: Any = shape
    converted: Shape = msgspec.convert(raw, _for_msgspec(declared))
    return converted


@cache
def _for_msgspec(shape: Any) -> Any:
    """The same type, with msgspec's `Meta` in place of each `Bounds`."""
    origin = get_origin(shape)
    arguments = get_args(shape)
    if origin is Annotated:
        number, bounds = arguments
        return Annotated[number, msgspec.Meta(ge=bounds.least, le=bounds.most)]
    if origin in (list, tuple, dict):
        return origin[tuple(map(_for_msgspec, arguments))]
    if origin in (Union, types.UnionType):
        return Union[tuple(map(_for_msgspec, arguments))]  # noqa: UP007
    if is_typeddict(shape):
        halves = (_some_keys(shape, shape.__required_keys__, True), _some_keys(shape, shape.__optional_keys__, False))
        return types.new_class(shape.__name__, halves)
    if hasattr(shape, "_fields"):
        return NamedTuple(shape.__name__, [(key, _for_msgspec(kind)) for key, kind in shape.__annotations__.items()])
    return shape


def _some_keys(shape: Any, keys: frozenset[str], total: bool) -> Any:
    fields = {key: _for_msgspec(kind) for key, kind in shape.__annotations__.items() if key in keys}
    return TypedDict(shape.__name__, fields, total=total)  # type: ignore[operator]
