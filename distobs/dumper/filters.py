"""Which dumps to keep: a regular expression over the tags' text, or an expression that is never given to `eval`."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from distobs.config import SettingError
from distobs.model.dump_format import Tags

MAX_LENGTH = 4000
MAX_DEPTH = 32
# A warning is raised if the script has turned warnings into errors.
_BAD_PATTERN = (re.error, ValueError, RecursionError, OverflowError, Warning)

Term = Callable[[Tags], Any]


def _unless_missing(function: Callable[..., Any], otherwise: object = None) -> Callable[..., Any]:
    """A missing tag is None, and `layer_id < 3` must then be false rather than an error."""
    return lambda *values: otherwise if any(value is None for value in values) else function(*values)


def _of_numbers(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(left: object, right: object) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError("arithmetic takes numbers")  # repeating or formatting text could fill the memory
        return function(left, right)

    return _unless_missing(apply)


_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.Lt: _unless_missing(operator.lt, False), ast.LtE: _unless_missing(operator.le, False),
    ast.Gt: _unless_missing(operator.gt, False), ast.GtE: _unless_missing(operator.ge, False),
    ast.In: lambda item, items: _contains(items, item), ast.NotIn: lambda item, items: not _contains(items, item),
}  # fmt: skip
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _of_numbers(operator.add), ast.Sub: _of_numbers(operator.sub), ast.Mult: _of_numbers(operator.mul),
    ast.Div: _of_numbers(operator.truediv), ast.FloorDiv: _of_numbers(operator.floordiv),
    ast.Mod: _of_numbers(operator.mod), ast.Not: operator.not_, ast.USub: _unless_missing(operator.neg),
}  # fmt: skip
_FUNCTIONS = {"search": re.search, "match": re.match}
_METHODS = ("startswith", "endswith", "lower", "upper", "split", "count", "find")


def _contains(items: Any, item: object) -> bool:
    return items is not None and not (item is None and isinstance(items, str)) and item in items


class Filter:
    """A parsed filter. A text that could be either kind, such as one word, is the kind that its layout takes."""

    def __init__(self, text: str, older: bool) -> None:
        if len(text) > MAX_LENGTH:
            raise SettingError(f"the dumper's filter is longer than {MAX_LENGTH} characters")
        self.text = text
        self.accepts: Term
        if older and not _reads_as_code(text):
            self.accepts = _pattern(text)
            return
        try:
            self.accepts = _term(ast.parse(text.strip(), mode="eval").body, MAX_DEPTH)
        except (SyntaxError, MemoryError, *_BAD_PATTERN) as error:
            # A script for the older version may set its pattern before it uses any of the older names.
            if not older and _reads_as_code(text):
                cause = getattr(error, "msg", error)
                raise SettingError(f"the dumper's filter {text[:80]!r} is not valid: {cause}") from None
            self.accepts = _pattern(text)


def _reads_as_code(text: str) -> bool:
    return bool(re.search(r"""[\s'"]|==|(?<![?<])!=|(?<![?P])<|>=|\.__|\w\([\w,]*\)|\*\*""", text))


def _pattern(text: str) -> Term:
    try:
        pattern = re.compile(text)
    except _BAD_PATTERN as error:
        raise SettingError(f"the dumper's filter {text[:80]!r} is not a valid regular expression: {error}") from None
    return lambda tags: pattern.search("___".join(f"{key}={value}" for key, value in tags.items()))


def _term(node: ast.expr, depth: int) -> Term:
    if not depth:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")

    def terms(*nodes: ast.expr | None) -> list[Term]:
        return [_term(child or ast.Constant(None), depth - 1) for child in nodes]

    def applied(function: Callable[..., Any], *nodes: ast.expr | None) -> Term:
        arguments = terms(*nodes)
        return lambda tags: function(*[argument(tags) for argument in arguments])

    match node:
        case ast.Constant(value):
            return lambda tags: value
        case ast.Name(name):
            return lambda tags: tags.get(name)
        case ast.Tuple(items) | ast.Set(items):
            return applied(lambda *values: values, *items)
        case ast.List(items):
            return applied(lambda *values: list(values), *items)
        case ast.BoolOp(op, values):
            return _first(terms(*values), that_is=isinstance(op, ast.Or))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], left, right)
        case ast.Compare(left, ops, others):
            tests = [_COMPARISONS[type(op)] for op in ops]
            return applied(lambda *v: all(test(v[i], v[i + 1]) for i, test in enumerate(tests)), left, *others)
        case ast.IfExp(test, body, orelse):
            condition, then, otherwise = terms(test, body, orelse)
            return lambda tags: then(tags) if condition(tags) else otherwise(tags)
        case ast.Subscript(value, index):
            return applied(_unless_missing(operator.getitem), value, index)
        case ast.Slice(lower, upper, step):
            return applied(slice, lower, upper, step)
        case ast.Call(ast.Name(name), [ast.Constant(str(pattern)), subject], []) if name in _FUNCTIONS:
            compiled = re.compile(pattern)
            return applied(_unless_missing(lambda text: _FUNCTIONS[name](compiled, str(text))), subject)
        case ast.Call(ast.Attribute(subject, name), arguments, []) if name in _METHODS:
            return applied(_unless_missing(getattr(str, name)), subject, *arguments)
    raise ValueError(
        f"{ast.unparse(node)[:80]} is not allowed. A filter may use tags, constants, comparisons, and, or, not, "
        f"arithmetic, indexing, search('pattern', tag), match('pattern', tag) and the methods {', '.join(_METHODS)}"
    )


def _first(terms: list[Term], that_is: bool) -> Term:
    def evaluate(tags: Tags) -> Any:
        for term in terms:
            value = term(tags)
            if bool(value) is that_is:
                break
        return value

    return evaluate
