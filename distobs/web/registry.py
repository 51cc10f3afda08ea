"""The one list of what the server serves. Each module in it declares its pages and routes as `ROUTES`."""

from __future__ import annotations

from importlib import import_module

from distobs.web.endpoint import Endpoint, Heading, MenuLink, Navigation
from distobs.web.pages.page import Page

# Under each heading, the navigation has this order.
MODULES = [
    "distobs.web.pages.overview",
    "distobs.web.pages.rank",
    "distobs.web.pages.report",
    "distobs.web.pages.stacks",
    "distobs.web.pages.collectives",
    "distobs.web.pages.flame",
    "distobs.web.pages.timeline",
    "distobs.web.pages.compile",
    "distobs.web.pages.profile",
    "distobs.web.pages.dumper",
    "distobs.web.pages.knobs",
    "distobs.web.routes.metrics",
    "distobs.web.pages.incidents",
    "distobs.web.pages.torch_sources.pyspy",
    "distobs.web.pages.torch_sources.flight_recorder",
    "distobs.web.pages.torch_sources.health",
    "distobs.web.pages.torch_sources.wait_counters",
    "distobs.web.pages.torch_sources.store",
    "distobs.web.routes.api",
    "distobs.web.routes.open_pages",
    "distobs.web.routes.handlers",
    "distobs.web.routes.link",
    "distobs.web.routes.script_pages",  # it takes every other path, so it stays last
]


def _declarations() -> list[Page | Endpoint]:
    return [declared for module in MODULES for declared in import_module(module).ROUTES]


PAGES = {each.name: each for each in _declarations() if isinstance(each, Page)}


def endpoints() -> list[Endpoint]:
    """Every page and route. Raises ValueError if one has no access level."""
    found = [each.endpoint() if isinstance(each, Page) else each for each in _declarations()]
    for each in found:
        if each.level is None:
            raise ValueError(f"the route {each.path} has no access level; declare one, such as level=Level.READ")
    return found


def navigation() -> Navigation:
    links: Navigation = {heading.value: [] for heading in Heading}
    for each in endpoints():
        if menu := each.menu:
            links[menu.heading.value].append(MenuLink(each.path[1:], menu.label, menu.purpose, each.per_rank))
    return links
