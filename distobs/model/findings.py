"""Findings, and the document that the API and `distobs doctor --json` give."""

from __future__ import annotations

import os

from msgspec import Struct

from distobs.model.text import printable

WARNING = "warning"
CRITICAL = "critical"
MAX_WHERE = 8
NO_RANK = -1  # of a place in a log that does not say whose it is


class Place(Struct, frozen=True):
    rank: int
    file: str
    line: int
    function: str
    text: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}"


class Finding(Struct, kw_only=True):
    """As it is stored and sent. The kinds and causes are declared in `diagnosis/rules`, and make their findings."""

    kind: str
    cause: str | None = None
    severity: str
    ranks: list[int]
    hosts: list[str] = []  # of `ranks`, each once
    waiting_ranks: list[int] = []
    step: int | None = None
    summary: str
    evidence: list[str] = []
    advice: str = ""
    where: list[Place] = []
    lost_share: float = 0.0  # the share of the job's time that it costs while it lasts
    seconds: float = 0.0  # how long the evidence shows it to have lasted

    @property
    def costs_everything(self) -> bool:
        return self.lost_share >= 1

    def lines(self) -> list[str]:
        """The finding as it is printed."""
        body = [*self.evidence, self.advice] if self.advice else self.evidence
        lines = [f"{self.severity.upper()}  {self.summary}", *(f"  {line}" for line in body)]
        return [printable(line).replace("\n", " ") for line in lines]


class Diagnosis(Struct, kw_only=True):
    run_id: str
    world_size: int
    status: str  # healthy, warning, critical or unknown
    findings: list[Finding] = []
    state: str = "running"
    attempt: int = 0
    unseen_ranks: list[int] = []
