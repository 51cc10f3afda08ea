"""The run's saved incidents: their list, and each one as a bundle or as a page."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from distobs.aggregator.incidents import bundle
from distobs.aggregator.incidents import saving as incidents
from distobs.diagnosis import diagnose
from distobs.host import storage
from distobs.web.context import CONTEXT
from distobs.web.query import Query
from distobs.web.routes.script_pages import render
from distobs.web.views.incident_page import incident_page

READ_SECONDS = 10.0  # the folder may be on the very file system that the job hangs on
Read = TypeVar("Read")


async def _read(folder: Path, work: Callable[[], Read]) -> Read:
    try:
        return await storage.call(folder, work, READ_SECONDS)
    except asyncio.TimeoutError:
        raise web.HTTPGatewayTimeout(text=f"distobs: the folder gave no answer within {READ_SECONDS:g} s\n") from None
    except (OSError, bundle.BundleError) as error:
        raise web.HTTPNotFound(text=f"distobs: the incident cannot be read: {error}\n") from None


def _folder(request: web.Request) -> Path:
    job = request.app[CONTEXT].job
    return incidents.run_folder(job.settings.state_dir, job.run_id)


def _as_page(text: str) -> web.Response:
    """The file brings its own policy; a header alone can forbid framing."""
    headers = {"Content-Security-Policy": "frame-ancestors 'none'"}
    return web.Response(text=text, content_type="text/html", headers=headers)


async def listing(request: web.Request) -> web.Response:
    """From the folder, which also has those of an earlier agent."""
    Query(request.query, ())
    folder, known = _folder(request), {each.name: each for each in request.app[CONTEXT].watch.saved}
    found = await _read(folder, lambda: [(path.name, path.stat()) for path in incidents.newest_first(folder, depth=0)])
    saved = [known.get(name) or incidents.Saved(name, status.st_size, status.st_mtime) for name, status in found]
    return render(request, "incidents.html", page="incidents", incidents=saved, folder=str(folder))


async def one(request: web.Request) -> web.Response:
    wants_page = Query(request.query, ("format",)).choice("format", ("zip", "html")) == "html"
    folder, name = _folder(request), request.match_info["name"]
    path = next(
        (each for each in await _read(folder, lambda: incidents.newest_first(folder, 0)) if each.name == name), None
    )
    if path is None:
        raise web.HTTPNotFound(text="distobs: this run keeps no such incident; /incidents lists them\n")
    if wants_page:
        found = await _read(folder, lambda: bundle.read(path))
        source = f"{name}, saved {found.manifest.created}"
        return _as_page(
            await asyncio.to_thread(lambda: incident_page(diagnose(found.snapshot), found.snapshot, f"From {source}."))
        )
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(body=await _read(folder, path.read_bytes), content_type="application/zip", headers=headers)
