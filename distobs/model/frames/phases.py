"""The phase of a step that a sampled stack is in."""

from __future__ import annotations

from distobs.model.frames.frame import Frames

# The first that any frame has counts: a dataset may call modules, and backward may issue collectives.
_FOLDERS = (
    ("/torch/utils/data/", "input"),
    ("/torch/distributed/distributed_c10d.py", "waiting"),
    ("/torch/autograd/graph.py", "backward"),
    ("/torch/optim/optimizer.py", "optimizer"),
    ("/torch/nn/modules/module.py", "forward"),
)


def phase_of(frames: Frames) -> str:
    return next((phase for part, phase in _FOLDERS if any(part in frame.file for frame in frames)), "other")
