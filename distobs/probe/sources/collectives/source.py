"""Every collective, send and receive, with its call site, written down before it is issued."""

from __future__ import annotations

from functools import partial

import torch.distributed as dist

from distobs.probe.hooks.torch_requirements import HIDING
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives import group_hooks, methods
from distobs.probe.sources.collectives.channels import channels
from distobs.probe.sources.collectives.kernels import OPERATORS, Kernels
from distobs.probe.sources.collectives.splits import splits
from distobs.probe.sources.collectives.thread_starts import thread_starts
from distobs.probe.sources.steps.clock import clock


class Collectives(Source):
    """Owns the kernels and the groups' hooks, and chooses between them. They run on any thread that issues."""

    name = "collectives"
    records = "Collectives, sends, receives and the waits for them"
    needs = (
        *HIDING,
        "_C._DispatchOperatorHandle.redispatch_boxed",
        "_C._current_graph_task_id",
        "_C._dispatch_keyset_full_after",
        "_C._is_torch_function_mode_enabled",
        "_subclasses.FakeTensor",
        "distributed.distributed_c10d._world",
        "distributed.ProcessGroup.unbox",
        "ops._c10d_functional.wait_tensor.default._handle",
    )

    def __init__(self) -> None:
        super().__init__()
        self.group_hooks: group_hooks.GroupHooks | None = None

    @property
    def uses_group_hooks(self) -> bool:
        return self.group_hooks is not None and self.group_hooks.on

    def install(self) -> None:
        if not dist.is_available():
            return
        self._kernels = Kernels(self)
        self._kernels.install_on_functional_waits()
        clock.on_mark.append(channels.add_counts)
        clock.on_mark.append(splits.add_balances)
        thread_starts.install(self)
        if not group_hooks.are_available():
            self._kernels.install(OPERATORS)
            methods.install(self)
            return
        self._kernels.install(group_hooks.LEFT_TO_KERNELS)
        self.group_hooks = group_hooks.GroupHooks(self, use_kernels=partial(self._kernels.install, OPERATORS))
        self.group_hooks.install()
        methods.install(self, self.group_hooks.by_id, self.group_hooks.meet)


collectives = Collectives()
