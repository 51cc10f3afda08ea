"""Grouped stacks from any subject, and their form in a terminal."""

from __future__ import annotations

from itertools import groupby

from msgspec import Struct
from rich.cells import cell_len
from rich.text import Text

from distobs.cli import terminal
from distobs.cli.errors import CannotTell
from distobs.cli.subjects import Subject
from distobs.cli.terminal import one_line, wrapped
from distobs.model.frames.last_stacks import shown_stacks
from distobs.model.frames.origin import MACHINERY, USER, origin
from distobs.model.frames.stacks import SameFrames, group_stacks
from distobs.model.ranks import format_ranks, name_ranks, parse_ranks
from distobs.model.snapshot import Frame, Thread
from distobs.model.text import plural, sentence

MAX_GROUPS = 32
MAX_FRAMES = 40


class ListedGroup(Struct):
    ranks: list[int]
    source: str
    threads: list[Thread]
    between_calls: bool = False


class ListedFailure(Struct):
    rank: int
    reason: str
    message: str


class StackListing(Struct):
    """The part of /api/v1/stacks that every subject has."""

    run_id: str
    groups: list[ListedGroup]
    failed: list[ListedFailure]


def fetch(subject: Subject, chosen: str | None) -> StackListing:
    world_size = subject.diagnosis.world_size
    try:
        ranks = list(range(world_size)) if chosen is None else parse_ranks(chosen, world_size)
    except ValueError as error:
        raise CannotTell(f"--ranks: {error}") from None
    if subject.job is not None:
        query = "" if chosen is None else f"?ranks={format_ranks(ranks)}"
        return subject.job.read(f"/api/v1/stacks{query}", StackListing)
    if subject.snapshot is None:
        run = f"run {subject.diagnosis.run_id} ({subject.diagnosis.state})"
        why = f"{run} has saved no stacks here: only incident bundles hold them, and this is the run's record."
        findings = [one_line(terminal.headline(finding).text) for finding in subject.diagnosis.findings]
        raise CannotTell("\n  ".join([why, *findings, *subject.notes]))
    taken = shown_stacks(subject.snapshot, ranks)
    groups = group_stacks({rank: stacks for rank, stacks in taken.items() if stacks.threads})
    failed = [ListedFailure(rank, "error", stacks.error) for rank, stacks in taken.items() if stacks.error]
    told = {failure.rank for failure in failed} | {rank for members, _ in groups for rank in members}
    failed += [ListedFailure(rank, "missing", "no stack was taken") for rank in ranks if rank not in told]
    listed = [ListedGroup(members, stacks.source, stacks.threads, stacks.between_calls) for members, stacks in groups]
    return StackListing(subject.diagnosis.run_id, listed, failed)


def lines(subject: Subject, listing: StackListing, everything: bool) -> list[Text]:
    diagnosis = subject.diagnosis
    out = wrapped(terminal.heading(diagnosis, subject.source, subject.is_past))
    for finding in diagnosis.findings:
        out += wrapped(*terminal.headline(finding))
    if remark := terminal.remark(diagnosis):
        out += wrapped(*remark)
    culprits = {rank for finding in diagnosis.findings for rank in finding.ranks}
    groups = listing.groups if everything else _by_training_thread(listing.groups)
    groups = sorted(groups, key=lambda group: (culprits.isdisjoint(group.ranks), len(group.ranks), group.ranks))
    for group in groups[:MAX_GROUPS]:
        count = f" ({len(group.ranks)} ranks)" if len(group.ranks) > 1 else ""
        idle = ": idle, between calls" if group.between_calls else ""
        out += [Text(), *wrapped(sentence(name_ranks(group.ranks)) + count + idle, "bold")]
        for thread in sorted(group.threads, key=lambda thread: thread.role != "training"):
            out += _thread(thread, everything)
    if left := [rank for group in groups[MAX_GROUPS:] for rank in group.ranks]:
        out += [Text(), *wrapped(f"Not shown: {name_ranks(left)}. Choose some with --ranks.")]
    by_message: dict[str, list[int]] = {}
    for failure in listing.failed:
        by_message.setdefault(failure.message, []).append(failure.rank)
    for message, ranks in list(by_message.items())[:MAX_GROUPS]:
        out += [Text(), *wrapped(f"{sentence(name_ranks(ranks))}: {message}", "yellow")]
    if subject.notes:
        out.append(Text())
    return out + [line for note in subject.notes for text in note.splitlines() for line in wrapped(text)]


def _by_training_thread(groups: list[ListedGroup]) -> list[ListedGroup]:
    """Joins groups by that thread alone. Another is kept if it is in the user's code, alike on all of the group."""
    same = SameFrames()
    joined: dict[object, ListedGroup] = {}
    for group in groups:
        training = [thread for thread in group.threads if thread.role == "training"] or group.threads[:1]
        others = [t for t in group.threads if t not in training and any(origin(f.file) == USER for f in t.frames)]
        ending = training[0].name if training and group.source == "crash" else ""  # it names the exception
        key = (group.between_calls, ending, *(same.key(thread.frames) for thread in training))
        first = joined.setdefault(key, ListedGroup([], group.source, training + others, group.between_calls))
        first.ranks += group.ranks
        shared = {same.key(thread.frames) for thread in training + others}
        first.threads = [thread for thread in first.threads if same.key(thread.frames) in shared]
    return list(joined.values())


def _thread(thread: Thread, everything: bool) -> list[Text]:
    """A thread's frames, innermost first. That one always shows, and so does the one that the user's code called."""
    notes = [] if thread.role in ("", "other") else [thread.role]
    if thread.holds_gil:
        notes.append("holds the GIL")
    out = wrapped(f"{thread.name} ({', '.join(notes)})" if notes else thread.name, "cyan", indent=2)
    frames = thread.frames
    kept = [
        everything or at == 0 or any(origin(each.file) != MACHINERY for each in frames[at : at + 2])
        for at in range(len(frames))
    ]
    allowed = len(frames) if everything else MAX_FRAMES
    for keep, run in groupby(zip(kept, frames, strict=True), key=lambda pair: pair[0]):
        stretch = [frame for _, frame in run]
        shown = stretch[:allowed] if keep else []
        allowed -= len(shown)
        out += [line for frame in shown for line in _frame(frame)]
        if hidden := len(stretch) - len(shown):
            out.append(Text(f"    ... {plural(hidden, 'frame')}", "dim"))
    return out


def _frame(frame: Frame) -> list[Text]:
    cells = terminal.width() - 4
    place = one_line(f"{frame.file.rpartition('-packages/')[2]}:{frame.line} in {frame.function}")
    if cell_len(place) > cells:  # the end of a path says most
        place = place[-cells:]
        while cell_len(place) > cells - 3:
            place = place[1:]
        place = f"...{place}"
    if origin(frame.file) != USER:
        return [Text(f"    {place}", "dim")]
    return [Text(f"  > {place}", "bold"), *wrapped(frame.text.strip(), indent=6)[:2]]
