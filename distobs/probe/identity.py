"""Which rank this process is, if any, and which node it belongs to."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from distobs.host import launchers, procfs
from distobs.host.launchers import ELASTIC_RUN, LIGHTNING, NODE_RANK, TORCH, Environ, RankPosition
from distobs.host.runtime import PARENT_VARIABLE, RUN_SOCKET_VARIABLE, process_key
from distobs.probe.ray import worker as ray_worker


class Parent(NamedTuple):
    """The nearest ancestor that registered as a rank."""

    key: str
    node: str
    in_group: bool


def parent_rank(environ: Environ) -> Parent | None:
    key, _, rest = environ.get(PARENT_VARIABLE, "").partition(":")
    node, _, in_group = rest.partition(":")
    # After an exec the variable names this same process, which is then no child.
    return Parent(key, node, in_group == "1") if key and key != process_key(os.getpid()) else None


def script_folder(command: Sequence[str]) -> str:
    """The folder that the interpreter is going to put first on `sys.path`."""
    program = launchers.program(command)
    if not program or "-m" in command[: command.index(program, 1)]:
        return os.curdir
    return program if os.path.isdir(program) else os.path.dirname(os.path.realpath(program))


def is_certain_worker(environ: Environ) -> bool:
    """Known even before torch is imported. torchrun makes each worker a session leader."""
    return (ELASTIC_RUN in environ and os.getsid(0) == os.getpid()) or _is_lightnings_child(environ)


def _is_lightnings_child(environ: Environ) -> bool:
    """Lightning's first process runs the script again for each other device, with LOCAL_RANK but no RANK."""
    if TORCH.rank in environ or not launchers.number(environ, LIGHTNING.rank) or NODE_RANK not in environ:
        return False
    parent = os.getppid()
    return procfs.link(parent, "exe") == procfs.link("self", "exe") and LIGHTNING.rank not in procfs.environ(parent)


def announced_position(environ: Environ) -> RankPosition | None:
    """The position that a launcher gave this very process, if its variables can mean nothing else."""
    if TORCH.rank in environ:
        # Kubeflow sets RANK for a whole Pod, but never LOCAL_RANK.
        return launchers.position(environ, TORCH) if TORCH.local_rank in environ else None
    if _is_lightnings_child(environ):  # beyond the first node, nothing says how many ranks come before it
        return launchers.position(environ, LIGHTNING) if environ[NODE_RANK] == "0" else None
    # A scheduler's tasks are Ray's nodes, and all workers of one inherit its place.
    return None if ray_worker.is_in_job() else launchers.task_among_several(environ)


def likely_position(environ: Environ) -> RankPosition | None:
    """For a process that is known to train."""
    return launchers.position(environ, TORCH) or announced_position(environ)


def launcher(environ: Environ) -> str:
    """The process that outlives this node's ranks and may start new ones, if there is one."""
    if ELASTIC_RUN in environ:
        pid = os.getppid()
        while pid > 1 and ELASTIC_RUN in procfs.environ(pid):
            stat = procfs.stat(pid)
            pid = stat.parent if stat else 1
        return process_key(pid)
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing else None
    return process_key(parent.pid) if parent else ""


def is_supervised(environ: Environ) -> bool:
    """Whether `distobs run` is an ancestor, as it is not in `distobs run -- srun`. Its socket's name ends in its id."""
    supervisor = environ.get(RUN_SOCKET_VARIABLE, "").rpartition("-")[2]
    stat = procfs.stat(os.getpid()) if supervisor else None
    while stat is not None and str(stat.parent) != supervisor:
        stat = procfs.stat(stat.parent)
    return stat is not None


def node_name(environ: Environ, store: str, lone: bool) -> str:
    """The same for one job's ranks that share a boot id, namespaces and node rank."""
    parent = parent_rank(environ)
    if parent and ELASTIC_RUN not in environ:
        return parent.node
    job = launcher(environ)
    if not job and not lone and ray_worker.is_in_job():
        job = store and f"{environ.get(launchers.HUB) or ray_worker.job()} {store}"
    elif not job and not lone:
        job = launchers.job_on_node(environ, store)
    return node_of(job or process_key(os.getpid()))


def node_of(job: str) -> str:
    place = [procfs.link("self", f"ns/{kind}") for kind in ("pid", "net")]
    boot = Path("/proc/sys/kernel/random/boot_id")
    identity = [job, *place, boot.read_text() if boot.exists() else os.uname().nodename]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
