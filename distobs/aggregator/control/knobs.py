"""The job's knobs: what each rank sees, read from the ranks' files, and changes to them."""

from __future__ import annotations

import asyncio
import difflib
from typing import Any

from distobs.aggregator.cluster.slot_reading import read_slots
from distobs.aggregator.control.coordinator import ANSWER_SECONDS, Change, Coordinator, RefusedError
from distobs.aggregator.job import Job
from distobs.host import tasks
from distobs.model import knobs as model
from distobs.model.secrets import mask_value
from distobs.protocol.wire import Answer


async def survey(job: Job, ranks: list[int], timeout: float) -> tuple[list[dict[str, Any]], dict[int, Answer], int]:
    """Each knob with its groups of equal ranks; the ranks that gave nothing; how many knobs a rank left out."""
    slots, failures = await read_slots(job.fan_out, "knobs", ranks, timeout)
    groups: dict[str, dict[tuple[Any, ...], list[int]]] = {}
    for rank, slot in slots.items():
        for name, *seen in slot["rows"] if slot else ():
            groups.setdefault(name, {}).setdefault(tuple(seen), []).append(rank)
    left_out = max((slot["left_out"] for slot in slots.values() if slot), default=0)
    names = sorted(groups, key=lambda name: (model.is_torchs(name), name))
    return [_describe(name, groups[name]) for name in names], failures, left_out


def _describe(name: str, groups: dict[tuple[Any, ...], list[int]]) -> dict[str, Any]:
    values = [
        {
            "ranks": ranks,
            "read": kind is not None,
            "type": kind,
            "value": mask_value(name, value) if isinstance(value, str) else value,
            "text": model.shown(name, value) if kind in ("str", None) else str(value).lower(),
            "source": source,
            "problem": problem or None,
        }
        for (kind, value, source, problem), ranks in groups.items()
    ]
    differs = len({value for kind, value, _, _ in groups if kind}) > 1
    return {"name": name, "fixed": model.is_torchs(name), "differs": differs, "values": values}


async def change(job: Job, coordinator: Coordinator, name: str, text: str | None, force: bool) -> Change:
    """Set a knob to that text, or with None unset it. Raises RefusedError."""
    if model.is_torchs(name):
        raise RefusedError(
            f"{name} is one of torch's own knobs, which are fixed at start, as its compiler's caches would not "
            f"notice a change. Set {model.variable(name)}, or put it in the knobs' file, and start the job again."
        )
    knobs, failures, left_out = await survey(job, job.all_ranks, ANSWER_SECONDS)
    known = [knob["name"] for knob in knobs]
    if name not in known and not (force or failures or left_out):
        nearest = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
        anyway = " To set it ahead of its first read, force it (--force)." if text is not None else ""
        raise RefusedError(f"no rank has read a knob called {name}.{nearest}{anyway}")
    title = f"knob {name} unset" if text is None else f"knob {name} = {mask_value(name, text)!r:.100}"
    made = await coordinator.propose("knob", {"name": name, "text": text}, title)
    if made.state != "called_off":
        attempts = coordinator.knobs_set
        if made.attempt not in attempts:
            tasks.spawn(_say_when_lost(coordinator, made.attempt, attempts.setdefault(made.attempt, set())))
        (attempts[made.attempt].discard if text is None else attempts[made.attempt].add)(name)
    return made


async def _say_when_lost(coordinator: Coordinator, attempt: int, names: set[str]) -> None:
    """Values set at run time end with the ranks. Handing them on could not reach all new ranks before their reads."""
    roster = coordinator.roster
    while roster.is_at(attempt):
        await asyncio.sleep(0.5)
    if names and not roster.is_abandoned:
        listed = ", ".join(sorted(names))
        coordinator.say(f"warning: the job has restarted, so these knobs have lost their run-time values: {listed}")
