"""Which tokens of one run are which of the other."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from distobs.tensor_diff.tokens.sequences import TokenSequence, TokenSlice


class SlicePair(NamedTuple):
    """The same tokens in both runs."""

    slices: tuple[TokenSlice, TokenSlice]
    position: int  # of the first, in its sequence


def paired(a: list[TokenSequence], b: list[TokenSequence]) -> list[tuple[TokenSequence, TokenSequence]]:
    """Equal sequences in the order of their runs, then those of which one is the beginning of the other.

    A token's values depend on all before it, so a sequence whose beginning is unknown pairs with none.
    """
    sides = [[each for each in side if not each.first_position] for side in (a, b)]
    partners: dict[TokenSequence, TokenSequence] = {}
    equal: dict[tuple[int, ...], list[TokenSequence]] = {}
    for sequence in reversed(sides[1]):
        equal.setdefault(tuple(sequence.ids), []).append(sequence)
    for sequence in sides[0]:
        if waiting := equal.get(tuple(sequence.ids)):
            _join(partners, sequence, waiting.pop())
    # In the order of their ids, what begins with a sequence stands right after it. The longest choose first.
    longer: list[list[TokenSequence]] = [[], []]
    rest = [(sequence, side) for side in (0, 1) for sequence in sides[side] if sequence not in partners]
    for sequence, side in sorted(rest, key=lambda each: -len(each[0].ids)):
        others = longer[1 - side]
        at = bisect.bisect_left(others, sequence.ids, key=lambda each: each.ids)
        if at < len(others) and others[at].ids[: len(sequence.ids)] == sequence.ids:
            _join(partners, sequence, others.pop(at))
        else:
            bisect.insort(longer[side], sequence, key=lambda each: each.ids)
    return [(sequence, partners[sequence]) for sequence in a if sequence in partners]


def _join(partners: dict[TokenSequence, TokenSequence], one: TokenSequence, other: TokenSequence) -> None:
    partners[one] = other
    partners[other] = one


def side_by_side(a: list[TokenSlice], b: list[TokenSlice]) -> Iterator[SlicePair]:
    """Cuts both wherever either changes its batch, until the shorter ends."""
    pending = [[each for each in reversed(side) if each.length] for side in (a, b)]
    position = 0
    while all(pending):
        heads = [side.pop() for side in pending]
        length = min(head.length for head in heads)
        yield SlicePair((heads[0]._replace(length=length), heads[1]._replace(length=length)), position)
        position += length
        for side, head in zip(pending, heads, strict=True):
            if head.length > length:
                side.append(TokenSlice(head.batch, head.start + length, head.length - length))
