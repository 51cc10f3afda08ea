"""Knobs as every role sees them: their names, their values as text, and the TOML file."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from distobs.config import KNOB_PREFIX, SettingError
from distobs.model.masking.secrets import mask_value

Value = bool | int | float | str
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
RUN_TIME = "run time"
ENVIRONMENT = "environment"
FILE = "file"
DEFAULT = "default"

MAX_KNOBS = 200
MAX_TEXT = 1000
MAX_FILE_BYTES = 64 << 10
_NAME = re.compile(r"\w[\w./:-]{0,127}", re.ASCII)
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def check_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"{name!r:.60} cannot be a knob's name: use up to 128 letters, digits and _ . / : -")
    return name


def is_torchs(name: str) -> bool:
    return name.startswith(("pytorch/", "ai_infra/"))


def variable(name: str) -> str:
    return KNOB_PREFIX + re.sub(r"\W", "_", name).upper()


def shown(name: str, value: Value) -> str:
    """For people: as in TOML, with secrets masked."""
    if isinstance(value, str):
        return json.dumps(mask_value(name, value), ensure_ascii=False)
    return str(value).lower()


def from_text(text: str, kind: type) -> Value:
    """A variable's or a command's text, as the type of the knob's default."""
    with contextlib.suppress(ValueError):
        if kind is str and len(text) <= MAX_TEXT:
            return text
        if kind is bool and text.strip().lower() in _TRUE + _FALSE:
            return text.strip().lower() in _TRUE
        if kind in (int, float):
            return from_file(kind(text), kind)
    limit = f" of up to {MAX_TEXT} characters" if kind is str else ""
    raise ValueError(f"must be {KINDS[kind]}{limit}")


def from_file(value: Value, kind: type) -> Value:
    if type(value) is int and not -(1 << 63) <= value < 1 << 63:
        raise ValueError("must fit in 64 bits")
    if type(value) is int and kind is float:
        return float(value)
    if type(value) is not kind or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"must be {KINDS[kind]}")
    return value


@dataclass
class KnobFile:
    """The values of a TOML file, and its text, in which `place` finds a knob's line for a message."""

    path: str = ""
    text: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    _places: dict[str, str] = field(default_factory=dict)

    def place(self, name: str) -> str:
        if name not in self._places:
            self._places[name] = self._find(name)
        return self._places[name]

    def _find(self, name: str) -> str:
        """The parser keeps no lines, so look for the last one that brings the name in."""
        lines = self.text.split("\n")
        word = name.rpartition(".")[2]
        suspects = [at for at, line in enumerate(lines) if word in line.partition("=")[0]]
        for at in reversed(suspects[:50]):
            with contextlib.suppress(ValueError, RecursionError):
                key, equals, _ = lines[at].partition("=")
                without = _count(name, lines[:at], "")
                if without < _count(name, lines[:at], f"{key}=0" if equals else key):
                    return f"{self.path}, line {at + 1}"
        return f"{self.path}, line {suspects[0] + 1}" if suspects else self.path


def read_file(path: str) -> KnobFile:
    """Raises SettingError, with the line and the knob's name."""
    file = KnobFile(path, _text_of(path))
    try:
        entries = list(_flat(_parse(file.text)))
    except RecursionError:
        raise SettingError(f"{path}: it is nested too deeply") from None
    except ValueError as error:
        raise SettingError(_syntax_error(file, str(error))) from None
    for name, value in entries:
        try:
            check_name(name)
            _check_entry(name, value, file)
        except ValueError as error:
            raise SettingError(f"{file.place(name)}: {error}") from None
        file.values[name] = value
    return file


def _syntax_error(file: KnobFile, message: str) -> str:
    lines = file.text.rstrip("\n").split("\n")
    said = re.search(r" \(at (?:line (\d+).*|end of .*)\)$", message)
    number = min(int(said[1]), len(lines)) if said and said[1] else len(lines)
    key = lines[number - 1].partition("=")[0].strip()[:60]
    reason = message[: said.start() if said else 200]
    if re.match(r"[\w.-]+[/:]\w", key):
        reason += "; a name with / or : needs quotes"
    if "\xa0" in lines[number - 1]:
        reason += "; the line has a no-break space"
    return f"{file.path}, line {number}: {key!r} is not valid TOML: {reason}"


def _count(name: str, lines: list[str], last: str) -> int:
    """How often those lines and a last one give that knob."""
    return [each for each, _ in _flat(_parse("\n".join([*lines, last])))].count(name)


def _check_entry(name: str, value: Any, file: KnobFile) -> None:
    try:
        if name in file.values:
            raise ValueError("is given twice")
        if is_torchs(name) and not isinstance(value, int):
            raise ValueError("must be true, false or a whole number, as it is torch's")
        if type(value) not in KINDS:
            raise ValueError(f"must be true, false, a number or a string, not a {type(value).__name__}")
        if isinstance(value, str):
            from_text(value, str)
        else:
            from_file(value, type(value))
    except ValueError as error:
        raise ValueError(f"knob {name} {error}") from None


def _text_of(path: str) -> str:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe would block, and only one rank could read it
            raise SettingError(f"the knobs' file {path} is not a regular file")
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingError(f"the knobs' file {path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise SettingError(f"the knobs' file {path} is larger than {MAX_FILE_BYTES >> 10} KiB")
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def _parse(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
