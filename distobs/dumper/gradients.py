"""Backward hooks that neither pile up on parameters nor outlive the dumper's being on."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from distobs.dumper.storage.records import DumpCall
from distobs.probe.hooks.patching import opaque

_FIRST_SWEEP = 1024


class Gradients:
    """Owns one dumper's hooks on leaves. The script's threads add hooks; they fire on those of the backward pass."""

    def __init__(self, record: Callable[[DumpCall, object], None]) -> None:
        self._record = record
        self._generation = 0
        # By id: a weak reference to a parameter would make `torch.utils.swap_tensors` refuse it.
        self._on_leaves: dict[tuple[int, str], tuple[int, dict[str, RemovableHandle]]] = {}
        self._sweep_at = _FIRST_SWEEP

    def watch(self, tensor: torch.Tensor, call: DumpCall) -> None:
        """An activation's hook goes with its graph. A leaf's fires once, unless a later dump has replaced it."""
        generation = self._generation
        is_leaf = tensor.is_leaf

        @opaque
        def hook(gradient: torch.Tensor | None) -> None:
            if is_leaf:
                handle.remove()
            if gradient is not None and generation == self._generation:
                self._record(call, gradient)

        handle = tensor.register_hook(unserializable_hook(hook))
        if is_leaf:
            self._remember((id(tensor), call.name), call, handle)

    def _remember(self, key: tuple[int, str], call: DumpCall, handle: RemovableHandle) -> None:
        step, handles = self._on_leaves.get(key, (call.step, {}))
        tags = repr(call.all_tags)
        for earlier in [other for other in handles if step != call.step or other == tags]:
            handles.pop(earlier).remove()
        self._on_leaves[key] = (call.step, handles | {tags: handle})
        if len(self._on_leaves) >= self._sweep_at:
            entries = list(self._on_leaves.items())
            self._on_leaves = {key: entry for key, entry in entries if any(map(_is_pending, entry[1].values()))}
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._on_leaves))

    def forget(self) -> None:
        self._generation += 1
        on_leaves = self._on_leaves
        self._on_leaves = {}
        for _, handles in list(on_leaves.values()):  # another thread may still be adding one
            for handle in handles.values():
                handle.remove()


def _is_pending(handle: RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())
