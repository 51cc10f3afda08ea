"""Gathers a bundle from the live job, and keeps the folder of bundles within its bounds."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from distobs import __version__
from distobs.aggregator.incidents import bundle
from distobs.aggregator.job import Job
from distobs.host.runtime import write_atomically
from distobs.model.findings import Diagnosis
from distobs.model.frames.last_stacks import shown_stacks
from distobs.model.frames.stacks import as_traceback, group_stacks
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Snapshot
from distobs.protocol.requests import ReadEnvironment, ReadStderr, StderrTail

MAX_RANKS_ATTACHED = 64
MAX_KEPT_BYTES = 1 << 30
MAX_KEPT_IN_ALL = 500
_NAME = re.compile(r"incident-(\d+)(-\w+|)\.zip")
_FETCH_SECONDS = 1.5


@dataclass
class Saved:
    name: str
    size: int
    saved_at: float  # by the wall clock, as a file's time is
    summary: str = ""

    @property
    def age(self) -> float:
        return max(1.0, time.time() - self.saved_at)


async def gather(job: Job, snapshot: Snapshot, diagnosis: Diagnosis) -> bytes:
    """Makes a bundle. What is attached is taken from the culprits first, then from other ranks."""
    named = [rank for finding in diagnosis.findings for rank in (*finding.ranks[:32], *finding.waiting_ranks[:8])]
    known = [rank for rank in dict.fromkeys([*named, *snapshot.ranks]) if rank in snapshot.ranks]
    ranks = sorted(known[:MAX_RANKS_ATTACHED])
    living = [rank for rank in ranks if snapshot.ranks[rank].ending is None]
    environments, tails, gloo, nccl = await asyncio.gather(
        job.fan_out.ask(ReadEnvironment(), ranks, _FETCH_SECONDS),
        job.fan_out.ask(ReadStderr(), ranks, _FETCH_SECONDS),
        job.fan_out.handler("fr_trace_json", living, _FETCH_SECONDS),
        job.fan_out.handler("dump_nccl_trace_json", living, _FETCH_SECONDS),
    )
    by_rank = {rank: environment._asdict() for rank, environment in environments.result.items()}
    attachments = {
        "stacks.txt": _stacks_text(snapshot).encode(errors="replace"),
        "environment.json": msgspec.json.format(msgspec.json.encode(by_rank)),
    }
    if tails.result:
        attachments[bundle.STDERR] = _stderr_text(tails.result, snapshot, named).encode(errors="replace")
    for folder, answers in (("flight_recorder", gloo), ("flight_recorder_nccl", nccl)):
        attachments |= {
            f"{folder}/rank_{rank}.json": answer.body for rank, answer in answers.items() if not answer.reason
        }
    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    manifest = bundle.Manifest(bundle.FORMAT, bundle.VERSION, created, f"distobs {__version__}")
    commands = (environments.result[rank].command for rank in known if rank in environments.result)
    manifest.command = next(filter(None, commands), [])
    if not manifest.command or "--multiprocessing-fork" in manifest.command:  # the record has the spawner's
        manifest.command = job.books.latest_record().command or manifest.command
    manifest.command = bundle.shortened(manifest.command)
    return await asyncio.to_thread(bundle.pack, manifest, snapshot, diagnosis, attachments)


def _stacks_text(snapshot: Snapshot) -> str:
    stacks = shown_stacks(snapshot)
    sections = [
        (ranks, f"{found.error}\n" if found.error else as_traceback(found)) for ranks, found in group_stacks(stacks)
    ]
    if missing := [rank for rank in range(snapshot.world_size) if rank not in stacks]:
        sections.append((missing, "no stack was taken\n"))
    return "\n".join(f"=== {name_ranks(ranks)} ===\n{text}" for ranks, text in sections)


def _stderr_text(tails: list[StderrTail], snapshot: Snapshot, named: list[int]) -> str:
    """The culprits' files come first."""
    places = {rank: place for place, rank in enumerate(dict.fromkeys(named))}
    sections = []
    for tail in sorted(tails, key=lambda tail: (min(places.get(rank, len(places)) for rank in tail.ranks), tail.ranks)):
        host = snapshot.ranks[tail.ranks[0]].host
        sections.append(f"=== {name_ranks(tail.ranks)}: {tail.path} on {host} ===\n{tail.text}\n")
    return "\n".join(sections)


def save(content: bytes, folder: Path, keep: int, suffix: str = "") -> Path:
    """Writes the run's next bundle, and deletes those that are then over a limit."""
    folder.mkdir(parents=True, exist_ok=True)
    matches = (_NAME.fullmatch(path.name) for path in folder.iterdir())
    numbers = [int(match[1]) for match in matches if match]
    path = folder / f"incident-{max(numbers, default=0) + 1:03}{suffix}.zip"
    write_atomically(path, content)
    own = [each for each in newest_first(folder, depth=0) if _node_of(each) == suffix]
    doomed = own[keep:]
    total = 0
    for count, each in enumerate(newest_first(folder.parent, depth=1)):
        with contextlib.suppress(OSError):
            total += each.stat().st_size
        if total > MAX_KEPT_BYTES or count >= MAX_KEPT_IN_ALL:
            doomed.append(each)
    for each in set(doomed) - {path}:
        with contextlib.suppress(OSError):
            each.unlink()
            each.parent.rmdir()
    return path


def _node_of(path: Path) -> str:
    """The suffix of a bundle that an agent saved on its own."""
    match = _NAME.fullmatch(path.name)
    return match[2] if match else ""


def newest_first(folder: Path, depth: int) -> list[Path]:
    """The bundles that many folders down."""
    found = []
    for path in folder.glob("*/" * depth + "incident-*.zip"):
        with contextlib.suppress(OSError):  # another node may be pruning
            if _NAME.fullmatch(path.name):
                found.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(found, reverse=True)]
