"""/compile: what torch.compile did with each function, what that cost, and which ranks fared differently."""

from __future__ import annotations

import asyncio
import os
import time
from dataclasses import dataclass

from distobs.aggregator.cluster.slot_reading import read_slots
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import RankState
from distobs.model.text import duration, plural, sentence
from distobs.protocol import slots
from distobs.protocol.compile_report import CompileReport
from distobs.protocol.wire import Answer
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult
from distobs.web.views import compile_groups
from distobs.web.views.compile_groups import JobFunction, Spread, site, spread

MAX_FUNCTIONS = 100
MAX_IN_PROGRESS = 8
MAX_NAMED = 3  # functions, for each kind of trouble in the verdict


@dataclass
class _CompilingRanks:
    """Ranks that are in the same phase of compiling one function."""

    function: str | None
    phase: str
    ended: bool
    ranks: list[int]
    seconds: float | None = None  # the longest; None if they have ended


async def compilations(request: PageRequest) -> PageResult:
    reading = await read_slots(request.job.fan_out, slots.COMPILE_REPORT, request.ranks, request.timeout)
    states = request.job.snapshot().ranks
    reports = {}
    for rank, report in reading.documents.items():
        if rank in states and "compile" in states[rank].blind:
            reading.failures[rank] = Answer.failure("absent", states[rank].why_off("compile"))
        elif report:
            reports[rank] = report
        else:
            reading.failures[rank] = Answer.failure("missing", "it has not loaded torch yet")
    data = await asyncio.to_thread(summarise, reports, states)
    return PageResult("compile.html", data, request.ranks, reading.failures)


def summarise(reports: dict[int, CompileReport], states: dict[int, RankState]) -> dict[str, object]:
    functions = compile_groups.functions(reports)
    in_progress = _in_progress(reports, states)
    troubles = _troubles(functions)
    if muted := [rank for rank, report in reports.items() if report["unreported"]]:
        troubles.append(
            f"Compilations on {name_ranks(muted)} are missing: torch._dynamo.config.log_compilation_metrics is off."
        )
    verdict = [*map(_describe, in_progress), *troubles]
    seconds = spread({rank: report["seconds"] for rank, report in reports.items()}) if reports else None
    lost = spread({rank: report["lost_seconds"] for rank, report in reports.items()}) if reports else None
    if seconds and lost and (functions or seconds["max"]):
        verdict.append(_cost(seconds, lost, functions, len(reports)))
    status = "healthy" if reports else "unknown"
    stages = sorted({stage for report in reports.values() for stage in report["stages"]})
    return {
        "status": "warning" if troubles or any(each.ended for each in in_progress) else status,
        "verdict": verdict or ["Nothing has been compiled with torch.compile." if reports else "No rank has reported."],
        "seconds": seconds,
        "lost_seconds": lost,
        "phases": {
            stage: spread({rank: each["stages"].get(stage, 0.0) for rank, each in reports.items()}) for stage in stages
        },
        "in_progress": in_progress,
        "differing_ranks": sorted({rank for function in functions for rank in function["differing_ranks"]}),
        "incomplete_ranks": [rank for rank, report in reports.items() if not report["whole"]],
        "functions": functions[:MAX_FUNCTIONS],
        "functions_left_out": len(functions[MAX_FUNCTIONS:]),
    }


def _in_progress(reports: dict[int, CompileReport], states: dict[int, RankState]) -> list[_CompilingRanks]:
    groups: dict[tuple[object, ...], _CompilingRanks] = {}
    for rank, report in reports.items():
        ended = rank in states and not states[rank].alive
        for each in report["in_progress"]:
            facts = (each["function"], each["phase"], ended)
            group = groups.setdefault(facts, _CompilingRanks(*facts, ranks=[]))
            group.ranks.append(rank)
            if not ended:
                group.seconds = max(group.seconds or 0.0, time.time() - each["since"])
    return sorted(groups.values(), key=lambda group: (not group.ended, len(group.ranks)))[:MAX_IN_PROGRESS]


def _describe(group: _CompilingRanks) -> str:
    who = sentence(name_ranks(group.ranks))
    what = f"{group.function or 'a function'} (phase {group.phase})"
    if group.seconds is None:
        return f"{who} ended while compiling {what}."
    return f"{who} {'has' if len(group.ranks) == 1 else 'have'} been compiling {what} for {duration(group.seconds)}."


def _troubles(functions: list[JobFunction]) -> list[str]:
    limits = []
    failures = []
    recompiles = []
    differences = []
    for function in functions:
        name = f"{function['name']} ({os.path.basename(function['file'])}:{function['line']})"
        groups = function["groups"]
        worst = max(groups, key=lambda group: (group["gave_up"], group["recompiles"]))
        guard = f" The last guard that failed: {worst['guards'][-1]['condition']}" if worst["guards"] else ""
        if ranks := [rank for group in groups if group["gave_up"] for rank in group["ranks"]]:
            limits.append(f"{name} reached the recompile limit on {name_ranks(ranks)}.{guard}")
        elif worst["recompiles"] > 1:  # once is how torch finds out that a dimension is dynamic
            recompiles.append(
                f"{name} was recompiled {worst['recompiles']} times on {name_ranks(worst['ranks'])}, "
                f"which lost {duration(worst['lost_seconds']['max'])}.{guard}"
            )
        if failed := [group for group in groups if group["failures"]]:
            failure = failed[0]["failures"][-1]
            ranks = [rank for group in failed for rank in group["ranks"]]
            failures.append(f"{name} failed to compile on {name_ranks(ranks)}. {failure['type']}: {failure['message']}")
        if function["differing_ranks"]:
            differences.append(f"{sentence(name_ranks(function['differing_ranks']))} differed in compiling {name}.")
    return [line for lines in (limits, failures, recompiles, differences) for line in lines[:MAX_NAMED]]


def _cost(seconds: Spread, lost: Spread, functions: list[JobFunction], ranks: int) -> str:
    breaks = {site(each) for function in functions for group in function["groups"] for each in group["graph_breaks"]}
    slowest = f" on the slowest rank ({seconds['max_rank']})" if ranks > 1 else ""
    text = f"Compiling {plural(len(functions), 'function')} took {duration(seconds['max'])}{slowest}."
    if lost["max"]:
        text += f" Rank {lost['max_rank']} lost {duration(lost['max'])} to recompiles and failures."
    text += f" The graph breaks at {plural(len(breaks), 'line')}." if breaks else " No graph break was seen."
    if ranks > 1 and not any(function["differing_ranks"] for function in functions):
        text += " All ranks agree."
    return text


_MENU = MenuEntry(Heading.CAUSE, "Compile", "recompiles and graph breaks")
ROUTES = [Page("/compile", "Compile", compilations, Level.READ, _MENU, most_ranks=None)]
