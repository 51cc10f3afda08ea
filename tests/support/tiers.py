"""Keeps the tests that start a real job, server, browser or other program out of `make test`.

Such a test is marked `slow` at collection, unless it is marked `quick`. One that is missed there fails when it runs.
"""

import functools
import inspect
from pathlib import Path
from types import CodeType

import pytest

_TESTS = str(Path(__file__).resolve().parent.parent)
_starters = set()
_running = None


def slow_to_start(function):
    """Declares that a test which comes to call `function` belongs to the slow tier."""

    @functools.wraps(function)
    def guarded(*args, **kwargs):
        if _running is not None and not is_marked(_running):
            pytest.fail(f"{function.__qualname__} starts something real: mark this test `slow`, or else `quick`")
        return function(*args, **kwargs)

    _starters.add(function)
    return guarded


def is_marked(test):
    return any(test.get_closest_marker(name) for name in ("slow", "quick"))


def _names_in(code):
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names


def _is_ours(module):
    return str(getattr(module, "__file__", "")).startswith(_TESTS)


def _named_by(function):
    """The globals that its code names, and those attributes of the tests' modules."""
    if not function.__code__.co_filename.startswith(_TESTS):
        return []
    names = _names_in(function.__code__)
    named = [function.__globals__.get(name) for name in names]
    for module in [each for each in named if inspect.ismodule(each) and _is_ours(each)]:
        named += [vars(module).get(name) for name in names]
    return named


def leads_to_a_start(functions):
    pending, seen = list(functions), set()
    while pending:
        thing = pending.pop()
        if inspect.isclass(thing):
            pending += [each for base in thing.__mro__ for each in vars(base).values() if inspect.isfunction(each)]
        elif inspect.isfunction(thing) and (function := inspect.unwrap(thing)) not in seen:
            if function in _starters:
                return True
            seen.add(function)
            pending += _named_by(function) if inspect.isfunction(function) else []
    return False


def pytest_itemcollected(item):
    fixtures = [definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values()]
    if not is_marked(item) and leads_to_a_start([item.function, *(fixture.func for fixture in fixtures)]):
        item.add_marker("slow")
    # Tests that share a job run in one worker, in their order. Any other goes to the worker that is free.
    if any(fixture.scope == "module" for fixture in fixtures):
        item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _running
    _running = item
    try:
        return (yield)
    finally:
        _running = None
