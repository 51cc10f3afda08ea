"""The declaration of a page that asks the ranks. It can be HTML, JSON or the text of a periodic dump."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

from aiohttp import web

from distobs.aggregator.job import Job
from distobs.model.ranks import name_ranks
from distobs.model.text import sentence
from distobs.protocol.wire import Answer
from distobs.web import access
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint, MenuEntry
from distobs.web.query import Query, bad, fetch_timeout, rank_in_path
from distobs.web.responses import as_json, render

MAX_RANKS = 256


@dataclass
class PageRequest:
    job: Job
    ranks: list[int]
    query: Query
    timeout: float
    allows: Callable[[Level], bool] = lambda level: True  # whether the asker has this access


@dataclass
class PageResult:
    template: str
    data: Mapping[str, object]  # the JSON, which the template shows too
    asked: list[int]
    failures: dict[int, Answer] = field(default_factory=dict)
    shown: Mapping[str, object] = field(default_factory=dict)  # for the template alone
    text: Callable[[], str] = lambda: ""  # for a periodic dump

    @property
    def absent_reason(self) -> str | None:
        """Why no rank that could answer has this source, if so. That is no failure."""
        if len(self.failures) != len(self.asked):
            return None
        return next((answer.text for answer in self.failures.values() if answer.reason == "absent"), None)

    @property
    def absent(self) -> bool:
        return self.absent_reason is not None

    @property
    def headline(self) -> str | None:
        if not self.failures or self.absent:
            return None
        return f"PARTIAL DATA: {len(self.asked) - len(self.failures)}/{len(self.asked)} workers responded"

    def reasons(self) -> dict[str, list[int]]:
        """The ranks that failed, by what they said."""
        ranks: dict[str, list[int]] = {}
        for rank, answer in sorted(self.failures.items()):
            ranks.setdefault(answer.text, []).append(rank)
        return ranks

    def document(self) -> dict[str, object]:
        failed = [] if self.absent else sorted(self.failures.items())
        return {
            "asked": len(self.asked),
            "responded": len(self.asked) - len(self.failures),
            "absent": self.absent,
            "absent_reason": self.absent_reason,
            "partial": self.headline,
            "failed": [{"rank": rank, "reason": answer.reason, "message": answer.text} for rank, answer in failed],
            **self.data,
        }

    def as_text(self) -> str:
        if self.absent:
            return f"This source is absent from the job: {self.absent_reason}.\n"
        reasons = [f"  {sentence(name_ranks(ranks))}: {text}" for text, ranks in self.reasons().items()]
        return "\n".join([self.headline, *reasons, "", self.text()]) if self.headline else self.text()


@dataclass(frozen=True)
class Page:
    """A page at `path` and at /ranks/N`path`, which takes `format`, `ranks` and `timeout` besides its `arguments`."""

    path: str
    title: str
    build: Callable[[PageRequest], Awaitable[PageResult]]
    level: Level | None = None  # the server refuses to start without one
    menu: MenuEntry | None = None
    _: KW_ONLY
    arguments: tuple[str, ...] = ()
    most_ranks: int | None = MAX_RANKS  # None shows all; with 1, one rank answers for the job
    acts: Callable[[web.Request], bool] | None = None  # picks the requests that need Level.PROFILE instead
    json_link: bool = True  # not where following the link would repeat what the page did to the ranks

    @property
    def name(self) -> str:
        return self.path.removeprefix("/")

    def endpoint(self) -> Endpoint:
        return Endpoint(
            self.path, self.serve, self.level, per_rank=True, menu=self.menu, acts=self.acts, replaceable=True
        )

    def json_endpoint(self, path: str) -> Endpoint:
        """Declares a second route, at which the page is always JSON."""
        return Endpoint(path, partial(self.serve, always_json=True), self.level, acts=self.acts)

    async def serve(self, request: web.Request, always_json: bool = False, refusal: str = "") -> web.Response:
        """`refusal` is why the page's form was refused."""
        job = request.app[CONTEXT].job
        query = Query(request.query, ("format", "ranks", "timeout", *self.arguments))
        wants_json = query.choice("format", ("html", "json")) == "json" or always_json
        rank = rank_in_path(request, job)
        chosen = query.ranks(job)
        if chosen and self.most_ranks is not None and 1 < self.most_ranks < len(chosen):
            raise bad("ranks", f"this page shows at most {self.most_ranks} ranks at a time")
        ranks = [rank] if rank is not None else chosen or job.all_ranks
        allows = partial(access.allows, request)
        result = await self.build(
            PageRequest(job, ranks[: self.most_ranks], query, fetch_timeout(request, query), allows)
        )
        left_out = len(ranks) - len(result.asked) if self.most_ranks != 1 else 0
        if wants_json:
            return as_json({"run_id": job.run_id, "left_out": left_out, **result.document()})
        values = {"page": self.name, "title": self.title, "json_link": self.json_link, "rank": rank, "refusal": refusal}
        values["entered"] = await request.post() if refusal else {}  # for the form to show again
        return render(
            request, result.template, result=result, data=result.data, left_out=left_out, **values, **result.shown
        )

    async def as_text(self, job: Job, timeout: float) -> str:
        """The page as a part of a periodic dump."""
        result = await self.build(PageRequest(job, job.all_ranks[: self.most_ranks], Query({}, ()), timeout))
        return f"##### {self.title} #####\n{result.as_text()}"


def by_rank(texts: Mapping[int, str]) -> str:
    return "\n".join(f"=== Rank {rank} ===\n{text}" for rank, text in texts.items())
