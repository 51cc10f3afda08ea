"""Lists what a rank has dumped, from the end of its index. It opens no tensor file."""

from __future__ import annotations

import asyncio
import json
import os
from pathlib import Path

from distobs.agent.rank.rank import Rank
from distobs.host import storage
from distobs.host.log import log
from distobs.model.dump_format import index_name, without_baseless_norm
from distobs.protocol import slots
from distobs.protocol.dump_listing import DumpListing, DumpRow

MAX_READ_BYTES = 4 << 20
MAX_ROWS = 500
_MAX_TEXT = 300
_STATS = ("shape", "dtype", "norm", "min", "max", "non_finite", "hash")


async def listing(rank: Rank, capture: str | None, containing: str, timeout: float) -> DumpListing:
    """Of that capture, or with None of the script's own dumper. Only the rank says where the folder is."""
    folder = _folder(rank, capture)
    if not folder:
        return {"rows": [], "more": False, "error": ""}
    path = Path(folder, index_name(rank.number, rank.process.pid))
    try:
        return await storage.call(folder, lambda: _read(path, containing), timeout)
    except asyncio.TimeoutError:
        return {"rows": [], "more": False, "error": f"{path} could not be read within {timeout:.1f} s"}
    except OSError as error:
        return {"rows": [], "more": False, "error": "" if isinstance(error, FileNotFoundError) else str(error)}


def _folder(rank: Rank, capture: str | None) -> str | None:
    report = rank.file.slot(slots.DUMPER)
    if not report:
        return None
    if capture:
        return next((each["folder"] for each in report["captures"] if each["name"] == capture), None)
    return report["own"]["folder"] if report["own"] else None


def _read(path: Path, containing: str) -> DumpListing:
    with path.open("rb") as file:
        start = file.seek(max(0, os.fstat(file.fileno()).st_size - MAX_READ_BYTES))
        lines = file.read(MAX_READ_BYTES).split(b"\n")[1:]  # the first is the header, or is cut
    rows: list[DumpRow] = []
    for line in reversed(lines):
        row = _row(line)
        if row and containing in row["name"]:
            rows.append(row)
            if len(rows) > MAX_ROWS:
                break
    return {"rows": rows[:MAX_ROWS][::-1], "more": start > 0 or len(rows) > MAX_ROWS, "error": ""}


def _row(line: bytes) -> DumpRow | None:
    try:
        record = json.loads(line)
        stats = record["stats"] and without_baseless_norm(record["stats"])
        return {
            "step": int(record["step"]),
            "dump_index": int(record["dump_index"]),
            "name": _text(record["name"]),
            "kind": _text(record["kind"]),
            "tags": _text(" ".join(f"{key}={value}" for key, value in (record["tags"] or {}).items())),
            "bytes": int(record["bytes"] or 0),
            "file": _text(record["file"]) if record["file"] else None,
            "stats": {key: stats.get(key) for key in _STATS} if stats else None,
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        if line:
            log.info("a line of a dump's index is left out", exc_info=error)
        return None


def _text(value: object) -> str:
    return str(value)[:_MAX_TEXT].encode(errors="backslashreplace").decode()
