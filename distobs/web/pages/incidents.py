"""/incidents: the list of the run's saved incidents, and each one as a bundle or as a page."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from distobs.aggregator.incidents import bundle, saving
from distobs.diagnosis import diagnose
from distobs.host import storage
from distobs.runs.store import run_folder
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.query import Query
from distobs.web.responses import download, render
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
    return run_folder(job.settings.state_dir, job.run_id)


async def listing(request: web.Request) -> web.Response:
    """Lists the folder, which also has the incidents of an earlier agent."""
    Query(request.query, ())
    folder = _folder(request)
    known = {each.name: each for each in request.app[CONTEXT].watch.saved}
    found = await _read(folder, lambda: [(path.name, path.stat()) for path in saving.newest_first(folder, depth=0)])
    saved = [known.get(name) or saving.Saved(name, status.st_size, status.st_mtime) for name, status in found]
    return render(request, "incidents.html", page="incidents", incidents=saved, folder=str(folder))


async def one(request: web.Request) -> web.Response:
    wants_page = Query(request.query, ("format",)).choice("format", ("zip", "html")) == "html"
    folder = _folder(request)
    name = request.match_info["name"]
    path = folder / name
    if name not in [each.name for each in await _read(folder, lambda: saving.newest_first(folder, depth=0))]:
        raise web.HTTPNotFound(text="distobs: this run keeps no such incident; /incidents lists them\n")
    if not wants_page:
        return download(await _read(folder, path.read_bytes), "application/zip", name, request.app[CONTEXT].job.run_id)
    found = await _read(folder, lambda: bundle.read(path))
    source = f"From {name}, saved {found.manifest.created}."
    text = await asyncio.to_thread(
        lambda: incident_page(diagnose(found.snapshot), found.snapshot, source, found.stderr, found.command)
    )
    # The file brings its own policy; a header alone can forbid framing.
    headers = {"Content-Security-Policy": "frame-ancestors 'none'"}
    return web.Response(text=text, content_type="text/html", headers=headers)


ROUTES = [
    Endpoint("/incidents", listing, Level.READ, menu=MenuEntry(Heading.CONTROL, "Incidents", ""), replaceable=True),
    Endpoint("/incidents/{name}", one, Level.READ, quota="bundles", replaceable=True),
]
