"""Adds to a frame what its source file shows: the line's text, and the loops and conditions around it.

Nothing here blocks. The job may hang on the file system that holds its code, so files are read on threads, and a
frame is bare until its file has been read. It stays bare if the file has changed since the process started.
"""

from __future__ import annotations

import ast
import asyncio
import math
import os
import re
import stat
import threading
import time
import tokenize
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar

from distobs.host.log import tolerating
from distobs.model.frames.origin import MACHINERY, origin
from distobs.model.masking.secrets import mask_text
from distobs.model.snapshot import Frame, Frames

MAX_SOURCE_BYTES = 1 << 20
MAX_LINE_LENGTH = 200
MAX_FILES_KEPT = 256
MAX_READS_AT_ONCE = 64
STUCK_SECONDS = 1.0  # nobody waits any longer for a file system that has not answered for so long
_CLOCK_TICKS_SECONDS = 0.05  # a process's start is known only to a tick, and Python takes longer than this to start
_POLL_SECONDS = 0.005
_ABOUT_RANK = re.compile(r"rank|is_(main|master|chief|root)|master_process|is_\w*zero", re.I)
Built = TypeVar("Built")


class Runner(Protocol):
    """The process that the frames are of."""

    folder: str  # its working directory, for files with relative names
    started_at: float  # on the monotonic clock, as every time here


class _Block(NamedTuple):
    first: int
    last: int
    kind: str  # `loop`, `function` or a condition on the rank


@dataclass
class _SourceText:
    """One reading of a file. A thread fills it; once that has published it, the event loop adds the frames."""

    read_at: float
    changed_at: float = math.inf  # of a file that cannot be read, nothing is ever shown
    lines: list[str] = field(default_factory=list)
    blocks: list[_Block] = field(default_factory=list)
    frames: dict[tuple[int, str], Frame] = field(default_factory=dict)


@dataclass
class _SourceFile:
    source: _SourceText | None = None


_file: Callable[[str], _SourceFile] = lru_cache(maxsize=MAX_FILES_KEPT)(lambda path: _SourceFile())
_awaited_until: dict[str, float] = {}  # the files that are being read
_misses = 0
_starting = threading.Lock()
_parsing = threading.Lock()


def frame(file: str, line: int, function: str, runner: Runner) -> Frame:
    bare, has_source = _locate(file, line, function, runner.folder)
    source = _source(bare.file, runner.started_at) if has_source else None
    if source is None or source.changed_at > runner.started_at + _CLOCK_TICKS_SECONDS:
        return bare
    if (line, bare.function) not in source.frames:
        source.frames[line, bare.function] = _described(bare, source)
    return source.frames[line, bare.function]


def bare_frame(file: str, line: int, function: str, runner: Runner) -> Frame:
    return _locate(file, line, function, runner.folder).bare


def frames(raw: Iterable[Sequence[Any]], runner: Runner) -> Frames:
    return tuple(frame(file, line, function, runner) for file, line, function in raw)


def completed(earlier: Frames, runner: Runner) -> Frames:
    """With what has been read since they were made."""
    return tuple(each if each.text else frame(each.file, each.line, each.function, runner) for each in earlier)


async def with_sources(build: Callable[[], Built], timeout: float) -> Built:
    """What `build` makes of frames, once the files that it needs have been read or the time is up."""
    misses = _misses
    deadline = time.monotonic() + timeout
    built = build()
    if misses == _misses:
        return built
    del built  # a large job's details take much memory
    while time.monotonic() < min(deadline, max(_awaited_until.copy().values(), default=0.0)):
        await asyncio.sleep(_POLL_SECONDS)
    return build()


class _Located(NamedTuple):
    bare: Frame
    has_source: bool


@lru_cache(maxsize=8192)
def _locate(file: str, line: int, function: str, folder: str) -> _Located:
    has_source = origin(file) != MACHINERY and not file.startswith("<")
    path = os.path.normpath(os.path.join(folder, file)) if has_source else file
    return _Located(Frame(path, line, function.rpartition(".")[2]), has_source)


def _source(path: str, started_at: float) -> _SourceText | None:
    """The file's text, or None while it is read.

    What was read before a process started may not be what that process runs, as after a restart.
    """
    global _misses
    file = _file(path)
    if file.source is not None and file.source.read_at >= started_at:
        return file.source
    with _starting:
        _misses += 1
        if path not in _awaited_until and len(_awaited_until) < MAX_READS_AT_ONCE:
            _awaited_until[path] = time.monotonic() + STUCK_SECONDS
            threading.Thread(target=_load, args=(path, file), name="source", daemon=True).start()
    return None


def _load(path: str, file: _SourceFile) -> None:
    source = _SourceText(read_at=time.monotonic())
    with tolerating(f"{path} cannot be read as source", Exception):
        text, changed_at = _read(path)
        _awaited_until[path] = math.inf  # parsing a library's files can take seconds, but it ends
        with _parsing, warnings.catch_warnings():  # neither is safe on two threads at once
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            source.blocks = sorted(block for node in ast.walk(tree) for block in _blocks(node))
        source.lines = text.split("\n")
        source.changed_at = changed_at
    file.source = source
    del _awaited_until[path]


class _FileText(NamedTuple):
    text: str
    changed_at: float  # by ctime, since `cp -p`, `rsync` and `tar` set mtime back


def _read(path: str) -> _FileText:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SOURCE_BYTES:
        raise OSError(f"it is no regular file of up to {MAX_SOURCE_BYTES} bytes")
    with tokenize.open(path) as file:
        text = file.read()
        age = time.time() - os.fstat(file.fileno()).st_ctime
    return _FileText(text, time.monotonic() - age)


def _blocks(node: ast.AST) -> Iterator[_Block]:
    if isinstance(node, ast.For | ast.While | ast.AsyncFor):
        yield _Block(node.lineno, node.end_lineno or node.lineno, "loop")
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        yield _Block(node.lineno, node.end_lineno or node.lineno, "function")
    elif isinstance(node, ast.If):
        condition = ast.unparse(node.test)
        if _ABOUT_RANK.search(condition[:100]):
            test = mask_text(condition[:1000])[:100]
            yield _Block(node.body[0].lineno, node.body[-1].end_lineno or node.lineno, f"if {test}")
            if node.orelse:
                yield _Block(node.orelse[0].lineno, node.end_lineno or node.lineno, f"if not ({test})")


def _described(bare: Frame, source: _SourceText) -> Frame:
    loops: list[int] = []
    guard = ""
    for block in (each for each in source.blocks if each.first <= bare.line <= each.last):
        if block.kind == "function":
            loops = []
            guard = ""
        elif block.kind == "loop":
            loops.append(block.first)
        else:
            guard = block.kind
    whole = source.lines[bare.line - 1].strip() if 0 < bare.line <= len(source.lines) else ""
    text = mask_text(whole[: 5 * MAX_LINE_LENGTH])[:MAX_LINE_LENGTH]
    return Frame(bare.file, bare.line, bare.function, text, tuple(loops), guard)
