"""A node's metrics. Each collector fails alone, and what a rank cannot show is left out."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence

from distobs.agent.metrics import gpu
from distobs.agent.rank.rank import Rank
from distobs.export.prometheus import Samples
from distobs.host.log import log
from distobs.model.catalogue import PREFIX, STEP_BUCKETS
from distobs.protocol import layout, records, slots
from distobs.source_list import OPTIONAL_SOURCES

MAX_WAIT_COUNTERS = 64
_SLOW_SOURCE_SECONDS = 1.0
_WAIT_COUNTERS_KEPT_SECONDS = 2.0


class Collectors:
    """Runs on the agent's event loop."""

    def __init__(self, host: str) -> None:
        self._host = host

    async def collect(
        self, ranks: Sequence[Rank], of: Callable[[int], Samples], samples: Samples, agent: str | None, timeout: float
    ) -> None:
        """`of` gives a rank's samples. With `agent`, the node's name, `samples` gets how each collector fared."""
        self._timeout = min(_SLOW_SOURCE_SECONDS, timeout / 2)
        collectors: dict[str, Callable[[Rank, Samples], Awaitable[None]]] = {
            "rank": self._rank,
            "steps": _steps,
            "compile": _compile,
            "collectives": _collectives,
            "process": _process,
            "tallies": _own_series,
            "user": _user,
            "gpu": gpu.collect,
            "wait_counters": self._counters,
        }
        if not samples.with_extras:  # which also spares each rank a request
            del collectors["wait_counters"]

        async def run(name: str) -> None:
            began = time.monotonic()
            if name == "wait_counters":
                calls = (_succeeds(name, collectors[name](rank, of(rank.number))) for rank in ranks)
                worked = all(await asyncio.gather(*calls))
            else:
                worked = all([await _succeeds(name, collectors[name](rank, of(rank.number))) for rank in ranks])
            if agent is not None:
                samples.add("collector_success", worked, agent=agent, collector=name)
                samples.add("collector_duration_seconds", time.monotonic() - began, agent=agent, collector=name)

        await asyncio.gather(*map(run, collectors))

    async def _rank(self, rank: Rank, samples: Samples) -> None:
        identity = rank.identity
        setup = identity.get("setup", {})
        local_rank = "" if identity["local_rank"] is None else str(identity["local_rank"])
        samples.add("rank_up", not rank.gone and rank.process.is_alive())
        versions = {name: setup.get(name, "") for name in ("torch", "python")}
        samples.add("rank_info", 1, rank_host=self._host, local_rank=local_rank, **versions)
        for source in OPTIONAL_SOURCES:
            samples.add("source_up", source not in identity.get("blind", ()), source=source)

    async def _counters(self, rank: Rank, samples: Samples) -> None:
        read_at, body = rank.wait_counters
        if time.monotonic() - read_at > _WAIT_COUNTERS_KEPT_SECONDS:
            answer = await rank.call("wait_counter_values", "", self._timeout)
            if answer.reason in ("absent", "dead", "unreachable"):
                return
            if answer.reason:
                raise OSError(answer.text)
            body = answer.body
            rank.wait_counters = (time.monotonic(), body)
        for name, counter in sorted((json.loads(body) or {}).items())[:MAX_WAIT_COUNTERS]:
            label = name.removeprefix("pytorch.wait_counter.")[:128]
            samples.add("torch_waits_total", counter["total_calls"], counter=label)
            samples.add("torch_wait_seconds_total", counter["total_time_us"] / 1e6, counter=label)
            samples.add("torch_waits_active", counter["active_count"], counter=label)


async def _succeeds(name: str, collecting: Awaitable[None]) -> bool:
    try:
        await collecting
    except Exception as error:
        log.warning("the collector %s has failed", name, exc_info=error)
        return False
    return True


async def _steps(rank: Rank, samples: Samples) -> None:
    cells = rank.cells
    if "steps" in rank.identity.get("blind", ()):
        return
    if cells[layout.STEPS] or cells[layout.STEP_MODE] != layout.BY_FORWARD:
        samples.add("steps_total", cells[layout.STEPS])
        counts = cells[layout.STEP_COUNTS : layout.STEP_COUNTS + len(STEP_BUCKETS) + 1]
        samples.add_histogram("step_duration_seconds", list(counts), cells[layout.STEP_SECONDS], rank.exemplars)
    if cells[layout.STEPS] and not rank.gone:
        samples.add("last_step_age_seconds", max(0.0, time.monotonic() - cells[layout.STEP_AT]))
    for name, value, seen in (
        ("forward_passes_total", layout.FORWARDS, layout.FORWARDS),
        ("samples_total", layout.SAMPLES, layout.SAMPLES),
        ("loss", layout.LOSS, layout.LOSS_SEEN),
        ("learning_rate", layout.LEARNING_RATE, layout.LEARNING_RATE_SEEN),
        ("device_timed_steps_total", layout.DEVICE_STEPS, layout.DEVICE_STEPS),
    ):
        if cells[seen]:
            samples.add(name, cells[value])
    if work := rank.learning.work():
        for name, count in (("trained_samples_total", work.samples), ("tokens_total", work.tokens)):
            if count:
                samples.add(name, count)
        if work.loss is not None:
            samples.add("step_loss", float(work.loss))
    for name, first in (
        ("step_phase_seconds_total", layout.PHASE_SECONDS),
        ("device_phase_seconds_total", layout.DEVICE_PHASE_SECONDS),
    ):
        for at, phase in enumerate(layout.PHASES):
            if cells[first + at]:
                samples.add(name, cells[first + at], phase=phase)


async def _compile(rank: Rank, samples: Samples) -> None:
    if "compile" not in rank.identity.get("blind", ()):
        samples.add("compiles_total", rank.cells[layout.COMPILES])
        samples.add("recompiles_total", rank.cells[layout.RECOMPILES])
        samples.add("compile_seconds_total", rank.cells[layout.COMPILE_SECONDS])


async def _collectives(rank: Rank, samples: Samples) -> None:
    cells = rank.cells
    if "collectives" in rank.identity.get("blind", ()):
        return
    for at, op in enumerate(layout.COLLECTIVES):
        if cells[layout.OP_COUNTS + at]:
            samples.add("collectives_total", cells[layout.OP_COUNTS + at], op=op)
            samples.add("collective_bytes_total", cells[layout.OP_BYTES + at], op=op)
        if cells[layout.OP_WAIT_SECONDS + at] and not rank.waits_on_device:
            samples.add("collective_wait_seconds_total", cells[layout.OP_WAIT_SECONDS + at], op=op)


async def _process(rank: Rank, samples: Samples) -> None:
    if "gc" not in rank.identity.get("blind", ()):
        for generation in range(3):
            label = str(generation)
            samples.add("gc_collections_total", rank.cells[layout.GC_COUNTS + generation], generation=label)
            samples.add("gc_pause_seconds_total", rank.cells[layout.GC_SECONDS + generation], generation=label)
    if rank.gone:
        return
    for name, value in rank.process.figures().items():
        samples.add(name, value)
    if rank.rss is not None:
        samples.add("resident_memory_bytes", rank.rss)
        samples.add("children_resident_memory_bytes", rank.children_rss)


def _add_series(rank: Rank, samples: Samples, ours: bool) -> set[str]:
    """Adds the series in the rank's table, either those of distobs or the script's. Returns their names."""
    names = set()
    for series in rank.file.records(records.SERIES).values():
        name = series["name"]
        if name.startswith(PREFIX) != ours or (series["while_alive"] and rank.gone):
            continue
        values = rank.cells[series["cell"] : series["cell"] + len(series["buckets"]) + 2]
        samples.add_own(name, series["kind"], series["help"], series["labels"], series["buckets"], values)
        names.add(name)
    return names


async def _own_series(rank: Rank, samples: Samples) -> None:
    _add_series(rank, samples, ours=True)


async def _user(rank: Rank, samples: Samples) -> None:
    declared = _add_series(rank, samples, ours=False)
    if declared or rank.cells[layout.SERIES_DROPPED]:
        samples.add("user_updates_dropped_total", rank.cells[layout.SERIES_DROPPED])
    for name, kind, text, copied in rank.file.slot(slots.REGISTRY) or ():
        if name not in declared:
            samples.add_copied(name, kind, text, copied)
