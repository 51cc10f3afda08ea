"""Estimates a model's FLOPs from the shapes of its weights. Use it under `model_reading.unseen()`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import nn

from distobs.probe.hooks import model_reading, passive
from distobs.probe.sources.work.inputs import Shape

# A weight is multiplied and added once in each of forward, its input's gradient and its own gradient.
FORWARD_ONLY = 2
FROZEN = 4
TRAINED = 6
ATTENTION = 12  # two products of each token with each other one, in the same three passes
_QUERIES = ("q_proj", "wq", "query", "to_q")
_OUTPUTS = ("o_proj", "out_proj", "c_proj", "wo", "proj", "linear_proj", "dense", "out", "output")
_TABLES = ("emb", "pos", "token")  # in the names of weights that are added or looked up
_EXPERTS = ("expert", "moe")
_CROSSING = (nn.TransformerDecoderLayer, nn.modules.conv._ConvNd)


class ModelCost(NamedTuple):
    """In FLOPs of a training step."""

    per_row: float  # a token, or a row of the input
    per_pair: float  # of tokens in one sequence
    width: int  # what the first matrix takes
    has_frozen: bool


class _Matrix(NamedTuple):
    shape: Shape
    is_trained: bool


def is_embedding(layer: nn.Module) -> bool:
    name = type(layer).__name__
    return passive.is_a(layer, nn.Embedding) or (name.endswith("Embedding") and not model_reading.children(layer))


def _flattened(layers: list[nn.Module]) -> dict[int, dict[str, _Matrix]]:
    """By the layer's id, the weights that the first FSDP keeps in a flat parameter."""
    found: dict[int, dict[str, _Matrix]] = {}
    for layer in layers:
        flat = passive.fields(passive.fields(layer).get("_handle")).get("flat_param")
        own = passive.fields(flat)
        originals = passive.contents(own.get("_params"))
        shapes = passive.contents(own.get("_shapes"))
        for place, (info, shape) in enumerate(zip(passive.contents(own.get("_param_infos")), shapes, strict=False)):
            is_trained = model_reading.requires_grad(originals[place] if originals else flat)
            found.setdefault(id(info[1]), {})[info[0]] = _Matrix(tuple(shape), is_trained)
        for name, owner, _, first_name, first_owner, _ in passive.contents(own.get("_shared_param_infos")):
            found.setdefault(id(owner), {})[name] = found[id(first_owner)][first_name]
    return found


def _whole_shape(layer: nn.Module, parameter: Any) -> Shape:
    """A DTensor gives its own. ZeRO 3 leaves an empty tensor, and quantization a packed one."""
    if (shape := passive.fields(parameter).get("ds_shape")) is not None:
        return tuple(passive.contents(shape))
    sizes = tuple(passive.fields(layer).get(name) for name in ("out_features", "in_features"))
    if not model_reading.dtype(parameter).is_floating_point and all(type(size) is int for size in sizes):
        return sizes  # type: ignore[return-value]
    return tuple(model_reading.shape(parameter))


def _weights(layers: list[nn.Module]) -> dict[int, dict[str, _Matrix]]:
    flattened = _flattened(layers)
    return {
        id(layer): {
            name: _Matrix(_whole_shape(layer, parameter), model_reading.requires_grad(parameter))
            for name, parameter in model_reading.own_parameters(layer).items()
            if name != "_flat_param"
        }
        | flattened.get(id(layer), {})
        for layer in layers
    }


def _is_beyond_us(prefix: str, layer: nn.Module) -> bool:
    """A token does not meet each weight once: there are experts, convolutions, or a second sequence."""
    has_experts = any(word in f"{prefix}{type(layer).__name__}".lower() for word in _EXPERTS)
    has_encoder = passive.fields(passive.fields(layer).get("config")).get("is_encoder_decoder") is True
    return has_experts or has_encoder or any(passive.is_a(layer, kind) for kind in _CROSSING)


def _attention_width(layer: nn.Module, weights: dict[int, dict[str, _Matrix]]) -> int:
    """All heads together, or 0 for another kind of layer."""
    name = type(layer).__name__.lower()
    if "attention" not in name and "attn" not in name:
        return 0
    children = model_reading.children(layer)
    for names, side in ((_QUERIES, 0), (_OUTPUTS, 1)):
        for child in (children[each] for each in names if each in children):
            child = model_reading.children(child).get("base_layer", child)  # beneath LoRA's
            matrix = weights.get(id(child), {}).get("weight")
            if matrix and len(matrix.shape) == 2:
                return matrix.shape[side]
    return 0


def model_cost(modules: list[nn.Module]) -> ModelCost | None:
    """Of these modules together, as they are before any sharding that torch or DeepSpeed does."""
    named = [pair for module in modules for pair in model_reading.layers(module).items()]
    if any(_is_beyond_us(prefix, layer) for prefix, layer in named):
        return None
    layers = list({id(layer): layer for _, layer in named}.values())
    weights = _weights(layers)
    per_row = 0
    width = 0
    has_frozen = False
    gradients_flow = False  # some layer before this one is trained
    for layer in layers:
        for name, (shape, is_trained) in weights[id(layer)].items():
            gradients_flow |= is_trained
            if len(shape) < 2 or is_embedding(layer) or any(word in name for word in _TABLES):
                continue
            if len(shape) > 2:
                return None
            width = width or shape[1]
            has_frozen |= not is_trained
            frozen = FROZEN if gradients_flow else FORWARD_ONLY
            per_row += math.prod(shape) * (TRAINED if is_trained else frozen)
    per_pair = ATTENTION * sum(_attention_width(layer, weights) for layer in layers)
    return ModelCost(per_row, per_pair, width, has_frozen) if per_row else None
