"""Takes off what launchers, collectors and terminals put around a line, and tells from it who wrote the line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from distobs.model.text import without_escapes
from distobs.unwatched.logs.clues import Speaker
from distobs.unwatched.logs.formats.patterns import number

MAX_PREFIXES = 6
_PREFIX = re.compile(
    r"""
      \[rank(?P<rank>\d{1,6})\]:                                            # torch
    | \[[a-z_]{1,24}(?P<local_rank>\d{1,4})\]:                              # torchrun --tee
    | [ ]{0,5}(?P<task>\d{1,6}):(?:[ ]|$)                                   # srun --label
    | \[pod/(?P<pod>[\w.-]{1,253})/[\w.-]{1,64}\](?:[ ]|$)                  # kubectl logs --prefix
    | \[?(?P<time>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?)(?:Z|[+-]\d\d:?\d\d)?\]?
      (?:[ ]std(?:out|err)[ ][FP])?(?:[ ]|$)                                # kubectl logs --timestamps, and the like
    | \((?:[^()=]{1,80}[ ])?(?:rank=\d{1,6}[ ])?pid=(?P<pid>\d{1,9})(?:,[ ]ip=(?P<ip>[\w.:-]{1,64}))?\)[ ]?  # Ray
    | \[\d{1,9},(?P<mpi_rank>\d{1,6})\]<std(?:err|out)>:                    # mpirun --tag-output
    | ^(?!rank|python|step|epoch|iter|mlx)(?=[a-z.-]{0,63}\d)
      (?P<host>[a-z0-9][a-z0-9.-]{1,63})(?::|(?<=-\d)[ ]{1,40}\|)(?:[ ]|$)  # pdsh, docker compose
    """,
    re.VERBOSE | re.ASCII,
)
# A progress bar or another process may have left its line open.
_NEXT_WRITER = re.compile(r"(?=\[(?:rank|default)\d{1,6}\]:)")
_BAR_END = re.compile(r"\[[\d:]{1,12}<[^\]]{0,200}\](?=\S)")
_REPEATED = re.compile(r" \[repeated \d{1,9}x across cluster\].*")


class Utterance(NamedTuple):
    speaker: Speaker
    text: str
    time: str
    is_repeated: bool  # Ray has put it in the place of several workers' lines


def utterances(line: str, default: Speaker) -> Iterator[Utterance]:
    """What one line holds: each redrawing of a progress bar, and each process's part."""
    line = (without_escapes(line) if "\x1b" in line else line).replace("\ufeff", "")
    line = line.replace("\xa0", " ")  # as copied from a web page
    if "<" in line:
        line = _BAR_END.sub("\\g<0>\r", line)
    first, *redrawn = line.rstrip().split("\r")
    opening = _without_prefixes(first, default, "")
    if not redrawn and "]:" not in opening.text:
        yield opening
        return
    for text in (opening.text, *redrawn):
        own, *others = _NEXT_WRITER.split(text)
        if own.strip():
            yield _without_prefixes(own, opening.speaker, opening.time) if redrawn else opening._replace(text=own)
        for other in others:
            if not _PREFIX.fullmatch(other):
                yield _without_prefixes(other, opening.speaker._replace(rank=None), opening.time)


def _without_prefixes(text: str, speaker: Speaker, time: str) -> Utterance:
    position = 0
    for _ in range(MAX_PREFIXES):
        prefix = _PREFIX.match(text, position)
        if prefix is None:
            break
        position = prefix.end()
        time = time or (prefix["time"] or "").replace(" ", "T").replace(",", ".")
        speaker = _with(speaker, prefix)
    if repeated := "across cluster]" in text and _REPEATED.search(text, position):
        return Utterance(speaker, text[position : repeated.start()], time, True)
    return Utterance(speaker, text[position:], time, False)


def _with(speaker: Speaker, prefix: re.Match[str]) -> Speaker:
    source, host, task, pid, local_rank, rank = speaker
    if told := prefix["rank"] or prefix["mpi_rank"]:
        # With `--role rank`, torchrun's own prefix looks like torch's, and comes first.
        if prefix["rank"] and rank is not None and local_rank is None and prefix.string.startswith("[rank"):
            local_rank = rank
        rank = int(told)
    elif prefix["local_rank"]:
        local_rank = int(prefix["local_rank"])
    elif prefix["task"] and task is None and rank is None:
        task = int(prefix["task"])
    elif prefix["pid"]:
        pid = number(prefix["pid"])
    return Speaker(source, prefix["pod"] or prefix["ip"] or host or prefix["host"] or "", task, pid, local_rank, rank)
