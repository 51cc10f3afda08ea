"""What an agent and the hub of its Ray job say to each other, beyond all that an agent and `distobs run` do.

They are the values of the key `ray` in those lines of JSON. Both ends are of one installation.
"""

from __future__ import annotations

from msgspec import Struct

from distobs.model.runs.record import MAX_BYTES, RunRecord
from distobs.runs.address import RunAddress

GREETING_BYTES = 128
MAX_LINE_BYTES = 8 * MAX_BYTES  # holds a run's record with every character escaped


class Greeting(Struct, tag=True):
    """An agent's first bytes, with spaces after it up to GREETING_BYTES."""

    token: str
    node: str


class GroupClaim(Struct, tag=True):
    """From the agent that has a group's rank 0. It is answered with an Assignment."""

    key: str  # the same for all attempts of the group
    name: str
    generation: str  # differs between them
    url: str | None


class RecordCopy(Struct, tag=True):
    """From a group's aggregator, whenever it saves its record."""

    record: RunRecord
    address: RunAddress | None  # while the run lasts


class Withdrawal(Struct, tag=True):
    """The worker that was alone has joined a group as one of its other ranks, so its own run is none."""


class Assignment(Struct, tag=True):
    job: str
    run_id: str
    restarts: int
    record: RunRecord | None  # as the group's last aggregator left it


class Sibling(Struct):
    run_id: str
    name: str
    url: str


class JobNews(Struct, tag=True):
    """To every agent when it connects, and when a group begins or ends."""

    live_groups: list[Sibling]
    can_abort: bool  # the driver runs under `distobs run`


ToHub = GroupClaim | RecordCopy | Withdrawal
FromHub = Assignment | JobNews
