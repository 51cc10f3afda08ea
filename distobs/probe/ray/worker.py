"""In a Ray worker: which group it belongs to, read from what Ray has stored in this process."""

from __future__ import annotations

import os
import re
import socket
import sys
from types import ModuleType
from typing import Any

from distobs.host import launchers, procfs, runtime
from distobs.probe.attachment import attachment
from distobs.probe.hooks import interrupts, passive
from distobs.protocol.slots import RayGroup

MAX_NAME = 48
_TRAIN_WORKER = "RayTrainWorker"
_CLASS_NAME = type.__dict__["__name__"]


def is_in_job() -> bool:
    """This process is a worker, or one that a worker has started."""
    return launchers.is_ray_worker(sys.orig_argv) or launchers.HUB in os.environ


def job() -> str:
    """The same in all workers of one job, and in no other."""
    cluster = next((each.partition("=")[2] for each in sys.orig_argv if each.startswith("--cluster-id=")), "")
    number = _hex(passive.stored(_global_worker(), "_cached_job_id")) or os.environ.get("RAY_JOB_ID", "")
    return f"ray-{cluster[:6]}-{number[:16]}"


def group() -> RayGroup:
    """As far as it is known yet. A worker may import torch before it has its actor, and Train v1 tells it last."""
    if not launchers.is_ray_worker(sys.orig_argv):
        return _group(os.path.basename(launchers.program(sys.orig_argv)).removesuffix(".py"), _process())
    if found := _train_run() or _trial():
        return found
    actors = passive.entries(passive.stored(_global_worker(), "actors"))
    for actor_id, actor in list(actors.items())[:1]:
        name = _CLASS_NAME.__get__(type(actor))
        if name != "TemporaryActor":
            return _group(name, f"actor {_hex(actor_id)}", is_final=name != _TRAIN_WORKER)
    task = re.match(r"ray::(?!IDLE)([^\s(]+)", "".join(procfs.command(os.getpid())[:1]))
    return _group(task[1] if task else "", _process(), is_final=task is not None)


def learn_group() -> None:
    """Twice a second, and when a call ends: a worker of Train v1 that fails at once is gone before its next beat."""
    own = attachment.identity
    known = own.get("ray") if own else None
    if known and not known["is_final"] and (found := group()) != known:
        attachment.publish_identity({"ray": found})


def _train_run() -> RayGroup | None:
    context = passive.stored(_lookup("ray.train.v2._internal.execution.context", "_train_context"), "train_run_context")
    run_id = _text(passive.stored(context, "run_id"))
    name = _text(passive.stored(passive.stored(context, "run_config"), "name"))
    return _group(name, f"train {run_id}") if run_id else None


def _trial() -> RayGroup | None:
    """Of Tune, and of Train v1, whose every run is a trial."""
    trial = passive.stored(_lookup("ray.train._internal.session", "_session"), "trial_info")
    trial_id = _text(passive.stored(trial, "id"))
    if not trial_id:
        return None
    experiment = _text(passive.stored(trial, "experiment_name"))
    number = trial_id.rpartition("_")[2]
    name = experiment if number == "00000" else f"{experiment[: MAX_NAME - 9]}_{number}"
    return _group(name, f"trial {trial_id}")


def _group(name: str, key: str, is_final: bool = True) -> RayGroup:
    plain = re.sub(r"[^\w-]+", "_", name).strip("_")[:MAX_NAME]
    return {"job": job(), "name": plain or "group", "key": key[:128], "is_final": is_final}


def _process() -> str:
    return f"process {os.uname().nodename} {runtime.process_key(os.getpid())}"


def _global_worker() -> Any:
    return _lookup("ray._private.worker", "global_worker")


def _lookup(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    return vars(found).get(name) if type(found) is ModuleType else None


def _text(value: object) -> str:
    return value if type(value) is str else ""


def _hex(ray_id: Any) -> str:
    """Ray's ids are plain bytes behind a class of its own."""
    return str(ray_id.hex()) if type(ray_id).__module__ == "ray._raylet" else ""


def ring_hub(node: str) -> None:
    """Tells the hub to expect this node's agent: a short job may end before that has started. It cannot block."""
    if hub := launchers.hub_address(os.environ):
        family = socket.AF_INET6 if ":" in hub.host else socket.AF_INET
        with interrupts.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as bell:
            bell.setblocking(False)
            bell.sendto(node.encode(), (hub.host, hub.bell_port))
