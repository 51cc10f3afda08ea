"""What a post says about a finding, as plain text of a limited size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from distobs.model.findings import Finding
from distobs.model.text import printable

MAX_EVIDENCE_LINES = 20
MAX_RUN_ID_BYTES = 128
_ELLIPSIS = "..."


class Parts(NamedTuple):
    """Any of them may hold the user's text. All but the headline may be empty."""

    headline: str
    code: str
    evidence: str
    advice: str
    saved: str


@dataclass(frozen=True)
class Message:
    run_id: str
    finding: Finding
    cleared: bool = False
    incident: str | None = None  # the bundle's path
    command: str | None = None  # that opens it
    url: str | None = None  # of the job's pages

    @property
    def headline(self) -> str:
        state = "cleared:" if self.cleared else self.finding.severity.upper()
        return f"distobs {shortened(one_line(self.run_id), MAX_RUN_ID_BYTES)}: {state} {self.finding.summary}"

    def parts(self, most_bytes: int, escape: Callable[[str], str] = str) -> Parts:
        """Together they fit in that much UTF-8. The longest are cut, so that none crowds out another."""
        texts = [escape(text) for text in self._whole_parts()]
        left = most_bytes
        shortest_first = sorted(range(len(texts)), key=lambda index: len(texts[index].encode()))
        for done, index in enumerate(shortest_first):
            texts[index] = shortened(texts[index], left // (len(texts) - done))
            left -= len(texts[index].encode())
        return Parts(*texts)

    def _whole_parts(self) -> Parts:
        finding = self.finding
        if self.cleared:
            return Parts(one_line(self.headline), "", "", "", "")
        code = ""
        if finding.where:
            place = finding.where[0]
            code = f"{place}: {place.text}" if place.text else str(place)
        evidence = [one_line(line) for line in finding.evidence[:MAX_EVIDENCE_LINES] if line != code]
        if len(finding.evidence) > MAX_EVIDENCE_LINES:
            evidence.append(_ELLIPSIS)
        saved = f"Evidence saved: {self.command}" if self.command else ""
        return Parts(
            one_line(self.headline), one_line(code), "\n".join(evidence), one_line(finding.advice), one_line(saved)
        )


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def shortened(text: str, most_bytes: int) -> str:
    """No service counts a character as more than its bytes in UTF-8."""
    encoded = text.encode()
    if len(encoded) <= most_bytes:
        return text
    return encoded[: most_bytes - len(_ELLIPSIS)].decode(errors="ignore") + _ELLIPSIS
