"""Sets of ranks, as text (`0-3,7`) and as runs."""

import re
from collections.abc import Iterable, Sequence

MAX_WORLD_SIZE = 1 << 20
MAX_RANGE_TEXT = 4096
Runs = list[tuple[int, int, int]]


def format_ranks(ranks: Iterable[int], most: int | None = None) -> str:
    """`0-3,7`. With `most`, further ranges are only counted."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    text = ",".join(str(low) if low == high else f"{low}-{high}" for low, high in spans[:most])
    left = sum(high - low + 1 for low, high in spans[most:]) if most else 0
    return f"{text} and {left} more" if left else text


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2` or `ranks 0-1,3`."""
    distinct = set(ranks)
    return f"rank{'' if len(distinct) == 1 else 's'} {format_ranks(distinct, most=8)}"


def parse_ranks(text: str, world_size: int) -> list[int]:
    if len(text) > MAX_RANGE_TEXT:
        raise ValueError(f"it is longer than {MAX_RANGE_TEXT} characters")
    spans = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*", part)
        if not match:
            raise ValueError(f"{part[:20]!r} is not a rank or a range such as 0-3")
        low = int(match[1])
        high = int(match[2] or low)
        if low > high:
            raise ValueError(f"the range {low}-{high} runs backwards")
        if high >= world_size:
            raise ValueError(f"there is no rank {high} in a job of {world_size}")
        spans.append((low, high))
    ranks: list[int] = []
    for low, high in sorted(spans):
        ranks += range(max(low, ranks[-1] + 1 if ranks else 0), high + 1)
    return ranks


def to_runs(ranks: Sequence[int]) -> Runs:
    """Arguments of `range` that keep the order; a strided group of any size is one run."""
    runs: Runs = []
    start = 0
    while start < len(ranks):
        end = start + 1
        stride = (ranks[end] - ranks[start] or 1) if end < len(ranks) else 1
        while end < len(ranks) and ranks[end] - ranks[end - 1] == stride:
            end += 1
        runs.append((ranks[start], ranks[end - 1] + stride, stride))
        start = end
    return runs


def from_runs(runs: Iterable[tuple[int, int, int]]) -> list[int]:
    ranks: list[int] = []
    for start, stop, stride in runs:
        ranks += range(start, stop, stride or 1)[: MAX_WORLD_SIZE - len(ranks)]
    return ranks
