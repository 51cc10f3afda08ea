"""`register_non_intrusive_dumper`: every module's inputs and outputs, under SGLang's names."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from distobs.dumper.compiled import eagerly
from distobs.dumper.context import ThreadTags
from distobs.dumper.sglang import frameworks
from distobs.model.dump_format import Tags
from distobs.probe.hooks.patching import opaque, transparent


class _HookOwner(Protocol):
    """The part of `Dumper` that the hooks use."""

    _awake: bool
    _context: ThreadTags

    def _dump(self, name: str, value: object, save: bool, dims: None, dims_grad: None, tags: Tags, module: str) -> None:
        """Never raises."""


class ModuleHooks:
    """Owns the hooks on one model, which run on whichever thread calls it."""

    def __init__(self, dumper: _HookOwner, model: torch.nn.Module, tags: Tags, everything: bool) -> None:
        self._dumper = dumper
        self._tags = tags
        self._everything = everything
        self._removed = False
        self._undo: list[Callable[[], None]] = []
        self._outer_tags: dict[tuple[int, str], Tags] = {}
        for path, module in model.named_modules():
            if not path:
                self._wrap_forward(module)
            elif not isinstance(module, torch.jit.ScriptModule):  # which refuses hooks
                self._hook(path, module)

    def remove(self) -> None:
        self._removed = True
        while self._undo:
            self._undo.pop()()

    def _hook(self, path: str, module: torch.nn.Module) -> None:
        dumper = self._dumper
        layer_id = _layer_id(path, module)

        @opaque
        def before(_: object, args: Any, kwargs: Any) -> None:
            if dumper._awake:
                eagerly(self._enter, path, layer_id, args, kwargs)

        @opaque
        def after(_: object, args: object, output: object) -> None:
            if dumper._awake or self._outer_tags:
                eagerly(self._leave, path, output)

        self._undo.append(module.register_forward_pre_hook(before, with_kwargs=True).remove)
        self._undo.append(module.register_forward_hook(after, always_call=True).remove)

    def _wrap_forward(self, model: torch.nn.Module) -> None:
        """Not hooks, since servers call the root's `forward` directly."""
        dumper = self._dumper
        original = model.forward
        was_own = "forward" in vars(model)

        @functools.wraps(original)
        @transparent
        def forward(*args: Any, **kwargs: Any) -> Any:
            if dumper._awake:
                eagerly(self._enter, "", None, args, kwargs)
            output = original(*args, **kwargs)
            if dumper._awake:
                eagerly(self._leave, "", output)
            return output

        def unwrap() -> None:
            if vars(model).get("forward") is forward:  # else another wrapper calls it, and it only passes on
                del model.forward
                if was_own:
                    model.forward = original

        model.forward = forward
        self._undo.append(unwrap)

    def _enter(self, path: str, layer_id: object, args: Any, kwargs: Any) -> None:
        if layer_id is not None:
            self._outer_tags[threading.get_ident(), path] = self._dumper._context.update({"layer_id": layer_id})
        for key, value in (*enumerate(args), *kwargs.items()):
            self._dump(path, f"inputs.{key}", value, with_batch=not path)

    def _leave(self, path: str, output: object) -> None:
        self._dump(path, "output", output, with_batch=False)
        if outer := self._outer_tags.pop((threading.get_ident(), path), None):
            self._dumper._context.update(outer)

    def _dump(self, path: str, place: str, value: object, with_batch: bool) -> None:
        if self._removed:
            return
        for key, part in _parts(value, with_batch).items():
            name = key or place.rpartition(".")[2]
            if name not in frameworks.CORE_FIELDS:
                if not self._everything:
                    continue
                name = "non_intrusive__" + ".".join(filter(None, (path, place, key)))
            self._dumper._dump(name, part, True, None, None, self._tags, path)


def _parts(value: object, with_batch: bool) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        return {"": value}
    if isinstance(value, tuple | list):
        tensors = [item for item in value if isinstance(item, torch.Tensor)]
        return {str(number) if len(tensors) > 1 else "": tensor for number, tensor in enumerate(tensors)}
    return frameworks.parts_of(value, with_batch)


def _layer_id(path: str, module: torch.nn.Module) -> object:
    found = re.fullmatch(r"(?:.*\.)?layers\.([0-9]+)", path)
    if not found:
        return None
    if getattr(module, "layer_id", None) is not None:
        return module.layer_id
    number = getattr(module, "layer_number", None)
    return number - 1 if isinstance(number, int) else int(found[1])
