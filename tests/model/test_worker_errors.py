"""The error of a DataLoader's worker, from the message that torch really makes of it."""

import pytest
from torch._utils import ExceptionWrapper

from distobs.model.frames.worker_errors import worker_error
from distobs.probe.shm import call_sites


class Corrupt(Exception):
    def __init__(self, path, offset):
        super().__init__(f"{path} at {offset}")


def read(error, depth):
    if depth:
        return read(error, depth - 1) if depth % 2 else [read(error, depth - 1)]
    raise error from OSError("an earlier one")


@pytest.mark.parametrize("depth", [0, 60], ids=["short", "longer than a message may be"])
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (KeyError("label"), ("KeyError", "'label'")),
        (ValueError("two\nlines"), ("ValueError", "two\nlines")),
        (AssertionError(), ("AssertionError", "")),
        (Corrupt("a.jpg", 7), ("Corrupt", "a.jpg at 7")),
    ],
)
def test_the_real_error_and_its_line_come_first(error, expected, depth):
    try:
        read(error, depth)
    except Exception:
        wrapper = ExceptionWrapper(where="in DataLoader worker process 3")
    with pytest.raises(Exception, match="Caught") as raised:
        wrapper.reraise()
    found = worker_error(call_sites.describe_error(raised.value, fatal=True)["message"])
    assert (found.raised_in, found.type, found.message) == ("DataLoader worker process 3", *expected)
    assert found.frames[0] == (__file__, read.__code__.co_firstlineno + 3, "read")


@pytest.mark.parametrize(
    "message", ["", "Caught a cold", 'Traceback (most recent call last):\n  File "a", line 1, in b\nE: x']
)
def test_any_other_message_is_left_alone(message):
    assert worker_error(message) is None
