"""The target that takes a job's log, and a seeded way to damage one."""

import contextlib
import re

import msgspec

from distobs.model.findings import MAX_WHERE, Diagnosis
from distobs.unwatched.logs import LogError, examine
from distobs.web.views.incident_page import incident_page
from support.logs.cases import CASES

NUMBERS = [b"0", b"1", b"-1", b"255", b"99999", b"18446744073709551615", b"9" * 5000, "٣".encode(), b""]
INSERTS = [
    b"\r",
    b"\n",
    b"\0",
    b"\x1b[",
    b"\x1b]0;",
    b"\xff",
    b"[rank3]:",
    b"7: ",
    b"<script>fuzz",
    b" " * 9000,
    b":",
    b'"',
]


def seeds():
    return [case.text.encode() for case in CASES.values()]


def damaged(texts, noise):
    """One of the texts, with lines of another, and a few changes to lines, numbers and bytes."""
    lines = noise.choice(texts).splitlines(True)
    other = noise.choice(texts).splitlines(True)
    for _ in range(noise.randint(1, 8)):
        place = noise.randrange(len(lines))
        line = lines[place]
        cut = noise.randint(0, len(line))
        start = noise.randrange(len(other))
        lines[place] = noise.choice(
            [
                b"",
                line * 3,
                line[:cut],
                line[:cut] + noise.choice(INSERTS) + line[cut:],
                line[:cut] + line[cut : cut + noise.randint(1, 9)] * 900 + line[cut:],
                line[:cut] + re.sub(rb"\d+", noise.choice(NUMBERS), line[cut:], count=noise.randint(1, 2)),
                line + b"".join(other[start : start + noise.randint(1, 40)]),
            ]
        )
    return b"".join(lines)


def logs(data, folder):
    """It is refused, or gives a verdict that is consistent and safe to print."""
    path = folder / "job.log"
    path.write_bytes(data)
    with contextlib.suppress(LogError):
        verdict = examine([str(path)])
        diagnosis = msgspec.json.decode(msgspec.json.encode(verdict.diagnosis), type=Diagnosis)
        texts = [verdict.heading, verdict.remark, *verdict.notes]
        assert bool(diagnosis.findings) == (diagnosis.status in ("warning", "critical"))
        for finding in diagnosis.findings:
            assert all(0 <= rank < diagnosis.world_size for rank in (*finding.ranks, *finding.waiting_ranks))
            assert set(finding.ranks).isdisjoint(finding.waiting_ranks) and len(finding.where) <= MAX_WHERE
            texts += [finding.summary, *finding.evidence, *finding.hosts, *(place.text for place in finding.where)]
        assert not [text for text in texts if len(text) > 4000 or re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)]
        assert "<script>fuzz" not in incident_page(diagnosis, None, "")
