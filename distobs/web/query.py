"""Query arguments. A bad one is a 400 that names it."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence

from aiohttp import web

from distobs import config
from distobs.aggregator.job import Job
from distobs.model.ranks import parse_ranks
from distobs.web.context import CONTEXT

MAX_TIMEOUT_SECONDS = 300.0
_TRUE = ("1", "true", "on", "yes")
_FALSE = ("0", "false", "off", "no", "")


def bad(name: str, reason: str) -> web.HTTPBadRequest:
    return web.HTTPBadRequest(text=f"distobs: bad argument {name!r}: {reason}\n")


class Query:
    """One request's arguments, each checked as it is read. Making it refuses those that are not `known`."""

    def __init__(self, values: Mapping[str, str], known: Sequence[str]) -> None:
        self._values = values
        for name in values:
            if name not in (*known, "token"):
                nearest = difflib.get_close_matches(name, known, n=1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"this page takes {', '.join(known) or 'none'}"
                raise bad(name[:50], f"it is unknown; {hint}")

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """The first choice is the default."""
        value = self._values.get(name) or choices[0]
        if value not in choices:
            raise bad(name, f"it must be one of {', '.join(choices)}")
        return value

    def text(self, name: str) -> str:
        return self._values.get(name, "")

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._values.get(name)
        if value is not None and value.lower() not in _TRUE + _FALSE:
            raise bad(name, "it must be 1 or 0")
        return default if value is None else value.lower() in _TRUE

    def seconds(self, name: str, default: float, most: float) -> float:
        try:
            value = config.seconds(self._values.get(name) or str(default))
        except ValueError:
            value = -1
        if name in self._values and not 0 < value <= most:
            raise bad(name, f"it must be a duration above 0, up to {most:g} seconds")
        return value

    def ranks(self, job: Job) -> list[int] | None:
        if not self._values.get("ranks"):
            return None
        try:
            return parse_ranks(self._values["ranks"], job.roster.world_size)
        except ValueError as error:
            raise bad("ranks", str(error)) from None


def fetch_timeout(request: web.Request, query: Query) -> float:
    return query.seconds("timeout", request.app[CONTEXT].frontend.fetch_timeout, MAX_TIMEOUT_SECONDS)


def rank_in_path(request: web.Request, job: Job) -> int | None:
    if "rank" not in request.match_info:
        return None
    text = request.match_info["rank"]
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise bad("rank", "it must be a rank's number")
    if int(text) >= job.roster.world_size:
        raise web.HTTPNotFound(text=f"distobs: there is no rank {int(text)} in a job of {job.roster.world_size}\n")
    return int(text)
