"""The dumper's settings: three sets of variables, two versions' defaults, and their checks."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from distobs.config import DUMPER_FIELDS, DUMPER_PREFIX, DURATION_EXAMPLES, DumperConfig, SettingError, seconds
from distobs.dumper.filters import Filter

OLDER_PREFIX = "SGLANG_DUMPER_"
PREFIXES = (OLDER_PREFIX, "DUMPER_", DUMPER_PREFIX)  # the last one wins
SIZES = ("max_memory", "max_disk")
MAX_RUN_NAME_BYTES = 200

_OLDER_DEFAULTS: dict[str, Any] = {"dir": "/tmp", "enable_model_value": True, "enable_model_grad": True}
_TYPES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "str": (str,), "str | None": (str, type(None))}
_NOT_OFFERED = {"grafter_enable": "grafting", "source_patcher_config": "source patching"}


@dataclass(frozen=True)
class Setup:
    """What was asked for, and what follows from it. It is replaced whole, so no dump sees half a change."""

    given: Mapping[str, Any] = field(default_factory=dict)
    older: bool = False
    config: DumperConfig = field(default_factory=DumperConfig)
    filter: Filter | None = None

    def changed(self, fields: Mapping[str, object], older: bool = False) -> Setup:
        given = {**self.given, **{name: _checked(name, value) for name, value in fields.items()}}
        older = older or self.older or given.get("partial_name") is not None
        config = DumperConfig(**(_OLDER_DEFAULTS if older else {}) | given)
        return Setup(given, older, config, Filter(config.filter, older) if config.filter else None)

    @property
    def port(self) -> str | None:
        port = self.config.server_port
        return port if self.config.enable_http_server and (port == "reuse" or int(port) > 0) else None


def from_variables(environ: Mapping[str, str]) -> Setup:
    fields: dict[str, object] = {}
    for prefix in PREFIXES:
        for name in DUMPER_FIELDS:
            if text := environ.get(variable := prefix + name.upper(), "").strip():
                try:
                    fields[name] = _checked(name, _parsed(name, text, strict=prefix == DUMPER_PREFIX))
                except SettingError as error:
                    raise SettingError(f"{variable}: {error}") from None
    older = any(name.startswith(OLDER_PREFIX) and text.strip() for name, text in environ.items())
    return Setup().changed(fields, older)


def has_variable(environ: Mapping[str, str], name: str) -> bool:
    return any(environ.get(prefix + name.upper(), "").strip() for prefix in PREFIXES)


def _parsed(name: str, text: str, strict: bool) -> object:
    kind = DUMPER_FIELDS[name].type
    if kind == "bool" and not strict:
        return text.lower() in ("1", "true")
    if kind == "bool":
        _require(name, text, text.lower() in "1 true yes on 0 false no off".split(), "true or false")
        return text.lower() in "1 true yes on".split()
    if kind == "int" and name not in (*SIZES, "collective_timeout"):
        _require(name, text, re.fullmatch(r"[-+]?[0-9]{1,18}", text), "a whole number")
        return int(text)
    return text


def _checked(name: str, value: Any) -> Any:
    if name not in DUMPER_FIELDS:
        nearest = difflib.get_close_matches(name[:80], DUMPER_FIELDS, n=1, cutoff=0)[0]
        raise TypeError(f"the dumper has no setting {name[:80]!r}; did you mean {nearest!r}?")
    if name == "dir" and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in SIZES and isinstance(value, str):
        value = _size(name, value)
    if name == "collective_timeout" and isinstance(value, str):
        value = _whole_seconds(name, value)
    kind = str(DUMPER_FIELDS[name].type)
    if not isinstance(value, _TYPES[kind]) or (kind == "int" and isinstance(value, bool)):
        raise TypeError(f"the dumper's {name} must be {kind}, not {type(value).__name__}")
    _check_value(name, value)
    return value


def _check_value(name: str, value: Any) -> None:
    if name in _NOT_OFFERED and value:
        raise SettingError(f"{name} asks for SGLang's {_NOT_OFFERED[name]}, which distobs does not support")
    if name in (*SIZES, "every_n_steps", "collective_timeout"):
        _require(name, value, 1 <= value < 1 << 62, "1 or more")
    elif name == "non_intrusive_mode":
        _require(name, value, value in ("core", "all", "off"), "core, all or off")
    elif name == "server_port":
        is_port = re.fullmatch(r"-?[0-9]{1,5}", value) and int(value) <= 65535
        _require(name, value, is_port or value == "reuse", "a port, -1 or reuse")
    elif name == "dir":
        _require(name, value, value and "\0" not in value, "a folder")
    elif name in ("exp_name", "partial_name") and value is not None:
        path = PurePosixPath(value)
        inside = path.parts and not path.is_absolute() and ".." not in path.parts and value.isprintable()
        allowed = f"a name of up to {MAX_RUN_NAME_BYTES} bytes for a folder inside dir"
        _require(name, value, inside and len(value.encode()) <= MAX_RUN_NAME_BYTES, allowed)


def _size(name: str, text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    _require(name, text, found, "a size, such as 500MB or 2GiB")
    assert found
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _whole_seconds(name: str, text: str) -> int:
    try:
        return math.ceil(seconds(text))
    except (ValueError, OverflowError):
        raise SettingError(f"the dumper's {name} must be a duration, {DURATION_EXAMPLES}, not {text[:80]!r}") from None


def _require(name: str, value: object, holds: object, allowed: str) -> None:
    if not holds:
        raise SettingError(f"the dumper's {name} must be {allowed}, not {repr(value)[:80]}")
