"""The probe's life in one process: dormant until the process proves to be a rank, then attached to a file."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from distobs import config
from distobs.host import launchers, runtime
from distobs.host.launchers import RankPosition
from distobs.probe import cuda_cores, identity, launcher_exit
from distobs.probe.agent_process import AgentProcess, announce
from distobs.probe.attachment import attachment
from distobs.probe.hooks import hidden_threads, interrupts
from distobs.probe.log import warn
from distobs.probe.ray import worker as ray_worker
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources import loading
from distobs.probe.sources.base import Source
from distobs.protocol import layout, slots
from distobs.protocol.layout import HEARTBEAT_SECONDS
from distobs.source_list import SOURCES, ListedSource

_LONE = RankPosition(0, 1)


def _mark_children(own: slots.RankIdentity) -> None:
    in_group = own["confirmed"] or launchers.ELASTIC_RUN in os.environ
    os.environ[runtime.PARENT_VARIABLE] = f"{own['process']}:{attachment.node}:{in_group:d}"


class Session:
    """Decides whether this process is a rank, and owns its sources and its heartbeat thread.

    It is armed once it has settings, and dormant from then until it attaches. Apart from `_beat`, its methods run on
    the script's threads, some from inside a hook.
    """

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}  # those that have been loaded
        self._booted = False
        self._armed = False
        self._heartbeat = 0  # its thread
        self._torch_ready = False
        self._gave_up = False
        self._variables: dict[str, str] = {}
        self._parent: identity.Parent | None = None
        self._stop_beating = hidden_threads.Bell(HEARTBEAT_SECONDS)
        self._fork_hook_set = False

    def boot(self) -> None:
        """Under `distobs run` or `distobs env`: at a worker's start, and in any other process once it has torch."""
        if self._booted or self._armed:
            return
        self._booted = True
        has_message = bool(os.environ.get(config.variable("termination_log")))
        holds_container = has_message and runtime.RUN_SOCKET_VARIABLE not in os.environ  # as sitecustomize arranges
        if not identity.is_supervised(os.environ) and not holds_container:
            atexit.register(self._wait_as_launcher)
        if launchers.is_launcher(sys.orig_argv) or not self._arm({}):
            return
        if identity.is_certain_worker(os.environ):
            self._attach_as_announced()

    def _attach_as_announced(self) -> None:
        if position := identity.announced_position(os.environ):
            self._attach(position)

    def _wait_as_launcher(self) -> None:
        if not attachment.file_stem:  # it has never been a rank
            launcher_exit.wait_for_agent()

    def hold_container(self) -> None:
        """The last handler at exit, where there is a termination log and no `distobs run`."""
        own = attachment.identity
        is_outermost = own is not None and not own["launcher"] and not own["parent"]
        exits: Any = self.sources.get("exits")
        if not attachment.file_stem:  # it has never been a rank
            for folder in launcher_exit.launched_folders():
                launcher_exit.hold_container(folder, config.load(os.environ).linger)
        elif attachment.folder and is_outermost and exits and exits.announce_wait():
            launcher_exit.hold_container(attachment.folder, attachment.settings.linger)

    def torch_imported(self) -> None:
        if not self._torch_ready:
            recorder.cells[layout.TORCH_IMPORTED_AT] = time.monotonic()
        self._torch_ready = True
        if not self._armed:
            self._keep_knobs()
            return
        may_be_rank = not self._parent or identity.is_certain_worker(os.environ)
        if may_be_rank and not attachment.folder:
            self._attach_as_announced()
        self._turn_sources_on()

    def start(self, arguments: Mapping[str, object], is_rank: bool = False) -> None:
        if config.disables_all(arguments, os.environ) and not attachment.folder:
            # Knobs belong to the script, which must run whatever else is wrong.
            if knob_file := arguments.get("knobs"):
                self._read_knobs(os.path.expanduser(str(knob_file)), strict=False)
            return
        variables = config.as_variables(arguments)
        settings = config.load(os.environ | variables)
        if settings.knobs and not attachment.folder:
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
        if attachment.folder:
            if config.load(os.environ | self._variables | variables) != attachment.settings:
                message = "this process is already watched, so the arguments of distobs.start() are ignored."
                attachment.warn("started", message)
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
                attachment.warn(message, message)

    def _arm(self, variables: dict[str, str]) -> bool:
        settings = config.load(os.environ | variables)
        parent = identity.parent_rank(os.environ)
        if "all" in settings.disable or (parent and parent.in_group):
            return False
        attachment.settings = settings
        self._variables = variables
        self._parent = parent
        if settings.cuda_core_dir and not parent:  # a rank's children have inherited the variables
            cuda_cores.ask_for(settings.cuda_core_dir)
        self._armed = True
        if not self._fork_hook_set:
            self._fork_hook_set = True
            os.register_at_fork(after_in_child=interrupts.fork_hook(self._after_fork))
        return True

    def claim(self) -> None:
        """This process trains. Unless it is some rank's helper, that makes it a rank."""
        if self._armed and not attachment.folder and not self._parent:
            in_loader = sys.modules["torch"].utils.data.get_worker_info() is not None
            if not in_loader:
                self._attach(identity.likely_position(os.environ) or _LONE)

    def join(self, position: RankPosition, store: str) -> None:
        """This process is entering a process group, which settles what it is."""
        if not self._armed:
            return
        if not attachment.folder:
            self._attach(position, store, confirmed=True)
        elif known := attachment.identity:
            known.update({"rank": position.rank, "world_size": position.world_size, "confirmed": True})
            known["store"] = store or known["store"]
            _mark_children(known)
            attachment.publish_identity()

    def _attach(self, position: RankPosition, store: str = "", confirmed: bool = False) -> None:
        try:
            try:
                self._become_rank(position, store, confirmed)
            except BaseException as error:
                if interrupts.is_interruption(error):  # the script may catch it and go on
                    self._become_rank(position, store, confirmed)
                raise
        except Exception as error:
            self._give_up(error)

    def _become_rank(self, position: RankPosition, store: str, confirmed: bool) -> None:
        """It may be called again, and then does what is left."""
        if not attachment.folder or not attachment.identity:
            store = store or launchers.store_address(os.environ)
            attachment.node = identity.node_name(os.environ, store, lone=position is _LONE)
            attachment.identity = self._describe(position, store, confirmed)
            if ray_worker.is_in_job():
                attachment.identity["ray"] = ray_worker.group()
            recorder.cells[layout.PROGRESS_AT] = time.monotonic()
            recorder.cells[layout.HEARTBEAT] = time.monotonic()
            recorder.cells[layout.EXITING] = 0
            if not recorder.cells[layout.THREAD]:
                recorder.cells[layout.THREAD_IDENT] = threading.main_thread().ident or 0
            attachment.folder = attachment.create_file(attachment.identity)
        _mark_children(attachment.identity)
        for call in attachment.on_attach:
            call()
        agent = AgentProcess(attachment.folder, attachment.node, self._variables)
        agent.ensure()
        announce(attachment.identity["run_socket"], str(attachment.folder))
        ray_worker.ring_hub(attachment.node)
        self._turn_sources_on()
        if not self._heartbeat:
            self._start_heartbeat(agent)

    def _describe(self, position: RankPosition, store: str, confirmed: bool) -> slots.RankIdentity:
        environ = os.environ
        return {
            "rank": position.rank,
            "world_size": position.world_size,
            "local_rank": launchers.local_rank(environ),
            "all_local": launchers.is_one_node(environ, position),
            "confirmed": confirmed,
            "lone": position is _LONE,
            "process": runtime.process_key(os.getpid()),
            "launcher": identity.launcher(environ),
            "parent": self._parent.key if self._parent else "",
            "restart": launchers.restart_count(environ),
            "store": store,
            "job": launchers.job_name(environ),
            "job_key": launchers.elastic_run(environ) or store or attachment.node,
            "run_socket": environ.get(runtime.RUN_SOCKET_VARIABLE, ""),
            "started_at": time.monotonic(),
        }

    def _turn_sources_on(self) -> None:
        for listed in sorted(SOURCES, key=lambda listed: listed.imports_torch):
            can_import = self._torch_ready or not listed.imports_torch
            if can_import and (attachment.folder or listed.while_dormant):
                self._turn_on(listed)
        attachment.publish_identity({"cuda_core": cuda_cores.expected_file()})

    def _turn_on(self, listed: ListedSource) -> None:
        if listed.name in attachment.settings.disable:
            return
        if listed.name not in self.sources:
            source = loading.load(listed)
            source.session = self
            self.sources[listed.name] = source
        loading.turn_on(self.sources[listed.name])

    def _start_heartbeat(self, agent: AgentProcess) -> None:
        tasks = [agent.ensure, ray_worker.learn_group] if ray_worker.is_in_job() else [agent.ensure]
        if attachment.settings.registry:
            from distobs.probe.prometheus_bridge import RegistryBridge

            tasks.append(RegistryBridge().copy)
        self._stop_beating.ring()
        self._stop_beating = hidden_threads.Bell(HEARTBEAT_SECONDS)
        self._heartbeat = hidden_threads.repeat_hidden(self._stop_beating.wait, partial(self._beat, tasks))

    def _beat(self, own_tasks: list[Callable[[], None]], stopped: bool) -> bool:
        """Shows the agent that the GIL can still be had, and keeps the agent alive."""
        if stopped:
            return False
        recorder.cells[layout.HEARTBEAT] = time.monotonic()
        for task in (*own_tasks, *attachment.periodic_tasks):
            try:
                if not recorder.cells[layout.EXITING]:
                    task()
            except Exception as error:
                message = f"{task.__qualname__} failed with {type(error).__name__}: {error}. Training goes on."
                attachment.warn(task.__qualname__, message)
        hidden_threads.unlist()  # the script's collectors may have logged
        return True

    def step(self) -> None:
        steps: Any = self.sources.get("steps")
        if steps and steps.on:
            steps.explicit_step()

    def stop(self) -> None:
        self._gave_up = False
        self._leave()
        for source in self.sources.values():
            source.suspend()

    def _leave(self) -> None:
        if attachment.folder:
            recorder.publish(slots.ENDING, slots.RawEnding(detached=True, at=time.monotonic()))
            os.environ.pop(runtime.PARENT_VARIABLE, None)
        self._stop_beating.ring()
        self._go_quiet()

    def _go_quiet(self) -> None:
        for source in self.sources.values():
            source.on = False
        attachment.detach()
        self._armed = False
        self._heartbeat = 0

    def _give_up(self, error: Exception) -> None:
        interrupts.pass_on(error)
        attachment.warn("start", f"cannot watch this job: {type(error).__name__}: {error}. Training goes on.")
        with interrupts.suppress(Exception):
            self._gave_up = True
            self._leave()
            self._keep_knobs()

    def _keep_knobs(self) -> None:
        """Knobs need no agent, and a rank that lost them would compile other graphs than its peers."""
        if self._gave_up and self._torch_ready:
            self._turn_on(next(listed for listed in SOURCES if listed.name == "knobs"))

    def _after_fork(self) -> None:
        """A child is quiet. The child of a mere launcher may yet join a group and become a rank."""
        with interrupts.suppress(Exception):
            armed = self._armed
            self._go_quiet()
            for source in self.sources.values():
                source.after_fork()
            groups = self.sources.get("groups")
            if armed and self._arm(self._variables) and groups:
                groups.on = not groups.failed


session = Session()
