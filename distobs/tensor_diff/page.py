"""A comparison as one HTML file that loads nothing else, with a plot of each layer's largest relative error."""

from __future__ import annotations

import math
from importlib import resources

import jinja2

from distobs.model.text import sentence
from distobs.tensor_diff import wording
from distobs.tensor_diff.documents import DiffReport, Status, TensorComparison

MAX_ROWS = 1000
MAX_COLUMNS = 300
_FRAME = {"width": 1000, "height": 300, "left": 64, "right": 984, "top": 26, "bottom": 270}
_TABLES: tuple[Status, ...] = ("differs", "unchecked", "only_in_a", "only_in_b", "close", "identical")
_MARGIN = 22  # between the scale and the rows for "equal" and "off scale"
_SERIES = {"value": "Values", "grad": "Gradients", "param": "Parameters", "param_grad": "Parameter gradients"}


def render(document: DiffReport) -> str:
    templates = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.one_line(value) if type(value) is str else value,
    )
    tables = [(each, sentence(wording.STATUS_WORDS[each]), wording.with_status(document, each)) for each in _TABLES]
    template = templates.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(document=document, plot=_plot(document), tables=tables, most=MAX_ROWS, say=wording)


def _plot(document: DiffReport) -> dict[str, object] | None:
    """The geometry that the template draws, on a logarithmic scale."""
    first = document["first_divergence"]
    # After the first divergence every layer is wrong, which would hide where it began. An aligned row has all steps.
    step = first["step"] if first and not document["aligned"] else None
    tensors = [
        tensor
        for tensor in document["tensors"]
        if (tensor["max_rel"] is not None or tensor["status"] == "differs")
        and tensor["status"] != "unchecked"
        and step in (None, tensor["step"])
    ]
    if not tensors:
        return None
    columns = _columns(tensors)
    merged = math.ceil(len(columns) / MAX_COLUMNS)
    names = columns[::merged]
    place = {name: number // merged for number, name in enumerate(columns)}
    worst: dict[tuple[str, int], TensorComparison] = {}
    for tensor in tensors:
        key = (tensor["kind"], place[_column(tensor)])
        worst[key] = max(worst.get(key, tensor), tensor, key=_error)
    errors = [_error(tensor) for tensor in worst.values()]
    tolerances = sorted({tensor["rtol"] for tensor in tensors if tensor["rtol"]})
    powers = [math.log10(error) for error in errors + tolerances if 0 < error < math.inf]
    low = math.floor(min(powers, default=-8))
    high = max(low + 1, math.ceil(max(powers, default=0)))

    def x(column: int) -> float:
        return round(_FRAME["left"] + (_FRAME["right"] - _FRAME["left"]) * (column + 0.5) / len(names), 1)

    def y(error: float) -> float:
        if error in (0, math.inf):
            return _FRAME["top" if error else "bottom"]
        share = (math.log10(error) - low) / (high - low)
        return round(_FRAME["bottom"] - _MARGIN - share * (_FRAME["bottom"] - _FRAME["top"] - 2 * _MARGIN), 1)

    series = []
    for kind, title in _SERIES.items():
        own = [(column, worst[kind, column]) for column in range(len(names)) if (kind, column) in worst]
        if own:
            points = [{"x": x(column), "y": y(_error(tensor)), "title": _tooltip(tensor)} for column, tensor in own]
            series.append({"kind": kind, "title": title, "points": points})
    every = math.ceil(len(names) / 16)
    longest = min(40, 130 * every // len(names))
    labels = [(x(n), name if len(name) <= longest else f"…{name[1 - longest :]}") for n, name in enumerate(names)]
    levels = [(y(10.0**power), f"1e{power}") for power in range(low, min(high, 308) + 1, math.ceil((high - low) / 8))]
    levels.append((y(0), "equal"))
    if math.inf in errors:
        levels.append((y(math.inf), "off scale"))
    return {
        "frame": _FRAME,
        "step": step,
        "series": series,
        "levels": levels,
        "columns": labels[::every],
        "tolerances": [(y(tolerance), f"tolerance {tolerance:g}") for tolerance in tolerances],
        "first": x(place[_column(first)]) if first else None,
    }


def _column(tensor: TensorComparison) -> str:
    if tensor["layer"] is not None:
        return f"layer {tensor['layer']}"
    return tensor["module"] or tensor["name"].removeprefix("grad__").removeprefix("non_intrusive__")


def _columns(tensors: list[TensorComparison]) -> list[str]:
    """In the order of the forward pass, which gradients go through backwards."""
    forward = [tensor for tensor in tensors if tensor["kind"] == "value"]
    backward = [tensor for tensor in reversed(tensors) if tensor["kind"] == "grad"]
    return list(dict.fromkeys(map(_column, [*forward, *backward, *tensors])))


def _error(tensor: TensorComparison) -> float:
    """Infinite for a difference that has no size: other shapes, or NaN against a number."""
    error = float(tensor["max_rel"] or 0)
    return math.inf if tensor["status"] == "differs" and error <= (tensor["rtol"] or 0) else error


def _tooltip(tensor: TensorComparison) -> str:
    if _error(tensor) == math.inf:
        return f"{wording.label(tensor)}: {tensor['note'] or 'different'}"
    return f"{wording.label(tensor)}: {wording.figure(tensor['max_rel'])}"
