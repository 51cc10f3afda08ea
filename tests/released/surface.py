"""The public surface as lines of text, so that an addition is a new line and a removal is a missing one.

The files in data/ were made by release 0.1.0 (commit 859cae5). Only metrics_golden.txt is ever refreshed.
"""

import dataclasses
import functools
import importlib
import inspect
from importlib.metadata import entry_points
from pathlib import Path

import click

DATA = Path(__file__).parent / "data"
MADE_BY = {"distobs.counter()": "counter", "distobs.gauge()": "gauge", "distobs.histogram()": "histogram"}


def stored(name):
    lines = [line for line in (DATA / name).read_text().splitlines() if line and not line.startswith("#")]
    assert lines
    return lines


def resolve(name):
    """`module:attribute.attribute`, where the module may also be a key of MADE_BY."""
    root, _, attributes = name.partition(":")
    if root in MADE_BY:
        thing = getattr(importlib.import_module("distobs"), MADE_BY[root])(f"released_{MADE_BY[root]}")
    else:
        thing = importlib.import_module(root)
    return functools.reduce(getattr, attributes.split("."), thing)


def parameters(function):
    described = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = parameter.kind.name.lower()
        if kind.startswith("positional"):
            kind += f"@{position}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        described.append(f"{parameter.name}:{kind}{default}")
    return described


def required(function):
    found = inspect.signature(function).parameters.values()
    return [p.name for p in found if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def describe(name):
    thing = resolve(name)
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return {"exists": True}
    described = {"parameters": parameters(thing), "required": required(thing)}
    if dataclasses.is_dataclass(thing):
        described["fields"] = [field.name for field in dataclasses.fields(thing)]
    return described


def _command_lines(path, command):
    yield path
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"{path} argument {position} takes {argument.nargs}"
    for option in command.params:
        if isinstance(option, click.Option):
            takes = 0 if option.is_flag or option.count else option.nargs
            for flag in option.opts + option.secondary_opts:
                yield f"{path} {flag} takes {takes}"
                if option.multiple:
                    yield f"{path} {flag} repeats"
                for choice in getattr(option.type, "choices", ()):
                    yield f"{path} {flag} accepts {choice}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _command_lines(f"{path} {name}", command.get_command(context, name))


def main_command():
    return entry_points(group="console_scripts")["distobs"].load()


def command_lines():
    return list(_command_lines("distobs", main_command()))
