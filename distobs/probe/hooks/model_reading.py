"""Reads modules, optimizers and tensors as `passive` does: a script's subclass may override any of their methods."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distobs.probe.hooks import passive, torch_requirements

PLAIN_TENSORS = (torch.Tensor, nn.Parameter)
# Even these reach a TorchFunctionMode and a subclass's `__torch_function__`, unless they are used under `unseen()`.
_base: Any = torch._C.TensorBase
shape = _base.shape.__get__
dtype = _base.dtype.__get__
device = _base.device.__get__
gradient = _base.grad.__get__
is_cpu = _base.is_cpu.__get__
is_leaf = _base.is_leaf.__get__
is_meta = _base.is_meta.__get__
requires_grad = _base.requires_grad.__get__
dimensions = _base.dim  # unlike the shape, a nested tensor has these too
numel = _base.numel
element_size = _base.element_size
unseen: Any = torch._C.DisableTorchFunction
# For the hot path, where each call costs a round of cache misses. A plain tensor needs `unseen()` only in a mode.
in_function_mode: Any = torch_requirements.find("_C._is_torch_function_mode_enabled")
module_fields = vars(nn.Module)["__dict__"].__get__


def _table(module: nn.Module, name: str) -> dict[str, Any]:
    own = passive.fields(module)
    table = passive.fields(own["_actual_script_module"]).get(name) if "_actual_script_module" in own else own.get(name)
    if table is not None and type(table).__module__ == "torch.jit._script":  # TorchScript keeps them in C++
        return dict(table.items())
    return passive.entries(table)


def children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in _table(module, "_modules").items() if child is not None}


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in _table(module, "_parameters").items() if passive.is_a(each, torch.Tensor)}


def layers(module: nn.Module) -> dict[str, nn.Module]:
    """The module and all below it, by the prefix of their parameters' names, in the order of `named_modules`."""
    found = {}
    seen = set()
    pending = [("", module)]
    while pending:
        prefix, layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            found[prefix] = layer
            pending += [(f"{prefix}{name}.", child) for name, child in reversed(children(layer).items())]
    return found


def named_parameters(module: nn.Module) -> dict[str, Any]:
    return {
        prefix + name: parameter
        for prefix, layer in layers(module).items()
        for name, parameter in own_parameters(layer).items()
    }


def parameter_groups(optimizer: object) -> list[dict[Any, Any]]:
    """A wrapper that has a property in their place keeps the real optimizer as `optimizer`."""
    own = passive.fields(optimizer)
    groups = own["param_groups"] if "param_groups" in own else passive.fields(own.get("optimizer")).get("param_groups")
    return [passive.entries(group) for group in passive.contents(groups)]


def trained_parameters(optimizer: object) -> list[Any]:
    listed = [each for group in parameter_groups(optimizer) for each in passive.contents(group.get("params"))]
    return [each for each in listed if passive.is_a(each, torch.Tensor)]
