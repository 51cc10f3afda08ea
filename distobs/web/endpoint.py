"""The declaration of a route: all that the server and the navigation know about it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from aiohttp import web

from distobs.web.access import Level
from distobs.web.client_limits import Quota
from distobs.web.context import Handler


class Heading(enum.Enum):
    """The first heading's pages stand in the header, the others in its menu."""

    CAUSE = "Find the cause"
    CONTROL = "Capture and control"
    TORCH = "torch's own sources"


class MenuEntry(NamedTuple):
    heading: Heading
    label: str
    purpose: str  # what the page answers, for the overview's list; without it, the page is only in the menu


class MenuLink(NamedTuple):
    """A menu entry as the templates take it."""

    path: str
    label: str
    purpose: str
    per_rank: bool


Navigation = dict[str, list[MenuLink]]  # by heading
NAVIGATION: web.AppKey[Navigation] = web.AppKey("navigation")


@dataclass(frozen=True)
class Endpoint:
    path: str
    handler: Handler
    level: Level | None = None  # the server refuses to start without one
    _: KW_ONLY
    methods: tuple[str, ...] = ("GET",)  # GET brings HEAD with it
    per_rank: bool = False  # it is also served under /ranks/N
    menu: MenuEntry | None = None
    acts: Callable[[web.Request], bool] | None = None  # picks the requests that need Level.PROFILE instead
    quota: Quota | None = "pages"  # None is never refused
    replaceable: bool = False  # by a DebugHandler's route with the same path
    traced: bool = True
    polled: bool = False  # asked for every few seconds, so traced only as a part of the asker's trace

    @property
    def paths(self) -> list[str]:
        return [self.path, "/ranks/{rank}" + self.path] if self.per_rank else [self.path]
