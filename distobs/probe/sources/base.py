"""A source is one kind of evidence, with a switch of its own, so that it can fail alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from distobs.probe.hooks import interrupts, torch_requirements
from distobs.probe.log import warn

MAX_REASON = 200  # characters; those of all sources share one slot of the rank's file


class Source:
    """Hooks on the hot path stay in place for the life of the process and check `on`.

    Taking one out would race with threads that are inside it, and would make torch.compile recompile.
    """

    all: ClassVar[dict[str, Source]] = {}
    on_failure: ClassVar[Callable[[], None]] = staticmethod(lambda: None)
    node: ClassVar[str] = ""

    def __init__(self, name: str) -> None:
        self.name = name
        self.on = False
        self.failed = False
        self.reason = ""  # why it has failed
        self.installed = False
        Source.all[name] = self

    def install(self) -> None:
        """Put the hooks in place; called once."""

    def resume(self) -> None:
        """Called each time before the source is turned on."""

    def suspend(self) -> None:
        """Called by `distobs.stop()`, once every source is off."""

    def after_fork(self) -> None:
        """Called in a forked child, once every source is off."""

    def turn_on(self) -> None:
        if self.on or self.failed:
            return
        try:
            if not self.installed:
                if path := torch_requirements.lacking(self.name):
                    return self._turn_off(path, torch_requirements.explain(path))
                self._install()
            self.resume()
            self.on = True
        except Exception as error:
            self.fail(error)

    def _install(self) -> None:
        try:
            self.installed = True
            self.install()
        except BaseException as error:
            if interrupts.is_interruption(error):  # some hooks are in place, and a second try would double them
                self._turn_off(f"source {self.name}", f"the {self.name} source is off, as its start was interrupted")
            raise

    def fail(self, error: BaseException) -> None:
        """For the guard around a hook. What a signal handler raised inside the hook is raised again."""
        interrupts.pass_on(error)
        reason = type(error).__name__
        with interrupts.suppress(Exception):
            reason += f": {error}"
        self._turn_off(f"source {self.name}", f"the {self.name} source is off after {reason}")

    def _turn_off(self, topic: str, message: str) -> None:
        self.on, self.failed = False, True
        self.reason = message[:MAX_REASON]
        with interrupts.suppress(Exception):
            warn(topic, f"{message}. Training goes on.", Source.node)
            Source.on_failure()
