"""What an agent leaves in its node's folder, for the command line and for a successor."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec

from distobs.agent.node import Node
from distobs.host import runtime, storage, tasks
from distobs.host.addresses import own_url
from distobs.host.log import tolerating
from distobs.runs.store import run_folder
from distobs.service.base import Service

TIDY_SECONDS = 1.0


async def tidy(work: Callable[[], None]) -> None:
    """For work in the folders that stand in for /dev/shm. TMPDIR is one of them, and may be shared and hang."""
    with tolerating("a temporary folder does not answer", asyncio.TimeoutError):
        await storage.call("temporary folders", work, TIDY_SECONDS)


class GivenRun(NamedTuple):
    """What an aggregator last called this node's run, and the generation that the node's ranks then were."""

    run_id: str
    attempt: int
    generation: str


class AgentState(TypedDict):
    """The file's content, as JSON."""

    process: str
    witness: str  # a process that lives as long as the job does on this node
    run_id: str | None
    run_folder: str
    world_size: int
    attempt: int
    epoch: str  # the generation of the node's ranks
    given: GivenRun | None
    port: int
    url: str
    local_url: str
    aggregator: str | None  # its URL, if it is elsewhere
    trust: tuple[str | None, str | None]  # the certificate and the authority
    announced: int  # the world size that the job's log was last told
    control_token: str
    read_token: str


class StateFile:
    """Writes the state when it has changed, on the event loop. `saved` is the last one, at first a predecessor's."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self.saved = self._inherited()

    def _inherited(self) -> AgentState | None:
        """An agent that replaces a dead one carries on under the same names."""
        if not (self._folder / runtime.AGENT_STATE).exists():
            return None
        with tolerating("an earlier agent's state cannot be read", OSError, ValueError):
            state = msgspec.convert(json.loads((self._folder / runtime.AGENT_STATE).read_text()), AgentState)
            same_job = any(path.stem == state["epoch"] for path in self._folder.iterdir())
            if same_job and runtime.is_alive(state["witness"]):
                return state
        return None

    def save(self, service: Service, node: Node, given: GivenRun | None, announced: int) -> None:
        job = service.job
        settings = service.settings
        living = [rank.process.key for rank in node.processes if not rank.gone]
        state: AgentState = {
            "process": runtime.process_key(os.getpid()),
            "witness": node.fact("launcher") or next(iter(living), ""),
            "run_id": job.run_id if job.run_id != "unknown" else None,
            "run_folder": str(run_folder(settings.state_dir, job.run_id)),
            "world_size": job.roster.world_size,
            "attempt": job.roster.attempt,
            "epoch": node.generation,
            "given": given,
            "port": node.port,
            "url": own_url(settings, node.port),
            "local_url": own_url(settings, node.port, anywhere="localhost"),
            "aggregator": service.aggregator_url,
            "trust": (settings.tls_cert, settings.tls_ca),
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
