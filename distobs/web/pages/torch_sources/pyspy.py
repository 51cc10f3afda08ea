"""/pyspy_dump: py-spy's own output."""

from __future__ import annotations

from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult
from distobs.web.pages.torch_sources.handlers import show_texts
from distobs.web.routes.handlers import acts_on_ranks


async def pyspy(request: PageRequest) -> PageResult:
    request.query.flag("nonblocking")  # accepted as torch does; only `native` ever pauses a rank
    options = {name: request.query.flag(name) for name in ("native", "subprocesses")}
    query = "&".join(f"{name}=1" for name, wanted in options.items() if wanted)
    return await show_texts(request, "pyspy_dump", query, "pyspy.html", **options)


_MENU = MenuEntry(Heading.TORCH, "py-spy", "raw and native stacks")
_ARGUMENTS = ("native", "subprocesses", "nonblocking")
ROUTES = [Page("/pyspy_dump", "py-spy", pyspy, Level.READ, _MENU, arguments=_ARGUMENTS, acts=acts_on_ranks)]
