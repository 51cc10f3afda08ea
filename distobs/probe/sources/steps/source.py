"""The source of steps and phases. Its hooks are in `forward`, `backward`, `optimizers` and `loaders`."""

from __future__ import annotations

from distobs.probe import spans
from distobs.probe.session import session
from distobs.probe.sources.base import Source
from distobs.probe.sources.steps import backward, forward, loaders, optimizers
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import BY_CALL


class Steps(Source):
    def install(self) -> None:
        for hooks in (loaders, forward, backward, optimizers):
            hooks.install(self)
        spans.hide_from_compiler()

    def explicit_step(self) -> None:
        try:
            session.claim()
            clock.adopt_thread()
            clock.count_by(BY_CALL)
            clock.switch(clock.phase)
            clock.end_step()
        except Exception as error:
            self.fail(error)


steps = Steps("steps")
