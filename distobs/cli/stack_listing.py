"""Grouped stacks from any subject, and their form in a terminal."""

from __future__ import annotations

from itertools import groupby

from msgspec import Struct
from rich.cells import cell_len
from rich.text import Text

from distobs.agent.node import group_stacks
from distobs.cli import terminal
from distobs.cli.options import CannotTell
from distobs.cli.targets import Subject
from distobs.cli.terminal import one_line, wrapped
from distobs.model.origin import MACHINERY, USER, origin
from distobs.model.ranks import format_ranks, name_ranks, parse_ranks
from distobs.model.snapshot import Frame, Thread
from distobs.model.text import plural, sentence

MAX_GROUPS = 32
MAX_FRAMES = 40


class Group(Struct):
    ranks: list[int]
    source: str
    threads: list[Thread]


class Failure(Struct):
    rank: int
    reason: str
    message: str


class Listing(Struct):
    """The part of /api/v1/stacks that every subject has."""

    run_id: str
    groups: list[Group]
    failed: list[Failure]


def fetch(subject: Subject, chosen: str | None) -> Listing:
    world_size = subject.diagnosis.world_size
    try:
        ranks = list(range(world_size)) if chosen is None else parse_ranks(chosen, world_size)
    except ValueError as error:
        raise CannotTell(f"--ranks: {error}") from None
    if subject.job is not None:
        return subject.job.read("/api/v1/stacks" + f"?ranks={format_ranks(ranks)}" * (chosen is not None), Listing)
    details = subject.snapshot.details if subject.snapshot else {}
    taken = {rank: stacks for rank in ranks if rank in details and (stacks := details[rank].stacks)}
    groups = group_stacks([([rank], stacks) for rank, stacks in taken.items() if stacks.threads])
    failed = [Failure(rank, "error", stacks.error) for rank, stacks in taken.items() if stacks.error]
    told = {failure.rank for failure in failed} | {rank for members, _ in groups for rank in members}
    failed += [Failure(rank, "missing", "no stack was taken") for rank in ranks if rank not in told]
    return Listing(subject.diagnosis.run_id, [Group(members, s.source, s.threads) for members, s in groups], failed)


def lines(subject: Subject, listing: Listing, everything: bool) -> list[Text]:
    diagnosis = subject.diagnosis
    out = wrapped(terminal.heading(diagnosis, subject.source))
    for text, style in [*map(terminal.headline, diagnosis.findings), *terminal.without_findings(diagnosis)]:
        out += wrapped(text, style)
    culprits = {rank for finding in diagnosis.findings for rank in finding.ranks}
    groups = listing.groups if everything else _by_training_thread(listing.groups)
    groups = sorted(groups, key=lambda group: (culprits.isdisjoint(group.ranks), len(group.ranks), group.ranks))
    for group in groups[:MAX_GROUPS]:
        count = f" ({len(group.ranks)} ranks)" * (len(group.ranks) > 1)
        out += [Text(), *wrapped(sentence(name_ranks(group.ranks)) + count, "bold")]
        for thread in sorted(group.threads, key=lambda thread: thread.role != "training"):
            out += _thread(thread, everything)
    if left := [rank for group in groups[MAX_GROUPS:] for rank in group.ranks]:
        out += [Text(), *wrapped(f"Not shown: {name_ranks(left)}. Choose some with --ranks.")]
    by_message: dict[str, list[int]] = {}
    for failure in listing.failed:
        by_message.setdefault(failure.message, []).append(failure.rank)
    for message, ranks in list(by_message.items())[:MAX_GROUPS]:
        out += [Text(), *wrapped(f"{sentence(name_ranks(ranks))}: {message}", "yellow")]
    out += [Text()] * bool(subject.notes)
    return out + [line for note in subject.notes for text in note.splitlines() for line in wrapped(text)]


def _by_training_thread(groups: list[Group]) -> list[Group]:
    """Other threads are kept where they are in the user's code, and at the same lines on all of the group."""
    joined: dict[object, Group] = {}
    for group in groups:
        training = [thread for thread in group.threads if thread.role == "training"] or group.threads[:1]
        others = [t for t in group.threads if t not in training and any(origin(f.file) == USER for f in t.frames)]
        first = joined.setdefault(_places(training), Group([], group.source, training + others))
        first.ranks += group.ranks
        shared = {_places([thread]) for thread in training + others}
        first.threads = [thread for thread in first.threads if _places([thread]) in shared]
    return list(joined.values())


def _places(threads: list[Thread]) -> tuple[tuple[str, int], ...]:
    return tuple((frame.file, frame.line) for thread in threads for frame in thread.frames)


def _thread(thread: Thread, everything: bool) -> list[Text]:
    """Innermost first. The innermost frame always shows, and so does the one that the user's code called."""
    notes = [
        note for note in (thread.role * (thread.role != "other"), "holds the GIL" * bool(thread.holds_gil)) if note
    ]
    out = wrapped(thread.name + f" ({', '.join(notes)})" * bool(notes), "cyan", indent=2)
    frames = thread.frames
    kept = [
        everything or at == 0 or any(origin(each.file) != MACHINERY for each in frames[at : at + 2])
        for at in range(len(frames))
    ]
    shown = 0
    for keep, run in groupby(zip(kept, frames, strict=True), key=lambda pair: pair[0]):
        stretch = [frame for _, frame in run]
        room = len(stretch) if everything else max(0, MAX_FRAMES - shown) * keep
        out += [line for frame in stretch[:room] for line in _frame(frame)]
        shown += len(stretch[:room])
        if stretch[room:]:
            out.append(Text(f"    ... {plural(len(stretch[room:]), 'frame')}", "dim"))
    return out


def _frame(frame: Frame) -> list[Text]:
    mine, room = origin(frame.file) == USER, terminal.width() - 4
    place = one_line(f"{frame.file.rpartition('-packages/')[2]}:{frame.line} in {frame.function}")
    if cell_len(place) > room:  # the end of a path says most
        place = place[-room:]
        while cell_len(place) > room - 3:
            place = place[1:]
        place = f"...{place}"
    out = [Text(f"  > {place}", "bold") if mine else Text(f"    {place}", "dim")]
    return out + wrapped(frame.text.strip(), indent=6)[:2] if mine else out
