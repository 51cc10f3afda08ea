"""/wait_counters: the time that each rank has spent in torch's waits."""

from __future__ import annotations

from distobs.web.access import Level
from distobs.web.endpoint import Heading, MenuEntry
from distobs.web.pages.page import Page, PageRequest, PageResult
from distobs.web.pages.torch_sources.handlers import fetch_documents, show_documents


async def wait_counters(request: PageRequest) -> PageResult:
    return show_documents(request, await fetch_documents(request, "wait_counter_values"), "wait_counters.html")


_MENU = MenuEntry(Heading.TORCH, "Wait counters", "time in torch's waits")
ROUTES = [Page("/wait_counters", "Wait counters", wait_counters, Level.READ, _MENU)]
