"""What the probes of a job with data, tensor and pipeline groups would write, one step a second."""

import math
import random
from dataclasses import dataclass
from pathlib import Path

from distobs.agent.rank.file import RawEvent
from distobs.agent.rank.trends import Pace
from distobs.protocol import layout

PER_NODE = 8  # one tensor group
STAGES = 4
KEPT_STEPS = 6  # in the ring
PHASE_SHARES = (0.02, 0.03, 0.25, 0.5, 0.05, 0.15)
SCRIPT = str(Path(__file__).with_name("script.py"))
SOURCE = Path(SCRIPT).read_text().splitlines()
# A step's operations: the function that issues each, its kind, its group, and the stage of its peer.
STEP = (
    ("receive_activations", "recv", "pipeline", -1),
    ("forward", "all_reduce", "tensor", 0),
    ("send_activations", "send", "pipeline", 1),
    ("receive_gradients", "recv", "pipeline", 1),
    ("backward", "all_gather", "tensor", 0),
    ("send_gradients", "send", "pipeline", -1),
    ("average_gradients", "reduce_scatter", "data", 0),
    ("average_loss", "all_reduce", "world", 0),
)
FORWARD, RECEIVE_GRADIENTS, AVERAGE_GRADIENTS = 1, 3, 6
CHANNEL_CELLS = layout.FIXED_CELLS


def frames(function):
    """Innermost first, as a probe records them."""
    line = next(n for n, text in enumerate(SOURCE, 2) if text.startswith(f"def {function}("))
    return [(SCRIPT, line, function), (SCRIPT, len(SOURCE), "main")]


@dataclass(frozen=True)
class Grid:
    world_size: int

    @property
    def per_stage(self):
        return self.world_size // STAGES

    def stage(self, rank):
        return rank // self.per_stage

    def groups(self, rank):
        """Name and members. Tensor groups lie within a node, and pipelines cross the whole job."""
        node, start = rank // PER_NODE, rank - rank % self.per_stage
        data = self.stage(rank) * PER_NODE + rank % PER_NODE
        return {
            "world": ("0", (0, self.world_size, 1)),
            "tensor": (f"t{node}", (node * PER_NODE, (node + 1) * PER_NODE, 1)),
            "data": (f"d{data}", (start + rank % PER_NODE, start + self.per_stage, PER_NODE)),
            "pipeline": (f"p{rank % self.per_stage}", (rank % self.per_stage, self.world_size, self.per_stage)),
        }

    def blocked_at(self, rank, culprit):
        """The place in the step that this rank cannot get past, if the culprit stops in its forward pass."""
        if rank % self.per_stage // PER_NODE != culprit % self.per_stage // PER_NODE:
            return AVERAGE_GRADIENTS
        if self.stage(rank) == self.stage(culprit):
            return FORWARD
        return 0 if self.stage(rank) > self.stage(culprit) else RECEIVE_GRADIENTS


def places(stage):
    """The first and the last stage lack a neighbour."""
    return [place for place, (*_, towards) in enumerate(STEP) if 0 <= stage + towards < STAGES]


def _channel_cell(place):
    return CHANNEL_CELLS + 2 * (FORWARD if STEP[place][2] == "tensor" else place)


def _fold(issued):
    return int(issued) * 2654435761 % 2**31


def table(grid, rank):
    """The records of a rank's file, by kind and number."""
    groups, channels, calls = grid.groups(rank), {}, {}
    for place in places(grid.stage(rank)):
        function, op, role, towards = STEP[place]
        group, peer = groups[role][0], rank + towards * grid.per_stage if towards else None
        name, kind = (f"{group} {op} {peer} 0", op) if towards else (group, "collective")
        cell = _channel_cell(place)
        channels[cell] = {"name": name, "group": group, "kind": kind, "peer": peer, "tag": 0, "cell": cell}
        calls[place + 1] = {"op": op, "channel": name, "peer": peer, "frames": FRAMES[function], "via": "", "api": ""}
    created = {
        number: {"name": name, "members": [run], "label": role, "prior": 0, "frames": FRAMES["create_groups"]}
        for number, (role, (name, run)) in enumerate(groups.items())
    }
    return {"channel": channels, "call": calls, "group": created, "tensor": TENSORS}


FRAMES = {name: frames(name) for name in (*(each[0] for each in STEP), "create_groups", "update", "read_loss", "hang")}
TENSORS = {1: {"dtype": "bfloat16", "shape": [4096, 4096]}}


class Progress:
    """The cells and the ring that ranks at the same place share."""

    def __init__(self, stage, began):
        self.stage, self.began, self.steps = stage, began, 0
        self.cells, self.pace = [0.0] * (CHANNEL_CELLS + 2 * len(STEP)), Pace()
        self.issued = 0  # places of the current step
        self.on_device, self.function = False, "forward"
        self.cells[layout.HEARTBEAT] = math.inf
        self._noise = random.Random(stage)

    def run_until(self, steps):
        cells = self.cells
        while self.steps < steps:
            self.steps += 1
            for place in places(self.stage):
                self._issue(place)
            for phase, share in enumerate(PHASE_SHARES):
                cells[layout.PHASE_SECONDS + phase] += share * self._noise.uniform(0.98, 1.02)
            for cell in (layout.STEPS, layout.STEP_SECONDS, layout.FORWARDS, layout.BATCH, layout.STEP_COUNTS + 7):
                cells[cell] = float(self.steps)
            cells[layout.SAMPLES], cells[layout.LOSS] = 16.0 * self.steps, 2 + 6 / math.sqrt(self.steps)
            work = (self.steps, 16.0 * self.steps, 16.0 * 4096 * self.steps, 4e14 / layout.FLOPS_UNIT * self.steps, 1)
            cells[layout.WORK : layout.WORK + layout.WORK_CELLS] = work
            entry = layout.LOSS_RING + 1 + (self.steps - 1) % layout.RING_ENTRIES * layout.ENTRY_CELLS
            cells[layout.LOSS_RING], cells[entry], cells[entry + 1] = self.steps, self.steps, cells[layout.LOSS]
            cells[layout.LOSS_SEEN] = cells[layout.LEARNING_RATE_SEEN] = 1.0
            cells[layout.MEMBERSHIP], cells[layout.STEP_MODE] = layout.JOINED, layout.BY_OPTIMIZER
            cells[layout.STEP_AT] = cells[layout.PROGRESS_AT] = self.began + self.steps
            self.pace.update(cells, self.began + self.steps, waits_on_device=False)

    def _issue(self, place):
        kind, cell = layout.COLLECTIVES.index(STEP[place][1]), _channel_cell(place)
        self.cells[cell] += 1
        self.cells[cell + 1] = _fold(self.cells[cell])
        for first, amount in ((layout.OP_COUNTS, 1), (layout.OP_BYTES, 2**25), (layout.OP_WAIT_SECONDS, 0.02)):
            self.cells[first + kind] += amount

    def stop(self, place, on_device, hangs):
        """Unless it `hangs` before that operation, it waits in it. On a device the host runs on to the step's end."""
        cells, self.on_device = self.cells, on_device
        self.issued = place if hangs == "host" else len(STEP) if on_device else place + 1
        for earlier in places(self.stage):
            if earlier < self.issued:
                self._issue(earlier)
        self.function = "hang" if hangs == "host" else "read_loss" if on_device else STEP[place][0]
        cells[layout.BATCH] += 1
        cells[layout.PHASE] = layout.FORWARD if hangs == "host" else layout.OTHER if on_device else layout.WAIT
        if on_device:
            cells[layout.DEVICE_CHECKED_AT] = math.inf
            cells[layout.DEVICE_REACHED] = self.steps * len(STEP) + place - bool(hangs)
        elif not hangs:
            cells[layout.WAIT_CALL], cells[layout.WAIT_SEQ] = place + 1, cells[_channel_cell(place)]

    def events(self):
        """Newest first."""
        left, flags = list(self.cells), layout.ON_DEVICE * self.on_device
        for step in range(self.steps, self.steps - KEPT_STEPS, -1):
            for place in reversed(places(self.stage)):
                if step < self.steps or place < self.issued:
                    cell, number = _channel_cell(place), step * len(STEP) + place
                    at, seq = self.began + step, int(left[cell])
                    left[cell] -= 1
                    yield RawEvent(at, 2**24, layout.OP_EVENT, place + 1, 1, step, step + 1, flags, seq, number)

    def marks(self, groups):
        """Of the first step and the last seven, as a probe keeps them."""
        return [
            {
                "step": step,
                "counts": {
                    groups[role][0]: (step * count, _fold(step * count))
                    for role, count in (("world", 1), ("tensor", 2), ("data", 1))
                },
                "weights": (0.37 * step + self.stage, 11.5),
                "gradients": (0.01 * step + self.stage, 0.8),
                "hyperparameters": HYPERPARAMETERS,
            }
            for step in (1, *range(self.steps - 6, self.steps + 1))
        ]


HYPERPARAMETERS = {"lr": 3e-4, "betas[0]": 0.9, "betas[1]": 0.95, "eps": 1e-8, "weight_decay": 0.1}
