"""The calls that save a checkpoint, for as long as they keep the training thread."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from threading import get_ident
from types import FunctionType, ModuleType
from typing import Any

import torch

from distobs.probe.attachment import attachment
from distobs.probe.hooks import passive
from distobs.probe.hooks.patching import opaque, redirect, transparent, wrapped
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps.asides import asides
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import CHECKPOINT, OTHER

_DCP = "torch.distributed.checkpoint"
# In modules that a script may import at any time, or never: the module, the function, and the name that people know.
_LATER = (
    (f"{_DCP}.state_dict_saver", "save", f"{_DCP}.save"),
    (f"{_DCP}.state_dict_saver", "async_save", f"{_DCP}.async_save"),
    (f"{_DCP}.state_dict_saver", "save_state_dict", f"{_DCP}.save_state_dict"),
    ("safetensors.torch", "save_file", "safetensors' save_file"),
    ("safetensors.torch", "save", "safetensors' save"),
)
_tracing = torch.compiler.is_dynamo_compiling


class Checkpoints(Source):
    """Its hooks run on any thread, and time only the training one. A save on another costs the steps nothing."""

    name = "checkpoints"
    records = "Time spent in `torch.save`, `torch.distributed.checkpoint` and safetensors"
    needs = HIDING

    def __init__(self) -> None:
        super().__init__()
        self._unhooked = dict.fromkeys(_LATER)

    def install(self) -> None:
        # Under both names, as a pickle of the function finds it by the second.
        hooked = wrapped(torch.serialization.save, "save", partial(self._timed, "torch.save"))
        if torch.save is torch.serialization.save:
            vars(torch)["save"] = hooked
        vars(torch.serialization)["save"] = hooked
        attachment.periodic_tasks.append(self._hook_new_modules)
        clock.on_mark.append(self._hook_new_modules)

    def _hook_new_modules(self, *_: object) -> None:
        """Scripts have bound these functions by then, so it is their code that is replaced."""
        try:
            for listed in list(self._unhooked) if self.on else ():
                path, name, saver = listed
                module = sys.modules.get(path)
                function = vars(module).get(name) if type(module) is ModuleType else None
                # Two threads come here, and only one of them can take the entry out.
                if type(function) is FunctionType and self._unhooked.pop(listed, False) is None:
                    self._hook(inspect.unwrap(function), saver)
        except Exception as error:
            self.fail(error)

    def _hook(self, function: Any, saver: str) -> None:
        if type(function) is FunctionType and not function.__closure__:
            vars(function)["__signature__"] = inspect.signature(function)
            redirect(function, partial(self._timed, saver))
            transparent(function)

    def _timed(self, saver: str, original: Any) -> Any:
        @transparent
        def call(*args: Any, **kwargs: Any) -> Any:
            if _tracing() or not self._is_checkpoint(args):
                return original(*args, **kwargs)
            try:
                self._begin(saver)
                result = original(*args, **kwargs)
                self._end(True)
            except BaseException:
                self._end(False)
                raise
            return result

        return call

    @opaque
    def _is_checkpoint(self, args: tuple[Any, ...]) -> bool:
        """Not start-up's saves, a dataset's cache, or a storage that is saved because its tensor is pickled."""
        if not self.on or not clock.steps or asides.open == CHECKPOINT or get_ident() != clock.thread:
            return False
        saved = args[0] if args else None
        return clock.phase == OTHER and not (
            passive.is_a(saved, torch.storage.TypedStorage) or passive.is_a(saved, torch.UntypedStorage)
        )

    @opaque
    def _begin(self, saver: str) -> None:
        try:
            asides.begin_checkpoint(saver)
        except Exception as error:
            self.fail(error)

    @opaque
    def _end(self, worked: bool) -> None:
        try:
            asides.end_checkpoint(worked)
        except Exception as error:
            self.fail(error)


checkpoints = Checkpoints()
