"""Cuts what goes into a record, so that no job and no text can take it over its size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from distobs.model.findings import Finding
from distobs.model.runs.record import MAX_BYTES, Line, RunRecord

MOST_NAME_BYTES = 100
MOST_TEXT_BYTES = 400
MOST_RANKS = 64
MOST_ENTRIES = 128  # arguments, variables or versions


def cut(text: str, most: int = MOST_TEXT_BYTES) -> str:
    encoded = text.encode(errors="replace")
    return (encoded if len(encoded) <= most else encoded[: most - 3] + b"...").decode(errors="ignore")


def cut_all(texts: Sequence[str], most: int = MOST_ENTRIES) -> list[str]:
    return [cut(text) for text in texts[:most]]


def cut_table(table: Mapping[str, str]) -> dict[str, str]:
    return {cut(name, MOST_NAME_BYTES): cut(table[name]) for name in sorted(table)[:MOST_ENTRIES]}


def cut_line(line: Line) -> Line:
    function = cut(line.function, MOST_NAME_BYTES)
    return replace(line, file=cut(line.file), function=function, text=cut(line.text), inside=cut(line.inside))


def cut_finding(finding: Finding) -> Finding:
    return replace(
        finding,
        ranks=finding.ranks[:MOST_RANKS],
        waiting_ranks=finding.waiting_ranks[:MOST_RANKS],
        hosts=[cut(host, MOST_NAME_BYTES) for host in finding.hosts[:8]],
        summary=cut(finding.summary),
        evidence=cut_all(finding.evidence, 6),
        advice=cut(finding.advice, 2 * MOST_TEXT_BYTES),
        where=[
            replace(place, file=cut(place.file), function=cut(place.function, MOST_NAME_BYTES), text=cut(place.text))
            for place in finding.where[:3]
        ],
        seconds=max(0.0, finding.seconds),
    )


def within_size(record: RunRecord) -> RunRecord:
    """Only a record with every list full and texts that JSON must escape is ever too large."""
    while len(msgspec.json.encode(record)) >= MAX_BYTES:
        record = replace(
            record,
            hosts=record.hosts[: len(record.hosts) // 2],
            culprits=record.culprits[: len(record.culprits) // 2],
            findings=record.findings[: len(record.findings) // 2],
            command=record.command[: len(record.command) // 2],
            versions=dict(list(record.versions.items())[: len(record.versions) // 2]),
            variables=dict(list(record.variables.items())[: len(record.variables) // 2]),
            lines={part: lines[: len(lines) // 2] for part, lines in record.lines.items()},
        )
    return record
