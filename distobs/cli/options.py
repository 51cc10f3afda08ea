"""Settings as flags, and the options that several commands have."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from distobs import config
from distobs.cli.errors import exit_on
from distobs.host import tls
from distobs.model.text import printable

_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")  # the settings' meanings are written for the manual
_CHOICES = ("auth", "disable", "webhook_format")
_METAVARS = {"a duration": "DURATION", "a folder": "FOLDER", "a file": "FILE", "an http(s) URL": "URL"}


class Duration(click.ParamType):  # type: ignore[type-arg]  # it is generic only in the newest click
    """A flag's duration, as seconds."""

    name = "duration"

    def __init__(self, least: float, most: float) -> None:
        self._least = least
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        with contextlib.suppress(ValueError):
            seconds = config.seconds(str(value))
            if self._least <= seconds <= self._most:
                return seconds
        allowed = f"a duration from {self._least:g} to {self._most:g} seconds, {config.DURATION_EXAMPLES}"
        self.fail(f"it must be {allowed}, not {str(value)[:80]!r}", param, ctx)


def setting_flags(names: Iterable[str]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(list(names)):
            setting = config.FIELDS[name]
            flag = f"--{name.replace('_', '-')}"
            text = _LINK.sub(r"\1", setting.metadata["meaning"]).replace("`", "")
            allowed = setting.metadata["allowed"]
            if name in _CHOICES:
                text += f" Values: {allowed}."
            if isinstance(setting.default, bool):
                command = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text)(command)
            else:
                default = f"  [default: {setting.default}]" if setting.default else ""
                metavar = next((word for start, word in _METAVARS.items() if allowed.startswith(start)), "VALUE")
                command = click.option(flag, metavar=metavar, help=text + default)(command)
        return command

    return add


def resolve(flags: Mapping[str, object], serves: bool = False) -> config.Settings:
    """The settings, from the flags and the environment."""
    with exit_on(config.SettingError):
        settings = config.load(os.environ | config.as_variables(flags))
        if serves and "all" not in settings.disable:
            tls.check(settings)
    for message in config.misspellings(os.environ):
        click.echo(printable(f"distobs: warning: {message}"), err=True)
    return settings


pid_option = click.option(
    "--pid",
    type=click.IntRange(1, 1 << 22),
    metavar="PID",
    help="Look at a job that runs without distobs. PID is its launcher or one of its ranks.",
)
