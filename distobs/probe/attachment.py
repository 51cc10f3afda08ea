"""This process's place in a job: its node, its file and its identity. The session sets it up, and sources use it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path

from distobs import config
from distobs.host import runtime
from distobs.probe import log
from distobs.probe.hooks import interrupts
from distobs.probe.shm.recorder import recorder
from distobs.protocol import layout, slots


class Attachment:
    """Owns the rank's file and its identity slot. The thread that attaches sets its fields; any may read them."""

    def __init__(self) -> None:
        self.settings = config.Settings()
        self.node = ""
        self.folder: Path | None = None  # set while the process is a rank
        self.file_stem = ""
        self.identity: slots.RankIdentity | None = None
        self.failures: dict[str, str] = {}  # why each failed source is off
        self.periodic_tasks: list[Callable[[], None]] = []  # run on the heartbeat thread
        self.on_attach: list[Callable[[], None]] = []  # a new file begins with empty slots
        self._files = itertools.count()

    @property
    def rank(self) -> int | None:
        identity = self.identity
        return identity["rank"] if identity else None

    def warn(self, topic: str, message: str) -> None:
        """Say it once among the node's ranks."""
        log.warn(topic, message, self.node)

    def publish_identity(self, facts: slots.IdentityFacts | None = None) -> None:
        identity = self.identity
        if self.folder and identity:
            failures = dict(self.failures)
            blind = sorted({*failures, *self.settings.disable})
            identity.update(facts or {})  # type: ignore[typeddict-item]  # mypy wants every key of the wider type
            identity.update({"blind": blind, "failures": failures})
            recorder.publish(slots.IDENTITY, identity)

    def create_file(self, identity: slots.RankIdentity) -> Path:
        """Have the recorder continue in a new file, in the first folder that can take it. Returns that folder."""
        self.file_stem = f"{identity['process']}-{next(self._files)}"
        errors: list[OSError] = []
        folders = [root / runtime.folder_name(self.node) for root in runtime.roots()]
        # Where the node's other ranks have met, if they have: in two folders they would have two agents.
        for folder in list(filter(runtime.is_private, folders))[:1] or folders:
            try:
                elsewhere = self._create_file_in(folder, identity)
            except OSError as error:
                interrupts.pass_on(error)
                errors.append(error)
                with contextlib.suppress(OSError):
                    folder.rmdir()
                if runtime.is_private(folder):
                    break
                continue
            if errors or elsewhere:
                reason = (errors[0].strerror or errors[0]) if errors else "it is full"
                instead = elsewhere or folder.parent
                self.warn("folder", f"cannot write to /dev/shm ({reason}); using {instead}. Training goes on.")
            return folder
        raise errors[0]

    def _create_file_in(self, folder: Path, identity: slots.RankIdentity) -> Path | None:
        def create() -> Path | None:
            runtime.make_private(folder)
            path = folder / f"{self.file_stem}{layout.RANK_SUFFIX}"
            return runtime.place(path, lambda path: recorder.attach(path, identity))

        for _ in range(2):
            # An agent that is ending removes the empty folder.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return create()
        return create()

    def detach(self) -> None:
        if self.folder:
            recorder.detach()
        self.folder = None
        self.identity = None


attachment = Attachment()
