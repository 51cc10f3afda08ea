"""What a page is, and what it returns."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from distobs.aggregator.job import Job
from distobs.model.ranks import name_ranks
from distobs.model.text import sentence
from distobs.protocol.wire import Answer
from distobs.web.query import Query

MAX_RANKS = 256


@dataclass
class Asking:
    job: Job
    ranks: list[int]
    query: Query
    timeout: float
    may_act: bool = True  # whether the asker may make the ranks write files


@dataclass
class Result:
    template: str
    data: dict[str, Any]  # the JSON, which the template shows too
    text: Callable[[], str]
    asked: list[int]
    failures: dict[int, Answer] = field(default_factory=dict)
    shown: dict[str, Any] = field(default_factory=dict)  # for the template alone

    @property
    def absent(self) -> bool:
        """No rank that could answer has this source, which is no failure."""
        reasons = {answer.reason for answer in self.failures.values()}
        return len(self.failures) == len(self.asked) and "absent" in reasons

    @property
    def absent_reason(self) -> str | None:
        if not self.absent:
            return None
        return next(answer.text for answer in self.failures.values() if answer.reason == "absent")

    @property
    def headline(self) -> str | None:
        if not self.failures or self.absent:
            return None
        return f"PARTIAL DATA: {len(self.asked) - len(self.failures)}/{len(self.asked)} workers responded"

    def reasons(self) -> list[tuple[list[int], Answer]]:
        by_text: dict[bytes, tuple[list[int], Answer]] = {}
        for rank, answer in sorted(self.failures.items()):
            by_text.setdefault(answer.body, ([], answer))[0].append(rank)
        return list(by_text.values())

    def document(self) -> dict[str, Any]:
        failed = {} if self.absent else self.failures
        return {
            "asked": len(self.asked),
            "responded": len(self.asked) - len(self.failures),
            "absent": self.absent,
            "absent_reason": self.absent_reason,
            "partial": self.headline,
            "failed": [
                {"rank": rank, "reason": answer.reason, "message": answer.text}
                for rank, answer in sorted(failed.items())
            ],
            **self.data,
        }

    def as_text(self) -> str:
        if self.absent:
            return f"This source is absent from the job: {self.absent_reason}.\n"
        reasons = [f"  {sentence(name_ranks(ranks))}: {answer.text}" for ranks, answer in self.reasons()]
        return "\n".join([self.headline, *reasons, "", self.text()] if self.headline else [self.text()])


@dataclass
class Page:
    title: str
    build: Callable[[Asking], Awaitable[Result]]
    arguments: tuple[str, ...] = ()
    most_ranks: int | None = MAX_RANKS
    may_dump: bool = False  # anyone who reads it sees it, but for some it also makes the ranks write files


def split(answers: dict[int, Answer]) -> tuple[dict[int, Answer], dict[int, Answer]]:
    """Those that succeeded, and those that did not."""
    failures = {rank: answer for rank, answer in answers.items() if answer.reason}
    return {rank: answer for rank, answer in answers.items() if rank not in failures}, failures


def by_rank(texts: dict[int, str]) -> str:
    return "\n".join(f"=== Rank {rank} ===\n{text}" for rank, text in texts.items())
