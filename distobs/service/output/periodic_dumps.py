"""Periodic dumps, under the file names of torch.distributed.debug."""

from __future__ import annotations

import asyncio
import re
import time
from functools import partial
from pathlib import Path
from urllib.parse import quote

from distobs.export import request_spans
from distobs.host import storage
from distobs.host.runtime import OWN_DUMP_ROUTE, write_atomically
from distobs.web.context import ServerContext
from distobs.web.registry import PAGES
from distobs.web.routes.script_pages import ask_host

WRITE_SECONDS = 60.0
BUILT_IN = {
    "stacks": ("stacks",),
    "pyspy_dump": ("pyspy_dump",),
    "fr_trace": ("fr_trace", "fr_trace_nccl"),
    "wait_counters": ("wait_counters",),
    "tcpstore": ("tcpstore",),
    "torchcomms_fr_trace": ("torchcomms_fr_trace",),
    "torchcomms_health_check": ("torchcomms_health_check",),
    "c10d_health_check": ("c10d_health_check",),
}


async def dump(context: ServerContext, folder: Path, name: str, own: bool) -> None:
    with request_spans.root("periodic dump", context.job.resource) as span:
        span.attributes["distobs.dump.kind"] = name
        text = await _text(context, name, own)
        if text is None:
            return
        content = text.encode(errors="replace")
        keep = context.settings.keep_dumps
        span.attributes["distobs.bytes"] = len(content)
        with request_spans.child("write", {"distobs.bytes": len(content)}):
            try:
                await storage.call(folder, partial(write, folder, name, content, keep), WRITE_SECONDS)
            except asyncio.TimeoutError:
                raise OSError(f"the folder gave no answer within {WRITE_SECONDS:g} s") from None
        context.job.count_dump(name, len(content))


async def _text(context: ServerContext, name: str, own: bool) -> str | None:
    frontend = context.frontend
    if not own:
        return "\n".join([await PAGES[page].as_text(context.job, frontend.fetch_timeout) for page in BUILT_IN[name]])
    reply = await ask_host(str(frontend.socket), OWN_DUMP_ROUTE + quote(name, safe=""), frontend.fetch_timeout)
    text = reply.body.decode(errors="replace")
    if reply.status >= 400:
        raise RuntimeError(text)
    return text if reply.status == 200 else None


def write(folder: Path, name: str, content: bytes, keep: int) -> None:
    name = name.replace("/", "_")
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / f"{name}_{time.strftime('%Y%m%d_%H%M%S')}.txt", content, mode=0o666)
    pattern = re.compile(rf"{re.escape(name)}_\d{{8}}_\d{{6}}\.txt")
    for path in sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))[:-keep]:
        path.unlink(missing_ok=True)
