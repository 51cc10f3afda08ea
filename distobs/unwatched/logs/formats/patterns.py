"""A reader whose methods each take the lines that match one pattern."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

from distobs.unwatched.logs.clues import MAX_TEXT, ClueStore, Moment, Speaker, Statement, Topic


class LogLine(NamedTuple):
    speaker: Speaker
    text: str  # without its prefixes
    at: Moment


Handler = TypeVar("Handler", bound=Callable[[Any, LogLine, "re.Match[str]"], None])


def on(word: str, pattern: str) -> Callable[[Handler], Handler]:
    """The pattern is compiled and tried only on lines that hold the word, which is much the cheaper test."""

    def declare(method: Handler) -> Handler:
        vars(method).setdefault("patterns", []).append((word, pattern))
        return method

    return declare


class PatternReader:
    """A line goes to the first method whose pattern it matches."""

    _patterns: ClassVar[list[tuple[str, str, Callable[[Any, LogLine, re.Match[str]], None]]]]

    def __init_subclass__(cls) -> None:
        methods = vars(cls).values()
        cls._patterns = [(*each, method) for method in methods for each in getattr(method, "patterns", ())]

    def __init__(self, store: ClueStore) -> None:
        self._store = store

    def read(self, line: LogLine) -> bool:
        text = line.text
        for word, pattern, method in self._patterns:
            if word in text and (found := re.search(pattern, text, re.ASCII)):
                method(self, line, found)
                return True
        return False

    def _state(self, line: LogLine, topic: Topic, text: str = "", detail: str = "") -> None:
        self._store.add(Statement(line.speaker, line.at, topic, text.strip()[:MAX_TEXT], detail))


def number(text: str | None) -> int | None:
    return None if text is None else int(text)
