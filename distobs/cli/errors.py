"""How a command ends when it cannot do what was asked."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator

import click

from distobs.model.text import printable


class CannotTell(click.ClickException):
    exit_code = 2

    def show(self, file: object = None) -> None:
        click.echo(printable(f"distobs: {self.message}"), err=True)


@contextlib.contextmanager
def exit_on(kind: type[Exception]) -> Iterator[None]:
    """Ends the command with the message of an error of that kind."""
    try:
        yield
    except kind as error:
        raise CannotTell(str(error)) from None


def require_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise CannotTell(
            f"`distobs {command}` needs torch, and distobs's own environment ({sys.prefix}) has none. "
            "Install torch there (under pipx: `pipx inject distobs torch`), or install distobs beside your torch too."
        )
