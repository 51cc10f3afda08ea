"""The job's knobs: what each rank sees, read from the ranks' files, and changes to them."""

from __future__ import annotations

import asyncio
import difflib
from typing import NamedTuple, TypedDict

from distobs.aggregator.cluster.slot_reading import read_slots
from distobs.aggregator.control.coordinator import ANSWER_SECONDS, Change, Coordinator, RefusedError
from distobs.aggregator.job import Job
from distobs.host import tasks
from distobs.model import knobs as model
from distobs.model.masking.secrets import mask_value
from distobs.protocol import control, slots
from distobs.protocol.slots import KnobRow
from distobs.protocol.wire import Answer


class SharedValue(TypedDict):
    """A knob as some ranks see it."""

    ranks: list[int]
    read: bool
    type: str | None
    value: model.Value
    text: str
    source: str
    problem: str | None


class JobKnob(TypedDict):
    name: str
    fixed: bool
    differs: bool
    values: list[SharedValue]


class KnobListing(NamedTuple):
    knobs: list[JobKnob]
    failures: dict[int, Answer]
    left_out: int  # the most knobs for which one rank's slot had no space


async def read_knobs(job: Job, ranks: list[int], timeout: float) -> KnobListing:
    reading = await read_slots(job.fan_out, slots.KNOBS, ranks, timeout)
    tables = {rank: table for rank, table in reading.documents.items() if table}
    groups: dict[str, dict[KnobRow, list[int]]] = {}
    for rank, table in tables.items():
        for row in table["rows"]:
            groups.setdefault(row.name, {}).setdefault(row, []).append(rank)
    left_out = max((table["left_out"] for table in tables.values()), default=0)
    names = sorted(groups, key=lambda name: (model.is_torchs(name), name))
    return KnobListing([_describe(name, groups[name]) for name in names], reading.failures, left_out)


def _describe(name: str, groups: dict[KnobRow, list[int]]) -> JobKnob:
    values = [
        SharedValue(
            ranks=ranks,
            read=row.kind is not None,
            type=row.kind,
            value=mask_value(name, row.value) if isinstance(row.value, str) else row.value,
            text=model.shown(name, row.value) if row.kind in ("str", None) else str(row.value).lower(),
            source=row.source,
            problem=row.problem or None,
        )
        for row, ranks in groups.items()
    ]
    differs = len({row.value for row in groups if row.kind}) > 1
    return {"name": name, "fixed": model.is_torchs(name), "differs": differs, "values": values}


async def change(job: Job, coordinator: Coordinator, name: str, text: str | None, force: bool) -> Change:
    """Set a knob to that text, or with None unset it. Raises RefusedError."""
    if model.is_torchs(name):
        raise RefusedError(
            f"{name} is one of torch's own knobs, which are fixed at start, as its compiler's caches would not "
            f"notice a change. Set {model.variable(name)}, or put it in the knobs' file, and start the job again."
        )
    knobs, failures, left_out = await read_knobs(job, job.all_ranks, ANSWER_SECONDS)
    known = [knob["name"] for knob in knobs]
    if name not in known and not (force or failures or left_out):
        nearest = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
        anyway = " To set it ahead of its first read, force it (--force)." if text is not None else ""
        raise RefusedError(f"no rank has read a knob called {name}.{nearest}{anyway}")
    title = f"knob {name} unset" if text is None else f"knob {name} = {mask_value(name, text)!r:.100}"
    made = await coordinator.propose(control.KNOB, control.KnobChange(name=name, text=text), title)
    if made.state != "called_off":
        if made.attempt not in coordinator.knobs_set:
            coordinator.knobs_set[made.attempt] = set()
            tasks.spawn(_say_when_lost(coordinator, made.attempt))
        if text is None:
            coordinator.knobs_set[made.attempt].discard(name)
        else:
            coordinator.knobs_set[made.attempt].add(name)
    return made


async def _say_when_lost(coordinator: Coordinator, attempt: int) -> None:
    """Values set at run time end with the ranks. Handing them on could not reach all new ranks before their reads."""
    roster = coordinator.roster
    while roster.is_at(attempt):
        await asyncio.sleep(0.5)
    names = coordinator.knobs_set[attempt]
    if names and not roster.is_abandoned:
        listed = ", ".join(sorted(names))
        coordinator.say(f"warning: the job has restarted, so these knobs have lost their run-time values: {listed}")
