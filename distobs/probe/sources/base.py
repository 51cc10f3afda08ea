"""A source is one kind of evidence, with a switch of its own, so that it can fail alone."""

from __future__ import annotations

from typing import Protocol

from distobs.host.launchers import RankPosition
from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts
from distobs.probe.shm.metrics import RankMetric

MAX_REASON = 200  # characters; those of all sources share one slot of the rank's file


class RankSigns(Protocol):
    """Where a source reports what shows this process to be a rank."""

    def claim(self) -> None: ...

    def join(self, position: RankPosition, store: str) -> None: ...


class Source:
    """A subclass declares the attributes below and fills in the methods that it needs. Its module makes one instance.

    Hooks on the hot path stay in place for the life of the process and check `on`. Taking one out would race with
    threads that are inside it, and would make torch.compile recompile.
    """

    name: str  # as in the list of sources
    records = ""  # for the table in docs/settings.md
    # torch's private interfaces, by their paths below `torch`; without one, the source stays off. What only an instance
    # has, such as an iterator's `_dataset`, cannot be looked up beforehand: there it turns off at its first use.
    needs: tuple[str, ...] = ()
    metrics: tuple[RankMetric, ...] = ()

    session: RankSigns  # set when the source is loaded

    def __init__(self) -> None:
        self.on = False
        self.failed = False
        self.installed = False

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
        if not self.installed:
            self._install()
        self.resume()
        self.on = True

    def _install(self) -> None:
        try:
            self.installed = True
            self.install()
        except BaseException as error:
            if interrupts.is_interruption(error):  # some hooks are in place, and a second try would double them
                self.turn_off(f"source {self.name}", f"the {self.name} source is off, as its start was interrupted")
            raise

    def fail(self, error: BaseException) -> None:
        """For the guard around a hook. What a signal handler raised inside the hook is raised again."""
        interrupts.pass_on(error)
        reason = type(error).__name__
        with interrupts.suppress(Exception):
            reason += f": {error}"
        self.turn_off(f"source {self.name}", f"the {self.name} source is off after {reason}")

    def turn_off(self, topic: str, message: str) -> None:
        """For good, with one warning for each topic on the node."""
        self.on = False
        self.failed = True
        attachment.failures[self.name] = message[:MAX_REASON]
        with interrupts.suppress(Exception):
            attachment.warn(topic, f"{message}. Training goes on.")
            attachment.publish_identity()
