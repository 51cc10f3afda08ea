"""Says where a rank's time goes, line by line, and how its script works."""

from __future__ import annotations

import asyncio
import random
import time
from collections import Counter, defaultdict

from distobs.agent import stacks
from distobs.agent.accounts.sampled_lines import IN_WORKER, Sampled
from distobs.agent.rank.rank import Rank
from distobs.host import procfs, runtime, tasks
from distobs.host.py_spy import Spy
from distobs.model.frames.origin import library_path, site_of
from distobs.model.masking.secrets import mask_command
from distobs.model.runs.ledger import LARGEST_AMOUNT, RankWays
from distobs.model.runs.parts import STEP_PARTS
from distobs.model.runs.record import MAX_LINES, Line, Traits
from distobs.protocol import layout, slots
from distobs.protocol.shapes import RawFrame

LEAST_INPUT_SHARE = 0.05  # of the time since the last look, for a loader's workers to be sampled
WORKER_SAMPLES = 10  # at each look
_DUMP_SECONDS = 2.0
_PART_OF_ACTIVITY = {"saving": "checkpoint", "gathering": "checkpoint", "computing": "compute"}


def ways_of(rank: Rank) -> RankWays:
    rank.sampled.observe(rank.file)
    called = rank.file.slot(slots.ASIDE_SITES) or {"savers": []}
    sites = rank.sampled.sites.copy()
    totals: Counter[str] = Counter()
    for part, site in (("checkpoint", called.get("checkpoint")), ("evaluation", called.get("evaluation"))):
        if site:  # as good as a sample, and there is one however short they are
            sites[Sampled(part, tuple(site[:2]))] += 1
            totals[part] += 1
    for activity, count in rank.sampled.counts.items():
        totals[_PART_OF_ACTIVITY.get(activity, activity)] += count
    by_line: defaultdict[tuple[str, RawFrame], Counter[tuple[RawFrame, ...]]] = defaultdict(Counter)
    for (activity, (own, *inner)), count in sites.items():
        by_line[_PART_OF_ACTIVITY.get(activity, activity), own][tuple(inner)] += count
    lines: defaultdict[str, list[Line]] = defaultdict(list)
    for (part, own), inside in sorted(by_line.items(), key=lambda each: -each[1].total()):
        if part in (*STEP_PARTS, IN_WORKER) and len(lines[part]) < MAX_LINES:
            lines[part].append(_line(rank, own, inside, totals[part], worker=part == IN_WORKER))
    lines["input"] += lines.pop(IN_WORKER, [])
    return RankWays(_traits(rank, called["savers"]), dict(lines), _spawners_command(rank))


def _spawners_command(rank: Rank) -> list[str]:
    parent = rank.identity["launcher"] if "--multiprocessing-fork" in rank.process.command else ""
    if not runtime.is_alive(parent):
        return []
    return mask_command(procfs.command(int(parent.partition("-")[0])), rank.secrets)


def _line(rank: Rank, own: RawFrame, inside: Counter[tuple[RawFrame, ...]], total: int, worker: bool) -> Line:
    (frame,) = rank.frames([own])
    called = (f"{function} ({library_path(file) or file})" for file, _, function in inside.most_common(1)[0][0])
    return Line(
        file=frame.file,
        line=int(min(max(0, frame.line), LARGEST_AMOUNT)),
        function=frame.function,
        text=frame.text,
        share=inside.total() / total,
        samples=inside.total(),
        inside=next(called, ""),
        worker=worker,
    )


def _traits(rank: Rank, savers: list[str]) -> Traits:
    def count(cell: int) -> int:
        return int(min(max(0.0, rank.cells[cell]), LARGEST_AMOUNT))

    model = rank.model
    has_ddp = model is not None and model.replica_group is not None
    return Traits(
        loader_workers=count(layout.LOADER_WORKERS) - 1 if count(layout.LOADER_WORKERS) else None,
        reductions_per_step=round(count(layout.REDUCING_PASSES) / max(1, count(layout.STEPS)), 2) if has_ddp else 0.0,
        checkpoints=count(layout.CHECKPOINTS),
        savers=savers,
        evaluations=count(layout.EVALUATIONS),
        compiles=count(layout.COMPILES),
        recompiles=count(layout.RECOMPILES),
    )


class WorkerSampler:
    """Samples the workers of one rank at a time with py-spy, in the background. One for each node."""

    def __init__(self, spy: Spy) -> None:
        self._spy = spy
        self._sampling: asyncio.Task[None] | None = None
        self._looked_at = time.monotonic()
        self._waited: dict[str, float] = {}  # for input, until then, by process

    def sample_some(self, ranks: list[Rank]) -> None:
        """Of the rank that has waited longest for them since the last call, if that matters."""
        now = time.monotonic()
        loading = [rank for rank in ranks if not rank.gone and rank.cells[layout.LOADER_WORKERS] > 1]
        waited = {rank.process.key: rank.accountant.input_seconds for rank in loading}
        lately = {key: seconds - self._waited.get(key, 0.0) for key, seconds in waited.items()}
        rank = max(loading, key=lambda rank: lately[rank.process.key], default=None)
        matters = rank is not None and lately[rank.process.key] >= LEAST_INPUT_SHARE * (now - self._looked_at)
        if rank is not None and matters and (self._sampling is None or self._sampling.done()):
            self._sampling = tasks.spawn(self._sample(rank))
        self._waited = waited
        self._looked_at = now

    async def _sample(self, rank: Rank) -> None:
        for _ in range(WORKER_SAMPLES):
            children = [] if rank.gone else rank.process.python_children()
            if workers := list(filter(procfs.is_loader_worker, children)) or children:
                await self._sample_one(rank, random.choice(workers))
            await asyncio.sleep(random.uniform(0, 0.2))  # an even pause could keep time with the step

    async def _sample_one(self, rank: Rank, pid: int) -> None:
        threads = await stacks.child_threads(pid, rank, self._spy, _DUMP_SECONDS)
        if threads and threads[0].role == "loader":
            frames = [(frame.file, frame.line, frame.function) for frame in threads[0].frames]
            rank.sampled.add(IN_WORKER, site_of(frames))
