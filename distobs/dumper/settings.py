"""The dumper's settings: three sets of variables, two versions' defaults, and their checks."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from distobs import config
from distobs.config import DUMPER_FIELDS, DUMPER_PREFIX, DumperConfig, SettingError, ValueParser
from distobs.dumper.filters import Filter
from distobs.model import dump_format

OLDER_PREFIX = "SGLANG_DUMPER_"
PREFIXES = (OLDER_PREFIX, "DUMPER_", DUMPER_PREFIX)  # the last one wins
MAX_RUN_NAME_BYTES = 200

_OLDER_DEFAULTS: dict[str, Any] = {"dir": "/tmp", "enable_model_value": True, "enable_model_grad": True}
_TYPES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "str": (str,), "str | None": (str, type(None))}
_NOT_OFFERED = {"grafter_enable": "grafting", "source_patcher_config": "source patching"}


@dataclass(frozen=True)
class Setup:
    """What was asked for, and what follows from it. It is replaced whole, so no dump sees half a change."""

    given: Mapping[str, Any] = field(default_factory=dict)
    older: bool = False  # the layout of SGLang 0.5.9, and not of 1.0.1
    config: DumperConfig = field(default_factory=DumperConfig)
    filter: Filter | None = None

    def changed(self, fields: Mapping[str, object], older: bool = False) -> Setup:
        given = {**self.given, **{name: _checked(name, value) for name, value in fields.items()}}
        older = older or self.older or given.get("partial_name") is not None
        chosen = DumperConfig(**(_OLDER_DEFAULTS | given if older else given))
        return Setup(given, older, chosen, Filter(chosen.filter, older) if chosen.filter else None)

    @property
    def step_key(self) -> str:
        return dump_format.OLDER_STEP if self.older else "step"

    @property
    def port(self) -> str | None:
        port = self.config.server_port
        return port if self.config.enable_http_server and (port == "reuse" or int(port) > 0) else None


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if found is None:
        raise ValueError(text)
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _run_name(name: str) -> None:
    path = PurePosixPath(name)
    inside = path.parts and not path.is_absolute() and ".." not in path.parts
    if not (inside and name.isprintable() and len(name.encode()) <= MAX_RUN_NAME_BYTES):
        raise ValueError(name)


def _port(text: str) -> None:
    if text != "reuse" and int(config.matching(r"-?[0-9]{1,5}")(text)) > 65535:
        raise ValueError(text)


_WHOLE_NUMBER = ValueParser(lambda text: int(config.matching(r"[-+]?[0-9]{1,18}")(text)), "a whole number")
_SIZE = ValueParser(_size, "a size, such as 500MB or 2GiB")
_DURATION = ValueParser(lambda text: math.ceil(config.seconds(text)), f"a duration, {config.DURATION_EXAMPLES}")
_POSITIVE = ValueParser(config.number(int, 1, (1 << 62) - 1), "1 or more")
_RUN_NAME = ValueParser(_run_name, f"a name of up to {MAX_RUN_NAME_BYTES} bytes for a folder inside dir")
# Numbers that `configure` also takes as text.
_WITH_UNITS = {"max_memory": _SIZE, "max_disk": _SIZE, "collective_timeout": _DURATION}
_CHECKS = {
    **dict.fromkeys((*_WITH_UNITS, "every_n_steps", "cuda_graph_budget_mb"), _POSITIVE),
    **dict.fromkeys(("exp_name", "partial_name"), _RUN_NAME),
    "non_intrusive_mode": ValueParser(config.matching("core|all|off"), "core, all or off"),
    "server_port": ValueParser(_port, "a port, -1 or reuse"),
    "dir": ValueParser(config.matching(r"[^\0]+"), "a folder"),
}


def from_variables(environ: Mapping[str, str]) -> Setup:
    fields: dict[str, object] = {}
    for prefix in PREFIXES:
        for name, text in config.texts_of(environ, prefix, DUMPER_FIELDS).items():
            try:
                fields[name] = _checked(name, _from_text(name, text, strict=prefix == DUMPER_PREFIX))
            except SettingError as error:
                raise SettingError(f"{prefix}{name.upper()}: {error}") from None
    older = any(name.startswith(OLDER_PREFIX) and text.strip() for name, text in environ.items())
    return Setup().changed(fields, older)


def texts(environ: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Those of these settings that have a variable, each with the text that wins, unchecked."""
    return {name: text for prefix in PREFIXES for name, text in config.texts_of(environ, prefix, names).items()}


def _from_text(name: str, text: str, strict: bool) -> object:
    kind = DUMPER_FIELDS[name].type
    if kind == "bool":
        return _parse(name, text, config.SWITCH) if strict else text.lower() in ("1", "true")
    return _parse(name, text, _WHOLE_NUMBER) if kind == "int" and name not in _WITH_UNITS else text


def _checked(name: str, value: Any) -> Any:
    """Raises TypeError for a wrong name or type, as SGLang does, and SettingError for a wrong value."""
    if name not in DUMPER_FIELDS:
        nearest = config.nearest(name[:80], DUMPER_FIELDS)
        raise TypeError(f"the dumper has no setting {name[:80]!r}; did you mean {nearest!r}?")
    if name == "dir" and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in _WITH_UNITS and isinstance(value, str):
        value = _parse(name, value, _WITH_UNITS[name])
    kind = str(DUMPER_FIELDS[name].type)
    if not isinstance(value, _TYPES[kind]) or (kind == "int" and isinstance(value, bool)):
        raise TypeError(f"the dumper's {name} must be {kind}, not {type(value).__name__}")
    if name in _NOT_OFFERED and value:
        raise SettingError(f"{name} asks for SGLang's {_NOT_OFFERED[name]}, which distobs does not support")
    if name in _CHECKS and value is not None:
        _parse(name, value, _CHECKS[name])
    return value


def _parse(name: str, value: Any, parser: ValueParser) -> Any:
    shown = repr(value[:80]) if parser is _DURATION else repr(value)[:80]
    return parser.parse(f"the dumper's {name}", value, shown)
