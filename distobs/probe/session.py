"""The probe's life in one process: dormant until the process proves to be a rank, then attached to a file."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from distobs import config
from distobs.host import runtime
from distobs.probe import identity, launcher_exit
from distobs.probe.agent_process import AgentProcess
from distobs.probe.hooks import hidden_threads, interrupts
from distobs.probe.identity import Position
from distobs.probe.log import warn
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources.base import Source
from distobs.protocol import layout

HEARTBEAT_SECONDS = 0.5
_LONE = Position(0, 1)
# Modules of this package that each create one source. The first two need no torch.
_MODULES = {
    "exits": "exits", "gc": "gc_pauses", "groups": "groups", "steps": "steps.source",
    "collectives": "collectives.source",
    "numerics": "numerics", "compile": "compile.source", "cuda": "cuda", "handlers": "handlers.source",
    "knobs": "justknobs", "overhead": "overhead",
}  # fmt: skip
_WITHOUT_TORCH = ("exits", "gc")
# These only watch; they are on in a dormant process, to learn when it starts to train.
_WHILE_DORMANT = ("groups", "steps", "compile", "numerics", "cuda", "knobs")


class Session:
    def __init__(self) -> None:
        self.settings = config.Settings()
        self.folder: Path | None = None
        self.file_stem = ""
        self.identity: dict[str, Any] = {}
        self.chores: list[Callable[[], None]] = []  # run on the heartbeat thread
        self.on_attach: list[Callable[[], None]] = []  # a new file begins with empty slots
        self._booted = self._armed = False
        self._heartbeat = 0  # its thread
        self._torch_ready = self._gave_up = False
        self._variables: dict[str, str] = {}
        self._parent: identity.Parent | None = None
        self._attachments = itertools.count()
        self._stop_beating = hidden_threads.Bell(HEARTBEAT_SECONDS)
        self._fork_hook_set = False

    def boot(self) -> None:
        """Under `distobs run` or `distobs env`: at a worker's start, and in any other process once it has torch."""
        if self._booted or self._armed:
            return
        self._booted = True
        if runtime.RUN_SOCKET_VARIABLE not in os.environ:
            atexit.register(self._wait_as_launcher)
        if identity.is_launcher(sys.orig_argv) or not self._arm({}):
            return
        if identity.is_certain_worker(os.environ) and (position := identity.announced_position(os.environ)):
            self._attach(position)

    def _wait_as_launcher(self) -> None:
        if not self.file_stem:  # it has never been a rank
            launcher_exit.wait_for_agent()

    def torch_imported(self) -> None:
        self._torch_ready = True
        if not self._armed:
            return self._keep_knobs()
        may_be_rank = not self._parent or identity.is_certain_worker(os.environ)
        if not self.folder and may_be_rank and (position := identity.announced_position(os.environ)):
            self._attach(position)
        self._turn_sources_on()

    def start(self, arguments: Mapping[str, object], is_rank: bool = False) -> None:
        if config.disables_all(arguments, os.environ) and not self.folder:
            # Knobs belong to the script, which must run whatever else is wrong.
            if knob_file := arguments.get("knobs"):
                self._read_knobs(os.path.expanduser(str(knob_file)), strict=False)
            return
        variables = config.as_variables(arguments)
        settings = config.load(os.environ | variables)
        if settings.knobs and not self.folder:
            self._read_knobs(settings.knobs, strict=True)
        if sys.platform != "linux":
            warn("platform", "distobs works on Linux only, and does nothing here.")
            return
        try:
            self._start(variables, is_rank)
        except Exception as error:
            self._give_up(error)

    @staticmethod
    def _read_knobs(path: str, strict: bool) -> None:
        """A rank's workers run `start` again in each epoch, when the file may be gone or half edited."""
        from distobs.model.knobs import read_file
        from distobs.probe.knobs import use_file

        try:
            use_file(read_file(path))
        except config.SettingError as error:
            if strict and not identity.parent_rank(os.environ):
                raise
            warn("knob file", f"{error}. The file is ignored, and training goes on.")

    def _start(self, variables: dict[str, str], is_rank: bool) -> None:
        if self.folder:
            if config.load(os.environ | self._variables | variables) != self.settings:
                message = "this process is already watched, so the arguments of distobs.start() are ignored."
                warn("started", message, Source.node)
            return
        if not self._arm(variables):
            return
        importlib.import_module("torch")
        self.torch_imported()
        multiprocessing = sys.modules.get("multiprocessing")
        spawned = multiprocessing is not None and multiprocessing.parent_process() is not None
        # A spawned process may be a DataLoader worker that runs the script's top level again.
        if not self._parent and (is_rank or not spawned):
            self.claim()
        if runtime.RUN_SOCKET_VARIABLE not in os.environ:
            for message in config.misspellings(os.environ):
                warn(message, message, Source.node)

    def _arm(self, variables: dict[str, str]) -> bool:
        settings, parent = config.load(os.environ | variables), identity.parent_rank(os.environ)
        if "all" in settings.disable or (parent and parent.in_group):
            return False
        self.settings, self._variables, self._parent, self._armed = settings, variables, parent, True
        Source.on_failure = self.publish_identity
        if not self._fork_hook_set:
            self._fork_hook_set = True
            os.register_at_fork(after_in_child=interrupts.fork_hook(self._after_fork))
        return True

    def claim(self) -> None:
        """This process trains. Unless it is some rank's helper, that makes it a rank."""
        if self._armed and not self.folder and not self._parent:
            loading = sys.modules["torch"].utils.data.get_worker_info() is not None
            if not loading:
                self._attach(identity.likely_position(os.environ) or _LONE)

    def join(self, position: Position, store: str) -> None:
        """This process is entering a process group, which settles what it is."""
        if not self._armed:
            return
        if not self.folder:
            self._attach(position, store, confirmed=True)
        elif self.identity:
            self.identity |= {"rank": position.rank, "world_size": position.world_size, "confirmed": True}
            self.identity["store"] = store or self.identity["store"]
            self._mark_children()
            self.publish_identity()

    def _attach(self, position: Position, store: str = "", confirmed: bool = False) -> None:
        try:
            try:
                self._become_rank(position, store, confirmed)
            except BaseException as error:
                if interrupts.is_interruption(error):  # the script may catch it and go on
                    self._become_rank(position, store, confirmed)
                raise
        except Exception as error:
            self._give_up(error)

    def _become_rank(self, position: Position, store: str, confirmed: bool) -> None:
        """It may be called again, and then does what is left."""
        if not self.folder:
            self._describe(position, store or identity.store_address(os.environ), confirmed)
            recorder.cells[layout.PROGRESS_AT] = recorder.cells[layout.HEARTBEAT] = time.monotonic()
            recorder.cells[layout.EXITING] = 0
            if not recorder.cells[layout.THREAD]:
                recorder.cells[layout.THREAD_IDENT] = threading.main_thread().ident or 0
            self.file_stem = f"{self.identity['process']}-{next(self._attachments)}"
            self.folder = self._create_file(Source.node)
        self._mark_children()
        for call in self.on_attach:
            call()
        agent = AgentProcess(self.folder, Source.node, self._variables)
        agent.ensure()
        agent.announce(self.identity["run_socket"])
        self._turn_sources_on()
        if not self._heartbeat:
            self._start_heartbeat(agent)

    def _describe(self, position: Position, store: str, confirmed: bool) -> None:
        environ = os.environ
        node = Source.node = identity.node_name(environ, store, lone=position is _LONE)
        elastic_run = environ.get("TORCHELASTIC_RUN_ID", "")
        self.identity = {
            "rank": position.rank,
            "world_size": position.world_size,
            "local_rank": identity.local_rank(environ),
            "all_local": identity.is_one_node(environ, position),
            "confirmed": confirmed,
            "lone": position is _LONE,
            "process": runtime.process_key(os.getpid()),
            "launcher": identity.launcher(environ),
            "parent": self._parent.key if self._parent else "",
            "restart": environ.get("TORCHELASTIC_RESTART_COUNT", ""),
            "store": store,
            "job": identity.scheduler_job(environ),
            "job_key": (store or node) if elastic_run in ("", "none") else elastic_run,
            "run_socket": environ.get(runtime.RUN_SOCKET_VARIABLE, ""),
            "started_at": time.monotonic(),
        }

    def _create_file(self, node: str) -> Path:
        failures: list[OSError] = []
        folders = [root / runtime.folder_name(node) for root in runtime.roots()]
        # Where the node's other ranks have met, if they have: in two folders they would have two agents.
        for folder in list(filter(runtime.is_private, folders))[:1] or folders:
            try:
                elsewhere = self._create_file_in(folder)
            except OSError as error:
                interrupts.pass_on(error)
                failures.append(error)
                with contextlib.suppress(OSError):
                    folder.rmdir()
                if runtime.is_private(folder):
                    break
                continue
            if failures or elsewhere:
                reason = failures[0].strerror or failures[0] if failures else "it is full"
                instead = elsewhere or folder.parent
                warn("folder", f"cannot write to /dev/shm ({reason}); using {instead}. Training goes on.", node)
            return folder
        raise failures[0]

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

    def _mark_children(self) -> None:
        in_group = self.identity["confirmed"] or "TORCHELASTIC_RUN_ID" in os.environ
        os.environ[runtime.PARENT_VARIABLE] = f"{self.identity['process']}:{Source.node}:{in_group:d}"

    def _turn_sources_on(self) -> None:
        for name, module in _MODULES.items():
            wanted = self._torch_ready or name in _WITHOUT_TORCH
            if not wanted or name in self.settings.disable or not (self.folder or name in _WHILE_DORMANT):
                continue
            try:
                if name not in Source.all:
                    importlib.import_module(f"distobs.probe.sources.{module}")
                Source.all[name].turn_on()
            except Exception as error:
                (Source.all.get(name) or Source(name)).fail(error)
        self.publish_identity()

    def publish_identity(self, **facts: object) -> None:
        if self.folder:
            off = {name: source.reason for name, source in Source.all.items() if source.failed}
            self.identity |= facts | {"blind": sorted({*off, *self.settings.disable}), "failures": off}
            recorder.publish("identity", self.identity)

    def _start_heartbeat(self, agent: AgentProcess) -> None:
        chores = [agent.ensure]
        if self.settings.registry:
            from distobs.probe.prometheus_bridge import RegistryBridge

            chores.append(RegistryBridge().copy)
        self._stop_beating.ring()
        self._stop_beating = hidden_threads.Bell(HEARTBEAT_SECONDS)
        self._heartbeat = hidden_threads.repeat_hidden(self._stop_beating.wait, partial(self._beat, chores))

    def _beat(self, own_chores: list[Callable[[], None]], stopped: bool) -> bool:
        """Shows the agent that the GIL can still be had, and keeps the agent alive."""
        if stopped:
            return False
        recorder.cells[layout.HEARTBEAT] = time.monotonic()
        for chore in (*own_chores, *self.chores):
            try:
                if not recorder.cells[layout.EXITING]:
                    chore()
            except Exception as error:
                message = f"{chore.__qualname__} failed with {type(error).__name__}: {error}. Training goes on."
                warn(chore.__qualname__, message, Source.node)
        hidden_threads.unlist()  # the script's collectors may have logged
        return True

    def step(self) -> None:
        steps: Any = Source.all.get("steps")
        if steps and steps.on:
            steps.explicit_step()

    def stop(self) -> None:
        self._gave_up = False
        self._leave()
        for source in Source.all.values():
            source.suspend()

    def _leave(self) -> None:
        if self.folder:
            recorder.publish("ending", {"detached": True, "at": time.monotonic()})
            os.environ.pop(runtime.PARENT_VARIABLE, None)
        self._stop_beating.ring()
        self._go_quiet()

    def _go_quiet(self) -> None:
        for source in Source.all.values():
            source.on = False
        if self.folder:
            recorder.detach()
        self._armed, self.folder, self.identity, self._heartbeat = False, None, {}, 0

    def _give_up(self, error: Exception) -> None:
        interrupts.pass_on(error)
        warn("start", f"cannot watch this job: {type(error).__name__}: {error}. Training goes on.", Source.node)
        with interrupts.suppress(Exception):
            self._gave_up = True
            self._leave()
            self._keep_knobs()

    def _keep_knobs(self) -> None:
        """Knobs need no agent, and a rank that lost them would compile other graphs than its peers."""
        if self._gave_up and self._torch_ready and "knobs" not in self.settings.disable:
            importlib.import_module("distobs.probe.sources.justknobs").justknobs.turn_on()

    def _after_fork(self) -> None:
        """A child is quiet. The child of a mere launcher may yet join a group and become a rank."""
        with interrupts.suppress(Exception):
            armed = self._armed
            self._go_quiet()
            for source in Source.all.values():
                source.after_fork()
            if armed and self._arm(self._variables) and (groups := Source.all.get("groups")):
                groups.on = not groups.failed


session = Session()
