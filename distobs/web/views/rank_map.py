"""The map of ranks by node. The more ranks there are, the less it says of each, so that it stays small."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from distobs.model import overview as model
from distobs.model.overview import STATE_NAMES, Overview
from distobs.model.ranks import format_ranks, from_runs
from distobs.model.snapshot import Snapshot
from distobs.web.views.figures import FIGURES, Scale, Values, scale_of

MOST_TILES = 32
MOST_LABELLED = 512
MOST_LABELLED_NODES = 64
MOST_CELLS = 4096
MOST_BLOCKS = 1024
MOST_MERGED = 2048
RANKS_PER_BLOCK = 16
MOST_ROWS = 32
MOST_STANDING_OUT = 8
MAX_HOST_TEXT = 48
CLASSES = {
    model.NAMED: "n", model.FAILED: "x", model.STOPPED: "s", model.SILENT: "u",
    model.WAITING: "w", model.ENDED: "e", model.IDLE: "i", model.RUNNING: "r", model.SEEN: "o",
}  # fmt: skip
_URGENCY = {letter: place for place, letter in enumerate(STATE_NAMES)}
Block = tuple[str, list[int]]  # a host, and its ranks


class MapCell(NamedTuple):
    rank: int
    look: str  # CSS classes
    text: str
    host: str = ""
    ranks: str = ""  # all that it stands for, if it stands for whole nodes


@dataclass
class RankMap:
    states: dict[int, str]
    hosts: dict[int, str]
    figure: str  # a key of FIGURES, or `state`
    values: Values
    scale: Scale | None
    density: str = "tiles"  # or labelled, dense or merged
    blocks: list[tuple[str, list[MapCell]]] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # the most relevant ranks, in that order

    @property
    def legend(self) -> list[tuple[str, str, int]]:
        counts = Counter(self.states.values())
        return [(CLASSES[letter], name, counts[letter]) for letter, name in STATE_NAMES.items() if counts[letter]]

    @property
    def standing_out(self) -> list[MapCell]:
        """Those that would be hard to find among thousands."""
        if self.scale:
            odd = [r for r in self.rows if r in self.values and self.scale.level(self.values[r]) > 2]
        else:
            odd = [r for r in self.rows if _URGENCY[self.states[r]] < _URGENCY[model.WAITING]]
        return [self.cell(rank) for rank in odd[:MOST_STANDING_OUT]]

    def cell(self, rank: int) -> MapCell:
        letter = self.states[rank]
        if self.figure == "state":
            return MapCell(rank, CLASSES[letter], STATE_NAMES[letter], self.hosts[rank])
        mark = " m" if letter == model.NAMED else ""
        value = self.values.get(rank)
        if self.scale is None or value is None:
            return MapCell(rank, f"u{mark}", "not known", self.hosts[rank])
        return MapCell(rank, f"l{self.scale.level(value)}{mark}", FIGURES[self.figure].say(value), self.hosts[rank])

    def urgency(self, rank: int) -> float:
        return _URGENCY[self.states[rank]] if self.figure == "state" else -self.values.get(rank, -math.inf)


def rank_map(overview: Overview, snapshot: Snapshot, figure: str = "state", only: list[int] | None = None) -> RankMap:
    wanted = set(only or ())
    states: dict[int, str] = {}
    hosts: dict[int, str] = {}
    nodes: list[Block] = []
    for node in overview.nodes:
        own = dict(zip(from_runs(node.ranks), node.states, strict=True))
        if wanted:
            own = {rank: letter for rank, letter in own.items() if rank in wanted}
        if own:
            host = node.host if len(node.host) <= MAX_HOST_TEXT else f"{node.host[: MAX_HOST_TEXT - 1]}…"
            states.update(own)
            hosts.update(dict.fromkeys(own, host))
            nodes.append((host, list(own)))
    values = FIGURES[figure].values(snapshot.ranks.values()) if figure != "state" else {}
    paces = [state.step_seconds for state in islice(snapshot.ranks.values(), 64) if state.step_seconds]
    scale = scale_of(figure, values, statistics.median(paces) if paces else 0.0) if values else None
    result = RankMap(states, hosts, figure, values, scale)
    result.rows = sorted(states, key=result.urgency)[:MOST_ROWS]
    if len(states) > MOST_LABELLED or len(nodes) > MOST_LABELLED_NODES:
        size = RANKS_PER_BLOCK
        nodes = [(host, ranks[at : at + size]) for host, ranks in nodes for at in range(0, len(ranks), size)]
        result.density = "dense" if len(states) <= MOST_CELLS and len(nodes) <= MOST_BLOCKS else "merged"
    elif len(states) > MOST_TILES:
        result.density = "labelled"
    if result.density == "merged":
        result.blocks = [("", _merged(result, nodes))]
    else:
        result.blocks = [(host, [result.cell(rank) for rank in ranks]) for host, ranks in nodes]
    return result


def _merged(result: RankMap, nodes: list[Block]) -> list[MapCell]:
    """A cell for each node, or for a few, that shows its most relevant rank."""
    cells = []
    length = math.ceil(len(nodes) / MOST_MERGED)
    for at in range(0, len(nodes), length):
        ranks = [rank for _, own in nodes[at : at + length] for rank in own]
        cell = result.cell(min(ranks, key=result.urgency))
        if result.scale and not cell.look.endswith(" m") and any(result.states[r] == model.NAMED for r in ranks):
            cell = cell._replace(look=f"{cell.look} m")
        cells.append(cell._replace(ranks=format_ranks(ranks[:MOST_LABELLED])))
    return cells
