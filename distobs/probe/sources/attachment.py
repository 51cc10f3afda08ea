"""This process's place in a job: its node, its file and its identity. The session sets it up, and sources use it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distobs import config
from distobs.host import runtime
from distobs.probe import log
from distobs.probe.hooks import interrupts
from distobs.probe.shm.recorder import recorder
from distobs.protocol import layout


class Attachment:
    """Owns the rank's file and its identity slot. The thread that attaches sets its fields; any may read them."""

    def __init__(self) -> None:
        self.settings = config.Settings()
        self.node = ""
        self.folder: Path | None = None  # set while the process is a rank
        self.file_stem = ""
        self.identity: dict[str, Any] = {}
        self.failures: dict[str, str] = {}  # why each failed source is off
        self.periodic_tasks: list[Callable[[], None]] = []  # run on the heartbeat thread
        self.on_attach: list[Callable[[], None]] = []  # a new file begins with empty slots
        self._files = itertools.count()

    def warn(self, topic: str, message: str) -> None:
        """Say it once among the node's ranks."""
        log.warn(topic, message, self.node)

    def publish_identity(self, **facts: object) -> None:
        if self.folder:
            failures = dict(self.failures)
            self.identity |= facts | {"blind": sorted({*failures, *self.settings.disable}), "failures": failures}
            recorder.publish("identity", self.identity)

    def create_file(self) -> Path:
        """Have the recorder continue in a new file, which holds `identity`, in the first folder that can take it."""
        self.file_stem = f"{self.identity['process']}-{next(self._files)}"
        errors: list[OSError] = []
        folders = [root / runtime.folder_name(self.node) for root in runtime.roots()]
        # Where the node's other ranks have met, if they have: in two folders they would have two agents.
        for folder in list(filter(runtime.is_private, folders))[:1] or folders:
            try:
                elsewhere = self._create_file_in(folder)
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

    def _create_file_in(self, folder: Path) -> Path | None:
        def create() -> Path | None:
            runtime.make_private(folder)
            path = folder / f"{self.file_stem}{layout.RANK_SUFFIX}"
            return runtime.place(path, lambda path: recorder.attach(path, self.identity))

        for _ in range(2):
            # An agent that is ending removes the empty folder.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return create()
        return create()

    def detach(self) -> None:
        if self.folder:
            recorder.detach()
        self.folder = None
        self.identity = {}


attachment = Attachment()
