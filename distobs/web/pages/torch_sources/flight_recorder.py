"""/fr_trace and its kin: the ranks' flight-recorder entries, lined up by group and sequence number."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import partial

from distobs.diagnosis.analysis.view import group_by
from distobs.model.channel_names import torch_name_of
from distobs.model.flight_recorder import ListedEntry, list_entries, omits_finished
from distobs.model.ranks import format_ranks, from_runs, name_ranks
from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult
from distobs.web.pages.torch_sources.handlers import fetch_documents, show_documents, show_texts
from distobs.web.query import bad

ONLY_ACTIVE = "onlyactive=true"
RECENT_PER_GROUP = 50
MAX_PER_GROUP = 200
_TAKE_A_BACKEND = ("fr_trace_json", "fr_dump_file")  # the other handlers are asked only for what is unfinished
Entries = dict[int, dict[int, ListedEntry]]  # by sequence number, then by rank


@dataclass
class RecorderCall:
    ranks: list[int]
    op: str
    input: str


@dataclass
class RecorderRow:
    seq: int
    state: str
    calls: list[RecorderCall]
    pending: list[int]
    missing: list[int]


@dataclass
class RecorderTable:
    name: str
    description: str
    ranks: list[int]
    collectives: list[RecorderRow] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)  # members that were not asked, or did not answer


def _query(request: PageRequest, handler: str) -> str:
    if handler not in _TAKE_A_BACKEND:
        return ONLY_ACTIVE
    name = request.query.text("backend") or "gloo"
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise bad("backend", "it must be a back end's name, such as gloo")
    return f"backend={name}"


async def _raw(handler: str, request: PageRequest) -> PageResult:
    return show_documents(request, await fetch_documents(request, handler, _query(request, handler)))


async def _dump_file(request: PageRequest) -> PageResult:
    """Each rank writes its recorder to a file on its own node, where `TORCH_FR_DUMP_TEMP_FILE` says."""
    return await show_texts(request, "fr_dump_file", _query(request, "fr_dump_file"), "texts.html")


async def _tables(handler: str, request: PageRequest) -> PageResult:
    query = _query(request, handler)
    dumps, failures = await fetch_documents(request, handler, query)
    states = request.job.snapshot().ranks
    tables: dict[tuple[object, ...], RecorderTable] = {}
    entries: dict[tuple[object, ...], Entries] = {}
    transfers = []
    for rank, dump in dumps.items():
        # The recorder's own list of members is unusable on gloo, so they come from the probe.
        groups = states[rank].groups if rank in states else {}
        known = {torch_name_of(name): from_runs(group.members) for name, group in groups.items()}
        for entry in list_entries(dump):
            members = known.get(entry.group, [])
            key = (entry.group, *members[:2])
            tables.setdefault(key, RecorderTable(entry.group, entry.group_description, members))
            if not entry.is_transfer:
                entries.setdefault(key, {}).setdefault(entry.seq, {})[rank] = entry
            elif not entry.retired:
                transfers.append({"rank": rank, "group": entry.group, "op": entry.name, "input": entry.input})
    # With only unfinished entries at hand, a rank that lacks one may just as well have finished it.
    whole = {rank for rank, dump in dumps.items() if query != ONLY_ACTIVE and not omits_finished(dump)}
    for key, table in tables.items():
        table.collectives = _rows(entries.get(key, {}), [rank for rank in table.ranks if rank in whole])
        table.unknown = [rank for rank in table.ranks if rank not in dumps]
    listed = list(tables.values())
    nothing = _nothing_listed(sorted(dumps), whole)
    data = {"groups": listed, "transfers": transfers}
    shown = {"nothing": nothing}
    return PageResult(
        "flight_recorder.html", data, request.ranks, failures, shown, lambda: _text(listed, transfers) or f"{nothing}\n"
    )


def _nothing_listed(answered: list[int], whole: set[int]) -> str:
    """What an empty list means."""
    if not answered:
        return "The flight recorder could not be read, so what it holds is not known."
    if whole.issuperset(answered):
        return f"No operation is on record on {name_ranks(answered)}."
    return f"No unfinished operation is on record on {name_ranks(answered)}. Finished ones are not listed here."


def _must_agree(entry: ListedEntry) -> object:
    """Only gloo's gathers and scatters are sure to record a size that is the same on all ranks.

    TorchComms, which calls every back end nccl, and c10d's hook record the arguments: uneven ones, and the root's list.
    """
    op = entry.signature.op
    return op if op.endswith(("gather", "scatter")) and not entry.name.startswith("gloo:") else entry.signature


def _rows(entries: Entries, members: list[int]) -> list[RecorderRow]:
    """The newest first: the recent ones, and any older one that did not go well."""
    latest = {rank: seq for seq in sorted(entries) for rank in entries[seq]}
    rows = []
    for age, seq in enumerate(sorted(entries, reverse=True)):
        issued = entries[seq]
        compared = {rank: _must_agree(entry) for rank, entry in issued.items()}
        parts = group_by(issued, compared.get)
        calls = [RecorderCall(part, issued[part[0]].name, issued[part[0]].input) for part in parts]
        pending = sorted(rank for rank, entry in issued.items() if not entry.retired)
        missing = [rank for rank in members if latest.get(rank, 0) < seq]
        if len(calls) > 1:
            rows.append(RecorderRow(seq, "mismatch", calls, pending, missing))
        elif pending or missing:
            rows.append(RecorderRow(seq, "in flight", calls, pending, missing))
        elif age < RECENT_PER_GROUP:
            rows.append(RecorderRow(seq, "completed", calls, pending, missing))
    return rows if len(rows) <= MAX_PER_GROUP else rows[: MAX_PER_GROUP // 2] + rows[-MAX_PER_GROUP // 2 :]


def _text(tables: list[RecorderTable], transfers: list[dict[str, object]]) -> str:
    lines = []
    for table in tables:
        lines.append(
            f"=== Group {table.name} ({table.description}), ranks {format_ranks(table.ranks) or 'unknown'} ==="
        )
        if table.unknown:
            lines.append(f"Nothing is known here of {name_ranks(table.unknown)}.")
        for row in table.collectives:
            calls = "; ".join(f"{call.op} {call.input} on {format_ranks(call.ranks)}" for call in row.calls)
            missing = f"; not issued by {format_ranks(row.missing)}" if row.missing else ""
            lines.append(f"{row.seq:>8}  {row.state:<9}  {calls}{missing}")
    lines += [f"rank {each['rank']}: {each['op']} {each['input']} in group {each['group']}" for each in transfers]
    return "".join(f"{line}\n" for line in lines)


def _pages(path: str, title: str, handler: str, label: str, purpose: str = "its flight recorder") -> list[Page]:
    """A recorder's page, and the one that shows its documents as they are."""
    menu = MenuEntry(Heading.TORCH, label, purpose)
    arguments = ("backend",) if handler in _TAKE_A_BACKEND else ()
    return [
        Page(path, title, partial(_tables, handler), Level.READ, menu, arguments=arguments),
        Page(f"{path}_json", f"{title}, raw", partial(_raw, handler), Level.READ, arguments=arguments),
    ]


ROUTES = [
    *_pages("/fr_trace", "Flight recorder", "fr_trace_json", "Flight recorder", "of gloo"),
    *_pages("/fr_trace_nccl", "NCCL flight recorder", "dump_nccl_trace_json", "NCCL"),
    *_pages("/torchcomms_fr_trace", "TorchComms flight recorder", "torchcomms_fr_trace_json", "TorchComms"),
    Page(
        path="/fr_dump_file",
        title="Flight recorder, written to files",
        build=_dump_file,
        level=Level.PROFILE,
        menu=MenuEntry(Heading.TORCH, "Dump to files", "each rank writes its flight recorder"),
        arguments=("backend",),
        most_ranks=None,
        json_link=False,
    ),
]
