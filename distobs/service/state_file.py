"""What an agent leaves in its node's folder, for the command line and for a successor."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from distobs.agent.node import Node
from distobs.aggregator.incidents import saving
from distobs.host import runtime, storage, tasks
from distobs.host.log import tolerating
from distobs.service.base import Service

TIDY_SECONDS = 1.0


async def tidy(work: Callable[[], None]) -> None:
    """For work in the folders that stand in for /dev/shm. TMPDIR is one of them, and may be shared and hang."""
    with tolerating("a temporary folder does not answer", asyncio.TimeoutError):
        await storage.call("temporary folders", work, TIDY_SECONDS)


class StateFile:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self.saved = self._inherited()

    def _inherited(self) -> dict[str, Any]:
        """An agent that replaces a dead one carries on under the same names."""
        if not (self._folder / runtime.AGENT_STATE).exists():
            return {}
        with tolerating("an earlier agent's state cannot be read", OSError, ValueError):
            state: dict[str, Any] = json.loads((self._folder / runtime.AGENT_STATE).read_text())
            same_job = any(path.stem == state["epoch"] for path in self._folder.iterdir())
            if same_job and runtime.is_alive(state["witness"]):
                return state
        return {}

    def save(self, service: Service, node: Node, given: list[Any] | None, announced: int) -> None:
        job, settings = service.job, service.settings
        living = [rank.process.key for rank in node.processes if not rank.gone]
        state = {
            "process": runtime.process_key(os.getpid()),
            "witness": node.fact("launcher") or next(iter(living), ""),
            "run_id": job.run_id if job.run_id != "unknown" else None,
            "run_folder": str(saving.run_folder(settings.state_dir, job.run_id)),
            "world_size": job.roster.world_size,
            "attempt": job.roster.attempt,
            "epoch": node.epoch,
            "given": given,
            "port": node.port,
            "url": service.url(node.port),
            "local_url": service.url(node.port, anywhere="localhost"),
            "aggregator": service.aggregator_url,
            "trust": [settings.tls_cert, settings.tls_ca],
            "announced": announced,
            "control_token": service.control_token,
            "read_token": service.read_token,
        }
        if state == self.saved:
            return
        tasks.spawn(tidy(partial(runtime.clear_annexes, self._folder)))
        try:
            for name, text in ((runtime.TOKEN_FILE, service.control_token), (runtime.AGENT_STATE, json.dumps(state))):
                runtime.place(self._folder / name, partial(runtime.write_atomically, content=text.encode()))
        except OSError as error:
            self._warn(f"cannot write to {self._folder}: {error.strerror}. Commands will need the job's address.")
        else:
            self.saved = state
