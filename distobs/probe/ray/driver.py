"""In a Ray driver: starts the job's hub, and hands the workers what they need through the job's runtime environment.

`sitecustomize` calls this when `ray.init` is about to connect. By then Ray has merged the script's runtime environment
with that of `ray job submit`, so nothing that is added here can conflict with either.
"""

from __future__ import annotations

import json
import os
import secrets
import socket
import sys
from typing import Any

from distobs import config
from distobs.host import agent_starter, launchers, runtime
from distobs.probe import agent_process, identity
from distobs.probe.hooks import interrupts
from distobs.probe.log import warn

PATIENCE_SECONDS = 12.0  # longer than the hub waits for the agents
_SUBMITTED_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_NEVER_FORWARDED = (config.variable("termination_log"),)  # it is of this container
_BY_HAND = "Start Ray with the variables of `distobs env`, or call distobs.start() in the workers"


class RayDriver:
    """Owns this process's end of the line to its hub. Used by the thread that calls `ray.init`, and at exit."""

    def __init__(self) -> None:
        self._hub_variables: dict[str, str] = {}
        self._line: socket.socket | None = None
        self._pid = 0

    def connecting(self, node: Any, job_config: Any) -> None:
        is_in_rank = os.environ.get(runtime.PARENT_VARIABLE, "").endswith(":1")
        if is_in_rank:  # the job is that rank's, and uses Ray as a helper
            return
        given = dict(job_config.runtime_env or {})
        if given.get("image_uri") or given.get("container"):
            warn("ray", f"the workers run in an image of their own, and are not watched. {_BY_HAND}.")
            return
        settings = config.load(os.environ)
        if launchers.hub_address(os.environ):  # a worker has started this process
            self._hub_variables = {name: os.environ.get(name, "") for name in launchers.HUB_VARIABLES}
        elif not self._hub_variables:
            self._start_hub(settings, node.node_ip_address, is_own_cluster=bool(node.head))
        own = given.get("env_vars") or {}
        # Ray puts each worker's own value in. Without braces, a missing one leaves no empty entry, which would be `.`.
        search_path = os.pathsep.join(filter(None, [runtime.BOOT_FOLDER, own.get("PYTHONPATH", "$PYTHONPATH")]))
        variables = {**_settings(), **own, **self._hub_variables, "PYTHONPATH": search_path}
        job_config.set_runtime_env(given | {"env_vars": variables})

    def _start_hub(self, settings: config.Settings, node_address: str, is_own_cluster: bool) -> None:
        """The sockets are made here, so that their ports are known at once and no early agent finds them closed."""
        host = node_address if settings.bind in (None, "0.0.0.0", "::") else settings.bind
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        token = secrets.token_urlsafe(24)
        line, other_end = socket.socketpair()
        with other_end, socket.socket(family) as listener, socket.socket(family, socket.SOCK_DGRAM) as bell:
            listener.bind((host, 0))
            listener.listen(socket.SOMAXCONN)
            bell.bind((host, 0))
            address = launchers.HubAddress(host, listener.getsockname()[1], bell.getsockname()[1])
            descriptors = [listener.fileno(), bell.fileno(), other_end.fileno()]
            driver = runtime.process_key(os.getpid())
            arguments = ["distobs-hub", driver, _submission_id(), str(is_own_cluster), *map(str, descriptors)]
            environ = agent_process.service_variables(os.environ | {launchers.HUB_TOKEN: token})
            agent_starter.start_detached("distobs.service.ray.main", arguments, environ, descriptors)
        agent_process.announce(os.environ.get(runtime.RUN_SOCKET_VARIABLE, ""), runtime.hub_name(driver))
        self._hub_variables = {launchers.HUB: " ".join(map(str, address)), launchers.HUB_TOKEN: token}
        self._line = line
        self._pid = os.getpid()

    def at_exit(self) -> None:
        """After Ray's own handler, which ends the actors. The job's log is complete once the driver is gone."""
        if self._line is None or self._pid != os.getpid():
            return
        has_raised = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        must_wait = not identity.is_supervised(os.environ)  # else `distobs run` does
        with interrupts.suppress(OSError), self._line as line:
            line.settimeout(PATIENCE_SECONDS)
            if has_raised or must_wait:  # `distobs run` has the status of its command, which may be `driver | tee`
                line.send(b"1" if has_raised else b"?", socket.MSG_NOSIGNAL)
            if must_wait:
                line.recv(1)


def _settings() -> dict[str, str]:
    ours = {name: text for name, text in os.environ.items() if name.startswith(config.PREFIX)}
    ours |= config.absolute_paths(os.environ)
    ours[runtime.PYTHON_VARIABLE] = os.environ.get(runtime.PYTHON_VARIABLE, "")
    return {name: text for name, text in ours.items() if text and name not in _NEVER_FORWARDED}


def _submission_id() -> str:
    with interrupts.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(os.environ[_SUBMITTED_JOB])["metadata"]["job_submission_id"])
    return ""


def warn_of_client() -> None:
    if runtime.RUN_SOCKET_VARIABLE in os.environ:
        instead = "Run the script in the cluster: ray job submit -- distobs run -- python SCRIPT"
        warn("ray", f"the workers of a Ray Client (ray://) are not watched. {instead}")


driver = RayDriver()
