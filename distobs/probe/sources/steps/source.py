"""The source of steps and phases. Its hooks are in `forward`, `backward`, `optimizers` and `loaders`."""

from __future__ import annotations

from distobs.probe import spans
from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps import backward, forward, loaders, optimizers
from distobs.probe.sources.steps.asides import asides
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import BY_CALL, BY_OPTIMIZER


def _void_passes() -> None:
    """A script that trains by hand, or that only infers and counts its own steps, has done its work in them."""
    if clock.mode == BY_OPTIMIZER and not backward.backwards.passes:
        asides.begin_again()


class Steps(Source):
    name = "steps"
    records = "Steps, phases, forward passes, samples and the learning rate. `numerics` and the GPU's times need it"
    needs = (
        *HIDING,
        "_C._ImperativeEngine",
        "_C._current_graph_task_id",
        "_C._is_torch_function_mode_enabled",
        "_C._is_tracing",
        "autograd._engine_run_backward",
        "nn.Module._call_impl",
        "nn.Module._compiled_call_impl",
        "nn.Module._wrapped_call_impl",
        "optim.Optimizer._patch_step_function",
        "optim.Optimizer.profile_hook_step",
        "utils.data.dataloader._BaseDataLoaderIter",
    )

    def install(self) -> None:
        clock.source = self
        clock.on_mark += [asides.end_start_up, optimizers.optimizers.note_resumption]
        clock.on_recount = _void_passes
        asides.is_in_eval_mode = forward.forwards.is_in_eval_mode
        for hooks in (loaders, forward, backward, optimizers):
            hooks.install(self)
        spans.hide_from_compiler()

    def explicit_step(self) -> None:
        try:
            self.session.claim()
            clock.adopt_thread()
            clock.count_by(BY_CALL)
            clock.switch(clock.phase)
            clock.end_step()
        except Exception as error:
            self.fail(error)


steps = Steps()
