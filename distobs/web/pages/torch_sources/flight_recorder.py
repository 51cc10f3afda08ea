"""/fr_trace and its kin: the ranks' flight-recorder entries, lined up by group and sequence number."""

from __future__ import annotations

import re
from typing import Any

from distobs.diagnosis.analysis.view import sides
from distobs.model.ranks import format_ranks, from_runs
from distobs.web.pages.page import Asking, Result, by_rank, split
from distobs.web.pages.torch_sources.handlers import documents, parsed
from distobs.web.query import bad

ONLY_ACTIVE = "onlyactive=true"
RECENT_PER_GROUP = 50
MAX_PER_GROUP = 200
# Each rank's own input may rightly differ in these.
_UNEVEN = ("all_to_all", "scatter", "gather", "barrier", "coalesced")
Entry = dict[str, Any]


def _backend(asking: Asking) -> str:
    """The query that chooses a back end's recorder."""
    name = asking.query.text("backend") or "gloo"
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise bad("backend", "it must be a back end's name, such as gloo")
    return f"backend={name}"


async def backend_tables(asking: Asking) -> Result:
    return await tables("fr_trace_json", _backend(asking), asking)


async def backend_documents(asking: Asking) -> Result:
    return await documents("fr_trace_json", _backend(asking), asking)


async def dump_file(asking: Asking) -> Result:
    """Each rank writes its recorder to a file on its own node, where `TORCH_FR_DUMP_TEMP_FILE` says."""
    answers = await asking.job.fan_out.handler("fr_dump_file", asking.ranks, asking.timeout, _backend(asking))
    good, failures = split(answers)
    texts = {rank: answer.text for rank, answer in good.items()}
    return Result("texts.html", {"ranks": texts}, lambda: by_rank(texts), asking.ranks, failures, {"texts": texts})


async def tables(handler: str, query: str, asking: Asking) -> Result:
    dumps, failures = parsed(await asking.job.fan_out.handler(handler, asking.ranks, asking.timeout, query))
    states = asking.job.snapshot().ranks
    groups: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}
    transfers = []
    for rank, dump in dumps.items():
        # The recorder's own list of members is unusable on gloo, so they come from the probe.
        known = (
            {name.partition("#")[0]: from_runs(group.members) for name, group in states[rank].groups.items()}
            if rank in states
            else {}
        )
        for entry in dump.get("entries", ()):
            name, description = entry["process_group"][:2]
            members = known.get(name, [])
            key = (name, tuple(members[:2]))
            group = groups.setdefault(key, {"name": name, "description": description, "ranks": members, "entries": {}})
            if not entry.get("is_p2p"):
                group["entries"].setdefault(entry["collective_seq_id"], {})[rank] = entry
            elif not entry.get("retired"):
                transfers.append({"rank": rank, "group": name, "op": entry["profiling_name"], "input": _input(entry)})
    # With only unfinished entries at hand, a rank that lacks one may just as well have finished it.
    whole = {rank for rank, dump in dumps.items() if query != ONLY_ACTIVE and not _omits_the_finished(dump)}
    for group in groups.values():
        expected = [rank for rank in group["ranks"] if rank in whole]
        group["collectives"] = _rows(group.pop("entries"), expected)
    data = {"groups": list(groups.values()), "transfers": transfers}
    return Result("flight_recorder.html", data, lambda: _text(data), asking.ranks, failures)


def _omits_the_finished(dump: dict[str, Any]) -> bool:
    finished_some = any(
        int(each.get("last_completed_collective", 0)) > 0 for each in dump.get("pg_status", {}).values()
    )
    return finished_some and not any(entry.get("retired") for entry in dump.get("entries", ()))


def _input(entry: Entry) -> str:
    return ", ".join(
        f"{dtype}{sizes}"
        for dtype, sizes in zip(entry.get("input_dtypes", ()), entry.get("input_sizes", ()), strict=False)
    )[:200]


def _rows(entries: dict[int, dict[int, Entry]], members: list[int]) -> list[dict[str, Any]]:
    """The newest first: the recent ones, and any older one that did not go well."""
    latest = {rank: seq for seq in sorted(entries) for rank in entries[seq]}
    rows = []
    for age, seq in enumerate(sorted(entries, reverse=True)):
        issued = entries[seq]

        def form(rank: int, issued: dict[int, Entry] = issued) -> tuple[str, str]:
            name = issued[rank]["profiling_name"]
            return name, "" if any(part in name for part in _UNEVEN) else _input(issued[rank])

        parts = sides(issued, form)
        pending = sorted(rank for rank, entry in issued.items() if not entry.get("retired"))
        missing = [rank for rank in members if latest.get(rank, 0) < seq]
        state = "mismatch" if len(parts) > 1 else "in flight" if pending or missing else "completed"
        if age < RECENT_PER_GROUP or state != "completed":
            calls = [
                {"ranks": part, "op": issued[part[0]]["profiling_name"], "input": _input(issued[part[0]])}
                for part in parts
            ]
            rows.append({"seq": seq, "state": state, "calls": calls, "pending": pending, "missing": missing})
    return rows if len(rows) <= MAX_PER_GROUP else rows[: MAX_PER_GROUP // 2] + rows[-MAX_PER_GROUP // 2 :]


def _text(data: dict[str, Any]) -> str:
    lines = []
    for group in data["groups"]:
        lines.append(
            f"=== Group {group['name']} ({group['description']}), ranks {format_ranks(group['ranks']) or 'unknown'} ==="
        )
        for row in group["collectives"]:
            calls = "; ".join(f"{call['op']} {call['input']} on {format_ranks(call['ranks'])}" for call in row["calls"])
            missing = f"; not issued by {format_ranks(row['missing'])}" if row["missing"] else ""
            lines.append(f"{row['seq']:>8}  {row['state']:<9}  {calls}{missing}")
    lines += [
        f"rank {each['rank']}: {each['op']} {each['input']} in group {each['group']}" for each in data["transfers"]
    ]
    return "\n".join(lines or ["No operation is on record."]) + "\n"
