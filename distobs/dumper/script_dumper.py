"""The one dumper that a script imports. Unlike others, it can be changed from outside, between two of its steps."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Mapping
from threading import get_ident
from time import monotonic

from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from distobs.config import DUMPER_PREFIX, DumperConfig, misspellings
from distobs.dumper.core import Dumper
from distobs.dumper.live.status import dumper_slot
from distobs.dumper.settings import Setup
from distobs.host.runtime import RUN_SOCKET_VARIABLE
from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts
from distobs.probe.hooks.patching import opaque
from distobs.probe.log import warn
from distobs.probe.session import session
from distobs.probe.sources.steps.clock import clock
from distobs.protocol import layout
from distobs.protocol.slots import DumperStatus


class ScriptDumper(Dumper):
    """Owns the changes that wait for its next step. A handler's thread adds them; any thread may apply them."""

    def __init__(
        self, config: DumperConfig | Mapping[str, object] | None = None, environ: Mapping[str, str] | None = None
    ) -> None:
        self.deferred: deque[Callable[[], None]] = deque()
        self.stepped_at = 0.0  # when the script last told it of a step
        self._may_serve = True
        super().__init__(config, environ)

    @opaque
    def step(self) -> None:
        super().step()
        if not is_dynamo_compiling():
            self._between_steps()

    @opaque
    def on_forward_pass_start(self) -> None:
        if not is_dynamo_compiling():
            self._between_steps()
        super().on_forward_pass_start()

    def apply_deferred(self) -> None:
        while self.deferred:
            try:
                change = self.deferred.popleft()
            except IndexError:  # another thread took it
                return
            change()
            dumper_slot.refresh()

    def status_if_used(self) -> DumperStatus | None:
        """A request from outside loads this module too, but a script that never uses it has no dumper to show."""
        status = self.status()
        imported = "dumper" in vars(sys.modules["distobs.dumper"])
        return status if imported or self.stepped_at or status["enabled"] or status["dumps"] else None

    def _apply(self, setup: Setup) -> None:
        super()._apply(setup)
        if self._may_serve and setup.port:
            self._awake = True

    def _wake(self) -> bool:
        """The first call also has the routes served, if there is a port for them."""
        port = self._setup.port if self._may_serve else None
        if port:
            self._may_serve = False
            self._awake = self._config.enable or self._config.cuda_graph_enable
            _serve(port)
        return super()._wake()

    def _between_steps(self) -> None:
        if not clock.is_counting:
            return
        try:
            from distobs.probe.sources.steps.forward import forwards

            self.stepped_at = monotonic()
            # With no model and no optimizer, these calls are the only steps that the ranks can agree on.
            if clock.mode == layout.BY_FORWARD and not forwards.knows_a_model and get_ident() == clock.thread:
                clock.switch(clock.phase)
                clock.end_step()
            self.apply_deferred()
        except Exception as error:
            interrupts.pass_on(error)
            warn("dumper change", f"a change to the dumper failed: {type(error).__name__}: {error}. Training goes on.")


def _serve(port: str) -> None:
    """Has the routes served on that port of rank 0's node. It waits for nothing."""
    try:
        number = 0 if port == "reuse" else int(port)
        if attachment.folder is None:
            own_port = {"port": number} if number and "DISTOBS_PORT" not in os.environ else {}
            session.start(own_port, is_rank=get_worker_info() is None)
        dumper_slot.port = number
        dumper_slot.refresh()
    except Exception as error:
        interrupts.pass_on(error)
        warn("dumper port", f"the dumper's server_port {port!r:.40} cannot be used: {error}. Training goes on.")


dumper = ScriptDumper()
dumper_slot.own = dumper.status_if_used
if RUN_SOCKET_VARIABLE not in os.environ:  # `distobs run` has said it
    for message in misspellings({name: text for name, text in os.environ.items() if name.startswith(DUMPER_PREFIX)}):
        warn(message, message)
