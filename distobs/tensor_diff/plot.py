"""The geometry of the report's plot: the largest relative error of each layer, on a logarithmic scale."""

from __future__ import annotations

import math
from typing import Any

from distobs.tensor_diff.wording import Document, figure, label

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 1000, 330, 64, 984, 26, 270
MAX_COLUMNS = 300
_SERIES = {"value": "Values", "grad": "Gradients", "param": "Parameters", "param_grad": "Parameter gradients"}
_MARGIN = 22  # between the scale and the rows for "equal" and "off scale"


def error_plot(document: Document) -> dict[str, Any] | None:
    first = document["first_divergence"]
    # After the first divergence every layer is wrong, which would hide where it began.
    tensors = [
        tensor
        for tensor in document["tensors"]
        if (tensor["max_rel"] is not None or tensor["status"] == "differs")
        and tensor["status"] != "unchecked"
        and (not first or tensor["step"] == first["step"])
    ]
    if not tensors:
        return None
    columns = _columns(tensors)
    merged = math.ceil(len(columns) / MAX_COLUMNS)
    names, place = columns[::merged], {name: number // merged for number, name in enumerate(columns)}
    worst: dict[tuple[str, int], Document] = {}
    for tensor in tensors:
        key = (tensor["kind"], place[_column(tensor)])
        worst[key] = max(worst.get(key, tensor), tensor, key=_error)
    tolerances = {tensor["rtol"] for tensor in tensors if tensor["rtol"]}
    powers = [math.log10(error) for error in [*map(_error, worst.values()), *tolerances] if 0 < error < math.inf]
    low = math.floor(min(powers, default=-8))
    high = max(low + 1, math.ceil(max(powers, default=0)))

    def x(column: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (column + 0.5) / len(names), 1)

    def y(error: float) -> float:
        if error in (0, math.inf):
            return TOP if error else BOTTOM
        share = (math.log10(error) - low) / (high - low)
        return round(BOTTOM - _MARGIN - share * (BOTTOM - TOP - 2 * _MARGIN), 1)

    series = []
    for kind, title in _SERIES.items():
        points = [
            {"x": x(column), "y": y(_error(tensor)), "title": f"{label(tensor)}: {_said(tensor)}"}
            for column in range(len(names))
            if (tensor := worst.get((kind, column)))
        ]
        series += [{"kind": kind, "title": title, "points": points}] if points else []
    every = math.ceil(len(names) / 16)
    room = min(40, 130 * every // len(names))
    levels = [(y(10.0**power), f"1e{power}") for power in range(low, min(high, 308) + 1, math.ceil((high - low) / 8))]
    return {
        "frame": {"width": WIDTH, "height": HEIGHT - 30, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        "step": first["step"] if first else None,
        "series": series,
        "levels": [*levels, (BOTTOM, "equal"), *[(TOP, "off scale")] * (math.inf in map(_error, worst.values()))],
        "columns": [(x(n), name if len(name) <= room else f"…{name[1 - room :]}") for n, name in enumerate(names)][
            ::every
        ],
        "tolerances": [(y(tolerance), f"tolerance {tolerance:g}") for tolerance in sorted(tolerances)],
        "first": x(place[_column(first)]) if first else None,
    }


def _column(tensor: Document) -> str:
    if tensor["layer"] is not None:
        return f"layer {tensor['layer']}"
    return str(tensor["module"] or tensor["name"].removeprefix("grad__").removeprefix("non_intrusive__"))


def _columns(tensors: list[Document]) -> list[str]:
    """In the order of the forward pass, which gradients go through backwards."""
    forward = [tensor for tensor in tensors if tensor["kind"] == "value"]
    backward = [tensor for tensor in reversed(tensors) if tensor["kind"] == "grad"]
    return list(dict.fromkeys(map(_column, [*forward, *backward, *tensors])))


def _error(tensor: Document) -> float:
    """Infinite for a difference that has no size: other shapes, or NaN against a number."""
    error = float(tensor["max_rel"] or 0)
    return math.inf if tensor["status"] == "differs" and error <= (tensor["rtol"] or 0) else error


def _said(tensor: Document) -> str:
    return str(tensor["note"] or "different") if _error(tensor) == math.inf else figure(tensor["max_rel"])
