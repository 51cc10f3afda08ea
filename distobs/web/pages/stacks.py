"""/stacks: where the ranks stand, as one tree with the odd branch first."""

from __future__ import annotations

import re

from distobs.diagnosis.wording import at, subject, verb
from distobs.model.findings import Finding
from distobs.model.frames.origin import USER, origin
from distobs.model.frames.stacks import SameFrames, StackGroup, as_traceback, join_groups
from distobs.model.snapshot import Stacks
from distobs.model.text import sentence
from distobs.protocol.requests import TakeStacks
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import MAX_RANKS, Page, PageRequest, PageResult, by_rank
from distobs.web.views.stack_tree import TreeStack, merge

MAX_TRAINING_FRAMES = 1000
MAX_OTHER_FRAMES = 100
MAX_OTHER_THREADS = 16


async def stacks(request: PageRequest) -> PageResult:
    raw = request.query.flag("raw")
    gathered = await request.job.fan_out.ask(TakeStacks(), request.ranks, request.timeout)
    groups = [group for group in join_groups(gathered.result) if group.stacks.threads]

    def texts(most: int | None = None) -> dict[int, str]:
        written = [(ranks, as_traceback(found)) for ranks, found in groups]
        return dict(sorted((rank, text) for ranks, text in written for rank in ranks)[:most])

    data = {"groups": [_group(ranks, found) for ranks, found in groups]}
    beyond = sorted(rank for ranks, _ in groups for rank in ranks)[MAX_RANKS:] if raw else []
    shown = {"texts": texts(MAX_RANKS), "beyond": beyond} if raw else trees(groups, request.job.verdict.findings)
    template = "texts.html" if raw else "stacks.html"
    return PageResult(template, data, request.ranks, gathered.failures, shown, lambda: by_rank(texts()))


def trees(groups: list[StackGroup], findings: list[Finding]) -> dict[str, object]:
    """What the template shows: one tree of the training threads, and one for each other kind of thread."""
    seen = {rank for ranks, _ in groups for rank in ranks}
    finding = next((each for each in findings if seen.intersection([*each.ranks, *each.waiting_ranks])), None)
    culprits = seen.intersection(finding.ranks) if finding else set()
    training: list[TreeStack] = []
    others: dict[str, list[TreeStack]] = {}
    same = SameFrames()
    for ranks, found in groups:
        for thread in found.threads:
            # A group carries the threads of one of its ranks, so only for a lone rank is the GIL's holder known.
            with_gil = ranks if thread.holds_gil and len(ranks) == 1 else []
            stack = TreeStack(ranks, same(thread.frames), same.key(thread.frames), with_gil=with_gil)
            if thread.role == "training":
                stack.ended = found.source == "crash"
                stack.raised = found.raised
                training.append(stack)
            else:
                others.setdefault(re.sub(r"^Thread-\d+", "Thread", thread.name), []).append(stack)
    idle = {rank for ranks, found in groups if found.between_calls for rank in ranks}
    has_gil = {kind: any(stack.with_gil for stack in others[kind]) for kind in others}
    kinds = sorted(others, key=lambda kind: (not has_gil[kind], kind))
    return {
        "finding": finding,
        "culprits": culprits,
        "lead": _lead_with_idle(training, culprits, idle),
        "without_training_thread": sorted(seen.difference(*(stack.ranks for stack in training))) if training else [],
        "tracebacks": sorted(rank for stack in training if stack.raised for rank in stack.ranks),
        "tree": merge(training, culprits, MAX_TRAINING_FRAMES) if training else None,
        "others": [
            (kind, merge(others[kind], culprits, MAX_OTHER_FRAMES), has_gil[kind]) for kind in kinds[:MAX_OTHER_THREADS]
        ],
        "more_threads": len(kinds[MAX_OTHER_THREADS:]),
    }


def _lead_with_idle(training: list[TreeStack], culprits: set[int], idle: set[int]) -> str:
    if not idle:
        return _lead(training, culprits)
    at_work = [stack for stack in training if idle.isdisjoint(stack.ranks)]
    resting = f"{subject(sorted(idle), 'is', 'are')} idle, between calls."
    return f"{resting} {_lead(at_work, culprits)}" if at_work else resting


def _lead(training: list[TreeStack], culprits: set[int]) -> str:
    by_line: dict[str, list[int]] = {}
    for stack in training:
        by_line.setdefault(at(stack.frames), []).extend(stack.ranks)
    lines = sorted(by_line, key=lambda line: (culprits.isdisjoint(by_line[line]), len(by_line[line])))
    if not lines:
        return "No training thread could be read."
    ended = {rank for stack in training if stack.ended for rank in stack.ranks}
    raised = {rank: stack.raised for stack in training if stack.raised for rank in stack.ranks}

    def stands(line: str) -> str:
        ranks = by_line[line]
        if len(kinds := {raised.get(rank, "") for rank in ranks}) == 1 and (kind := kinds.pop()):
            return f"{verb(ranks, 'raised', 'raised')} {kind} at {line}"
        return f"{verb(ranks, 'ended', 'ended') if ended.issuperset(ranks) else verb(ranks, 'is', 'are')} at {line}"

    if len(lines) == 1:
        return f"{sentence(stands(lines[0]))}."
    rest = [rank for line in lines[1:-1] for rank in by_line[line]]
    elsewhere = f" {subject(rest, 'is', 'are')} elsewhere." if rest else ""
    return f"{sentence(stands(lines[0]))}; {stands(lines[-1])}.{elsewhere}"


def _group(ranks: list[int], found: Stacks) -> dict[str, object]:
    return {
        "ranks": ranks,
        "source": found.source,
        "raised": found.raised or None,
        "between_calls": found.between_calls,
        "threads": _threads(found),
    }


def _threads(found: Stacks) -> list[dict[str, object]]:
    return [
        {
            "name": thread.name,
            "role": thread.role,
            "holds_gil": thread.holds_gil,
            "frames": [
                {"file": f.file, "line": f.line, "function": f.function, "text": f.text, "user": origin(f.file) == USER}
                for f in thread.frames
            ],
        }
        for thread in found.threads
    ]


_MENU = MenuEntry(Heading.CAUSE, "Stacks", "where each rank stands")
_PAGE = Page("/stacks", "Stacks", stacks, Level.READ, _MENU, arguments=("raw",), most_ranks=None)
ROUTES = [_PAGE, _PAGE.json_endpoint("/api/v1/stacks")]
