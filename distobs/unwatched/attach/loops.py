"""The ways out of the loops that ranks are in, from their source."""

from __future__ import annotations

import ast
import contextlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from distobs.host.source_text import MAX_SOURCE_BYTES
from distobs.model.snapshot import Frame

_JUMPS = {ast.Break: "leave", ast.Return: "leave", ast.Continue: "skip", ast.ExceptHandler: "skip"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def jumps(frames: Iterable[Frame]) -> dict[str, list[str]]:
    """See `Observation.jumps`. A `while` can always be left by its condition."""
    found = {}
    for file in {frame.file for frame in frames if frame.loops}:
        for loop in ast.walk(_parse(file)):
            if isinstance(loop, ast.For | ast.While):
                kinds = _kinds(loop)
                found[f"{file}:{loop.lineno}"] = sorted(kinds | {"leave"} if isinstance(loop, ast.While) else kinds)
    return found


def _kinds(loop: ast.AST) -> set[str]:
    """A function that is defined in the loop, such as an optimizer's closure, returns only from itself."""
    nodes = [loop]
    for node in nodes:
        nodes += [each for each in ast.iter_child_nodes(node) if not isinstance(each, _FUNCTIONS)]
    return {_JUMPS[type(node)] for node in nodes if type(node) in _JUMPS}


def _parse(file: str) -> ast.AST:
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if os.path.isfile(file) and os.path.getsize(file) <= MAX_SOURCE_BYTES:
            return ast.parse(Path(file).read_bytes())
    return ast.parse("")
