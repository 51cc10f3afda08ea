"""Text for people: figures, tables, and other people's strings made safe for a terminal."""

import re
from collections.abc import Sequence

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ESCAPES = re.compile(r"\x1b\[[0-?]{0,32}[ -/]?[@-~]|\x1b\][^\x07\x1b]{0,512}(?:\x07|\x1b\\)|\x1b\(B")


def without_escapes(text: str) -> str:
    """Takes out a terminal's colours, cursor movements and titles."""
    return _ESCAPES.sub("", text)


def printable(text: str) -> str:
    """Control characters become their escapes; newlines and tabs stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def duration(seconds: float) -> str:
    if seconds < 0.01:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} {unit}" if unit == "B" or abs(count) >= 100 else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def plural(count: int, noun: str, many: str = "") -> str:
    return f"{count} {noun if count == 1 else many or noun + 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def first_few(items: Sequence[str], most: int) -> str:
    """`a, b, c`, or `a, b, ...` if there are more than `most`."""
    return ", ".join(items if len(items) <= most else [*items[:most], "..."])


def column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines: each column starts at one place, two spaces after the widest cell of the one before."""
    widths = column_widths(rows)
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
