"""What autograd's graph says of a loss, just before its backward pass. Use it under `model_reading.unseen()`."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import torch

from distobs.probe.hooks import interrupts
from distobs.probe.hooks.readback import unwatched

_MOST_SCALAR_NODES = 12
_MOST_NODES = 400
_ENOUGH_PRODUCTS = 8
# A divided loss is still one after these.
_PASSED_THROUGH = ("Add", "Sub", "Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "_DDPSink")
_PRODUCTS = ("MmBackward0", "AddmmBackward0", "BmmBackward0", "LinearBackward0")
_node_of = vars(torch._C.TensorBase)["grad_fn"].__get__


class Divisor(NamedTuple):
    value: float | None  # None on a device, and where it cannot be read
    tensor: Any  # None where it cannot be read


def _operand(node: Any) -> Any:
    """The second one of a product or quotient, unless unpacking it would call a hook of the script's.

    `_raw_saved_other` points into the node, so it must not outlive that.
    """
    try:
        is_plain = getattr(node._raw_saved_other, "unpack_hook", True) is None
        return node._saved_other if is_plain and unwatched() else None
    except (AttributeError, RuntimeError) as error:  # an earlier pass has freed it
        interrupts.pass_on(error)
        return None


def _value(operand: Any) -> float | None:
    if type(operand) is torch.Tensor and operand.is_cpu and operand.numel() == 1 and not operand.is_complex():
        operand = operand.item()
    return float(operand) if type(operand) in (int, float) and math.isfinite(operand) else None


def divisors(loss: Any) -> list[Divisor]:
    """What it has last been divided by. A factor counts as its inverse."""
    found = []
    node = _node_of(loss)
    for _ in range(_MOST_SCALAR_NODES):
        name = type(node).__name__
        if name == "DivBackward0":
            operand = _operand(node)
            found.append(Divisor(_value(operand), operand))
        elif name == "MulBackward0":
            if factor := _value(_operand(node)):
                found.append(Divisor(1 / factor, None))
        elif name.partition("Backward")[0] not in _PASSED_THROUGH:
            break
        node = next((following for following, _ in node.next_functions if following is not None), None)
    return found


def multiplies_in_float32(loss: Any) -> bool:
    """Whether the last few matrix products all do. A compiled graph shows none."""
    types: list[torch.dtype] = []
    pending = deque([_node_of(loss)])
    seen: dict[int, Any] = {}  # holds the nodes, so that their ids stay theirs
    while pending and len(seen) < _MOST_NODES and len(types) < _ENOUGH_PRODUCTS:
        node = pending.popleft()
        if node is None or id(node) in seen:
            continue
        seen[id(node)] = node
        name = type(node).__name__
        if name.startswith("Compiled"):
            return False
        if name in _PRODUCTS:
            types += [each.dtype for each in getattr(node, "_input_metadata", ())]
        pending += [following for following, _ in node.next_functions]
    return set(types) == {torch.float32}
