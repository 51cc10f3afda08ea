"""The dumper's methods: those of both versions of SGLang's, and a few more."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from distobs.config import DumperConfig
from distobs.dumper import metrics, settings
from distobs.dumper.compiled import eagerly
from distobs.dumper.context import ThreadTags
from distobs.dumper.cuda_graphs import graphs
from distobs.dumper.gradients import Gradients
from distobs.dumper.settings import Setup
from distobs.dumper.sglang import frameworks
from distobs.dumper.sglang.module_hooks import ModuleHooks
from distobs.dumper.storage.recording import Recording
from distobs.dumper.storage.records import DumpCall
from distobs.dumper.storage.writer import writer
from distobs.dumper.values import LAZY, fields_of, plain
from distobs.model.dump_format import KINDS, Tags
from distobs.probe.hooks.patching import opaque, transparent
from distobs.protocol.slots import DumperStatus

Function = TypeVar("Function", bound=Callable[..., Any])
_PLACE = ("dir", "exp_name", "partial_name", "max_disk")
_NAME_PATIENCE_SECONDS = 1.0


class Dumper:
    """Off until `enable` is set. Bad settings raise; nothing that goes wrong in a dump reaches the caller.

    It owns its settings, step, tags and hooks. Any thread may dump.
    """

    def __init__(
        self, config: DumperConfig | Mapping[str, object] | None = None, environ: Mapping[str, str] | None = None
    ) -> None:
        # Whether a call has anything to do. It is all that a disabled dump reads, and all that compiled code guards.
        self._awake = False
        self._environ = os.environ if environ is None else environ
        self._step = 0
        self._context = ThreadTags()
        self._recording = Recording()
        self._gradients = Gradients(lambda call, gradient: self._add(self._setup, call, gradient))
        self._hooks: list[ModuleHooks] = []
        self._setup = settings.from_variables(self._environ)
        given = dataclasses.asdict(config) if isinstance(config, DumperConfig) else config
        self._apply(self._setup.changed(given or {}))

    @opaque
    def dump(
        self, name: str, value: object, save: bool = True, dims: str | None = None, dims_grad: str | None = None,
        grafter_extras: object = None, **tags: object,
    ) -> None:  # fmt: skip
        """Record a value, or what a function returns, and with `enable_grad` its gradient when that is computed."""
        if self._awake:
            eagerly(self._dump, name, value, save, dims, dims_grad, tags)

    @opaque
    def dump_dict(self, name_prefix: str, data: object, save: bool = True, **tags: Any) -> None:
        """Dump each item of a dict, or each attribute of an object, as `<name_prefix>_<key>`."""
        if self._awake:
            eagerly(self._dump_dict, name_prefix, data, save, tags)

    @opaque
    def dump_model(
        self, model: torch.nn.Module, name_prefix: str = "param", save: bool = True,
        get_grad: Callable[[Any], object] | None = None, step: int | None = None, **tags: object,
    ) -> None:  # fmt: skip
        """Record the parameters (`enable_model_value`) and the gradients that they have (`enable_model_grad`)."""
        if self._awake:
            eagerly(self._dump_model, model, name_prefix, save, get_grad, step, tags)

    @opaque
    def record(
        self, name: str, value: object, *, step: int, kind: str = "value", module: str | None = None, **tags: object
    ) -> None:
        """Record one value under a given step, with no hook for its gradient."""
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
        if self._awake:
            eagerly(self._record, name, value, step, kind, module, tags)

    @opaque
    def step(self) -> None:
        """Call after each iteration. The first is 0."""
        if self._awake:
            eagerly(self._advance)

    @opaque
    def on_forward_pass_start(self) -> None:
        """Call before each iteration. The first is 1. This chooses the older layout."""
        if not self._setup.older and (self._awake or not is_dynamo_compiling()):
            eagerly(self._become_older)
        if self._awake:
            eagerly(self._advance)

    @opaque
    def set_ctx(self, /, **tags: object) -> None:
        """Add tags to this thread's later dumps. None removes one."""
        self._tag(tags)

    def ctx(
        self, _extractor: Callable[[Any], Mapping[str, object]] | None = None, **tags: object
    ) -> Callable[[Function], Function]:
        """A decorator that sets tags during a call: these, or those that a function finds in its first argument."""
        if (_extractor is None) == (not tags):
            raise ValueError("ctx() must be given either a function or tags, and cannot mix them")

        def decorate(function: Function) -> Function:
            @functools.wraps(function)
            @transparent
            def tagged(*args: Any, **kwargs: Any) -> Any:
                if not self._awake and is_dynamo_compiling():
                    return function(*args, **kwargs)
                outer = eagerly(self._enter, _extractor, args, tags)
                try:
                    return function(*args, **kwargs)
                finally:
                    self._tag(outer or {})

            return cast(Function, tagged)

        return decorate

    def register_non_intrusive_dumper(self, model: torch.nn.Module, spec_role: str | None = None) -> ModuleHooks | None:
        """Dump what `non_intrusive_mode` names from each module, until `remove()` is called on the result.

        `spec_role` becomes a tag of these dumps, to tell the draft model of speculative decoding from the target.
        """
        self._wake()
        if self._config.non_intrusive_mode == "off":
            return None
        tags = {"spec_role": spec_role} if spec_role else {}
        self._hooks.append(ModuleHooks(self, model, tags, everything=self._config.non_intrusive_mode == "all"))
        return self._hooks[-1]

    @contextlib.contextmanager
    def capture_output(self) -> Iterator[dict[str, dict[str, Any]]]:
        """Collect `{name: {"value", "meta"}}` in place of files."""
        if self._recording.captured is not None:
            raise AssertionError("capture_output() cannot be nested")  # SGLang's type
        self._recording.captured = {}
        try:
            yield self._recording.captured
        finally:
            self._recording.captured = None

    def configure(self, /, **fields: object) -> None:
        """Change settings: all of them, or none if one is bad."""
        self._apply(self._setup.changed(fields))

    def configure_default(self, /, **fields: object) -> None:
        """Like `configure`, for the settings that have no variable set."""
        taken = settings.texts(self._environ, fields)
        self.configure(**{name: value for name, value in fields.items() if name not in taken})

    def check_configuration(self, /, **fields: object) -> None:
        """Raise as `configure` would, and change nothing."""
        self._setup.changed(fields)

    def apply_source_patches(self) -> None:
        """There are none: setting `source_patcher_config` is refused."""

    @property
    def may_enable(self) -> bool:
        return self._config.enable or self._setup.port is not None

    def reset(self) -> None:
        """Clear the counters, the tags and the hooks. The settings and the run's name stay."""
        self._remove_hooks()
        self._gradients.forget()
        self._step = 0
        self._recording.index = 0
        self._context = ThreadTags()
        folder = self._recording.folder
        if folder and folder.stopped:
            self._recording.folder = None
        if not self._setup.older:
            self._recording.cleaned.clear()

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until everything dumped so far is written. False if `timeout` seconds were not enough."""
        return writer.flush(timeout)

    def close(self) -> None:
        """Turn off, remove every hook and flush."""
        self.configure(enable=False)
        self._remove_hooks()
        self.flush()

    def get_state(self) -> dict[str, Any]:
        config = dataclasses.asdict(self._config)
        if folder := self._recording.folder:
            config["partial_name" if self._setup.older else "exp_name"] = folder.name(_NAME_PATIENCE_SECONDS)
        return {"config": config, "dump_index": self._recording.index, self._setup.step_key: self._step}

    def status(self) -> DumperStatus:
        """How writing is going. It waits for nothing; `queued` is that of the whole process."""
        folder = self._recording.folder
        counts = self._recording.counts
        return {
            "enabled": self._config.enable,
            "folder": str(folder.path) if folder and folder.name(0) else None,
            "step": self._step,
            "dumps": counts.dumps,
            "bytes": counts.bytes,
            "errors": counts.errors,
            "dropped": counts.dropped,
            "queued": writer.queued,
            "stopped": folder.stopped if folder else None,
        }

    def _apply(self, setup: Setup) -> None:
        before = self._setup
        self._setup = setup
        self._config = setup.config
        moved = any(getattr(before.config, name) != getattr(setup.config, name) for name in _PLACE)
        if moved or before.older != setup.older:
            self._recording.folder = None
        if not (setup.config.enable and setup.config.enable_grad):
            self._gradients.forget()
        if setup.config.cuda_graph_enable:
            graphs.serve(self)
        # A server captures its graphs as it starts, long before anyone turns the dumper on.
        self._awake = setup.config.enable or setup.config.cuda_graph_enable

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _become_older(self) -> None:
        self._apply(self._setup.changed({}, older=True))

    def _wake(self) -> bool:
        """Whether values are wanted. Every call that has something to do asks this first."""
        return self._config.enable or self._is_in_graph()

    def _is_in_graph(self) -> bool:
        return self._config.cuda_graph_enable and graphs.is_capturing()

    def _advance(self) -> None:
        if self._wake() and self._config.enable:
            self._step += 1
            metrics.STEPS.add()
            with self._harmless("a step"):
                self._recording.announce(self._setup, self._step)

    @contextlib.contextmanager
    def _harmless(self, what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._recording.counts.fail_with("capture", f"cannot dump {what}", error)

    @opaque
    def _tag(self, tags: Mapping[str, object]) -> None:
        if self._awake or not is_dynamo_compiling():
            eagerly(self._enter, None, (), tags)

    def _enter(self, extractor: Any, arguments: tuple[Any, ...], tags: Mapping[str, object]) -> Tags:
        try:
            return self._context.update(extractor(arguments[0]) if extractor else tags)
        except Exception as error:
            self._recording.counts.fail_with("capture", "cannot set the dumper's context", error)
            return {}

    def _admit(
        self, setup: Setup, name: object, kind: str, step: int, tags: Tags, module: str | None, save: bool = True
    ) -> DumpCall | None:
        """None if the step is not sampled or the filter refuses."""
        first_step = 1 if setup.older else 0
        if (step - first_step) % setup.config.every_n_steps and not self._is_in_graph():
            return None
        recompute_status = "disabled" if setup.older else frameworks.recompute_status()
        call = DumpCall(str(name), kind, step, tags, self._context.get(), module, save, recompute_status)
        if setup.filter:
            own = {"name": call.name} if setup.older else {"name": call.name, "recompute_status": call.recompute_status}
            try:
                if not setup.filter.accepts(own | call.all_tags | own):
                    return None
            except Exception as error:
                what = f"{call.name!r} is left out, because the filter {setup.filter.text!r} failed"
                self._recording.counts.fail_with("filter", what, error)
                return None
        call.tags = {key: plain(value) for key, value in tags.items()}
        return call

    def _add(self, setup: Setup, call: DumpCall, value: object) -> None:
        """Never raises."""
        if not setup.config.cuda_graph_enable:
            self._recording.add(setup, call, value)
            return
        try:
            if not graphs.keep(self, call, value, setup.config.cuda_graph_budget_mb << 20) and setup.config.enable:
                self._recording.add(setup, call, value)
        except Exception as error:
            self._recording.counts.fail_with("capture", f"the CUDA graph's replays will lack {call.name!r}", error)

    def _replayed(self, call: DumpCall, value: torch.Tensor) -> None:
        """Dumps a graph's copy under the step, the filter and the outer tags that hold now."""
        setup = self._setup
        if not (setup.config.enable and setup.config.cuda_graph_enable):
            return
        with self._harmless(repr(call.name)):
            name = call.name.removeprefix("grad__") if call.kind in ("grad", "param_grad") else call.name
            # A gradient follows its value through the filter.
            if now := self._admit(setup, name, call.kind, self._step, call.all_tags, call.module):
                self._add(setup, dataclasses.replace(call, step=now.step, context=now.context | call.context), value)

    def _dump(
        self, name: str, value: object, save: bool, dims: object, dims_grad: object, tags: Tags,
        module: str | None = None,
    ) -> None:  # fmt: skip
        try:  # the hot path: `_harmless` would cost more
            if not self._wake():
                return
            setup = self._setup
            if not (setup.config.enable_value or setup.config.enable_grad):
                return
            call = self._admit(setup, name, "value", self._step, tags, module, save)
            if call is None:
                return
            call.dims = plain(dims)
            call.dims_grad = plain(dims_grad)
            if isinstance(value, LAZY):
                value = value()
            if setup.config.enable_value:
                self._add(setup, call, value)
            if setup.config.enable_grad and isinstance(value, torch.Tensor) and value.requires_grad:
                gradient = DumpCall(f"grad__{call.name}", "grad", call.step, call.tags, call.context, module, save)
                gradient.dims = call.dims if call.dims_grad is None else call.dims_grad
                self._gradients.watch(value, gradient)
        except Exception as error:
            self._recording.counts.fail_with("capture", f"cannot dump {name!r}", error)

    def _dump_dict(self, prefix: str, data: object, save: bool, tags: Tags) -> None:
        dims, dims_grad, _ = (tags.pop(key, None) for key in ("dims", "dims_grad", "grafter_extras"))
        with self._harmless(repr(prefix)):
            if self._wake():
                for key, value in fields_of(data).items():
                    self._dump(f"{prefix}_{key}", value, save, dims, dims_grad, tags)

    def _dump_model(
        self, model: torch.nn.Module, prefix: str, save: bool, get_grad: Any, step: int | None, tags: Tags
    ) -> None:
        if not self._wake():
            return
        setup = self._setup
        with self._harmless(f"the model {prefix!r}"):
            step = self._step if step is None else int(step)
            offset = 0 if setup.older else frameworks.layer_offset(model)
            for local_path, parameter in model.named_parameters():
                path = frameworks.renumbered(local_path, offset)
                call = self._admit(setup, f"{prefix}__{path}", "param", step, tags, path.rpartition(".")[0], save)
                if call and setup.config.enable_model_value:
                    self._add(setup, call, parameter)
                if call and setup.config.enable_model_grad:
                    with self._harmless(f"the gradient of {path!r}"):
                        gradient = get_grad(parameter) if get_grad else parameter.grad
                        if gradient is not None and gradient is not False:
                            call = dataclasses.replace(call, name=f"grad__{call.name}", kind="param_grad")
                            self._add(setup, call, gradient)

    def _record(self, name: str, value: object, step: int, kind: str, module: str | None, tags: Tags) -> None:
        with self._harmless(repr(name)):
            if not self._wake():
                return
            if call := self._admit(self._setup, name, kind, int(step), tags, plain(module)):
                if kind == "grad":  # named as the backward hooks name theirs
                    call.recompute_status = None
                self._add(self._setup, call, value() if isinstance(value, LAZY) else value)
