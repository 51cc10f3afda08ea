"""Hands over the gradient of a value as it was at one moment, whatever is done to it in place afterwards."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from distobs.probe.hooks.patching import opaque

Receiver = Callable[[torch.Tensor, torch.Size | None], None]  # takes a gradient, and the shape to give it


class GradientHook:
    """Fires once, on the thread of the backward pass. It holds no tensor, so that it keeps no activation alive."""

    def __init__(self, tensor: torch.Tensor, then: Receiver) -> None:
        self._then: Receiver | None = then
        self._handles = [self._register(tensor, None)]
        # An operation in place on a view, such as a ReLU after a Linear, takes the view's node out of the graph.
        base = tensor._base
        if tensor.grad_fn is None or base is None or base.grad_fn is None:
            return
        whole = base.numel() == tensor.numel() and base.dtype == tensor.dtype
        if whole and base.is_contiguous() and tensor.is_contiguous():
            self._handles.append(self._register(base, tensor.shape))

    def _register(self, tensor: torch.Tensor, shape: torch.Size | None) -> RemovableHandle:
        place = tensor.output_nr

        @opaque
        def fire(gradient: torch.Tensor | None) -> None:
            then = self._then
            if gradient is not None and then is not None:
                self._then = None
                then(gradient, shape)

        @opaque
        def on_node(gradients: tuple[torch.Tensor | None, ...]) -> None:
            fire(gradients[place])

        if tensor.grad_fn is None:
            return tensor.register_hook(unserializable_hook(fire))  # type: ignore[no-any-return]
        return tensor.grad_fn.register_prehook(on_node)

    def remove(self) -> None:
        self._then = None
        for handle in self._handles:
            handle.remove()
