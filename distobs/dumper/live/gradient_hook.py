"""Hands over the gradient of a value as it was at one moment, whatever is done to it in place afterwards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from distobs.probe.hooks.patching import opaque


class GradientHook:
    """Fires once. It holds no tensor, so that it keeps no activation alive."""

    def __init__(self, tensor: torch.Tensor, then: Callable[[Callable[[], torch.Tensor]], None]) -> None:
        self._then: Callable[[Callable[[], torch.Tensor]], None] | None = then
        self._handles: list[RemovableHandle] = []
        if tensor.grad_fn is None:
            self._on_leaf(tensor)
            return
        self._on_node(tensor, None)
        # An operation in place on a view, such as a ReLU after a Linear, takes the view's node out of the graph.
        base = tensor._base
        whole = base is not None and base.numel() == tensor.numel() and base.dtype == tensor.dtype
        if base is not None and base.grad_fn is not None and whole and base.is_contiguous() and tensor.is_contiguous():
            self._on_node(base, tensor.shape)

    def _on_leaf(self, tensor: torch.Tensor) -> None:
        @opaque
        def hook(gradient: torch.Tensor | None) -> None:
            self._fire(gradient, None)

        self._handles.append(tensor.register_hook(unserializable_hook(hook)))

    def _on_node(self, tensor: Any, shape: torch.Size | None) -> None:
        place = tensor.output_nr

        @opaque
        def hook(gradients: tuple[torch.Tensor | None, ...]) -> None:
            self._fire(gradients[place], shape)

        self._handles.append(tensor.grad_fn.register_prehook(hook))

    def _fire(self, gradient: torch.Tensor | None, shape: torch.Size | None) -> None:
        if gradient is not None and (then := self._then) is not None:
            self._then = None
            then(lambda: gradient if shape is None else gradient.reshape(shape))

    def remove(self) -> None:
        self._then = None
        for handle in self._handles:
            handle.remove()
