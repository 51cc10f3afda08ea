"""Which rank a process is, if any, and which node it belongs to."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from distobs.host.runtime import PARENT_VARIABLE, process_key, stat_fields
from distobs.probe.hooks import interrupts

_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch)?|accelerate\.commands\..*"
    r"|deepspeed|ds|deepspeed\.launcher\..*|ft_launcher|torchx|tune|fabric"
)
_ELASTIC = "TORCHELASTIC_RUN_ID"


@dataclass(frozen=True)
class Position:
    rank: int
    world_size: int


@dataclass(frozen=True)
class Parent:
    """The nearest ancestor that registered as a rank."""

    key: str
    node: str
    in_group: bool


def parent_rank(environ: Mapping[str, str]) -> Parent | None:
    key, _, rest = environ.get(PARENT_VARIABLE, "").partition(":")
    node, _, in_group = rest.partition(":")
    # After an exec the variable names this same process, which is then no child.
    return Parent(key, node, in_group == "1") if key and key != process_key(os.getpid()) else None


def _program(command: Sequence[str]) -> str:
    """The script or module on the interpreter's command line."""
    arguments = iter(command[1:])
    for argument in arguments:
        if argument in ("-W", "-X"):
            next(arguments, None)
        elif argument == "-c":
            return ""
        elif not argument.startswith("-"):
            return argument
    return ""


def is_launcher(command: Sequence[str]) -> bool:
    return bool(_LAUNCHER.fullmatch(os.path.basename(_program(command))))


def script_folder(command: Sequence[str]) -> str:
    """The folder that the interpreter is going to put first on `sys.path`."""
    program = _program(command)
    if not program or "-m" in command[: command.index(program, 1)]:
        return os.curdir
    return program if os.path.isdir(program) else os.path.dirname(os.path.realpath(program))


def is_torchrun_worker(environ: Mapping[str, str]) -> bool:
    """Certain even before torch is imported: torchrun makes each worker a session leader."""
    return _ELASTIC in environ and os.getsid(0) == os.getpid()


def is_certain_worker(environ: Mapping[str, str]) -> bool:
    return is_torchrun_worker(environ) or _is_lightnings_child(environ)


def _is_lightnings_child(environ: Mapping[str, str]) -> bool:
    """Lightning's first process runs the script again for each other device, with LOCAL_RANK but no RANK."""
    if "RANK" in environ or _number(environ, "LOCAL_RANK") < 1 or "NODE_RANK" not in environ:
        return False
    parent = os.getppid()
    same_program = _read_link(f"/proc/{parent}/exe") == _read_link("/proc/self/exe")
    return same_program and not _was_started_with(parent, "LOCAL_RANK")


def announced_position(environ: Mapping[str, str]) -> Position | None:
    """The position that a launcher gave this very process, if its variables can mean nothing else."""
    if "RANK" in environ:
        # Kubeflow sets RANK for a whole Pod, but never LOCAL_RANK.
        return _position(environ, "RANK", "WORLD_SIZE") if "LOCAL_RANK" in environ else None
    if _is_lightnings_child(environ):  # beyond the first node, nothing says how many ranks come before it
        return _position(environ, "LOCAL_RANK", "WORLD_SIZE") if environ["NODE_RANK"] == "0" else None
    # With one task per node, a task may well be a launcher.
    if _number(environ, "SLURM_NTASKS") > _number(environ, "SLURM_NNODES") > 0 and "SLURM_STEP_ID" in environ:
        return _position(environ, "SLURM_PROCID", "SLURM_NTASKS")
    if _number(environ, "OMPI_COMM_WORLD_LOCAL_SIZE") > 1:
        return _position(environ, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    return None


def likely_position(environ: Mapping[str, str]) -> Position | None:
    """For a process that is known to train."""
    return _position(environ, "RANK", "WORLD_SIZE") or announced_position(environ)


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "").strip()
    return int(text) if text.isascii() and text.isdigit() else -1


def _position(environ: Mapping[str, str], rank_name: str, size_name: str) -> Position | None:
    rank, size = _number(environ, rank_name), _number(environ, size_name)
    return Position(rank, size) if 0 <= rank < size else None


def local_rank(environ: Mapping[str, str]) -> int | None:
    numbers = (_number(environ, name) for name in ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"))
    return next((number for number in numbers if number >= 0), None)


def is_one_node(environ: Mapping[str, str], position: Position) -> bool:
    """False if the launcher does not say."""
    if "LOCAL_WORLD_SIZE" in environ or "OMPI_COMM_WORLD_LOCAL_SIZE" in environ:
        return position.world_size in (
            _number(environ, name) for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
        )
    return _number(environ, "SLURM_NNODES") == 1 and _number(environ, "SLURM_NTASKS") == position.world_size


def scheduler_job(environ: Mapping[str, str]) -> str | None:
    names = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", _ELASTIC)
    job = next((environ[name] for name in names if environ.get(name, "none") not in ("", "none")), None)
    # `torchrun --standalone` makes up a UUID, which is no name that anyone knows the job by.
    return None if job is None or re.fullmatch(r"[0-9a-f-]{36}", job) else job[:128]


def launcher(environ: Mapping[str, str]) -> str:
    """The process that outlives this node's ranks and may start new ones, if there is one."""
    if _ELASTIC in environ:
        pid = os.getppid()
        while pid > 1 and _was_started_with(pid, _ELASTIC):
            pid = int((stat_fields(pid) or ["", "1"])[1])
        return process_key(pid)
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing else None
    return process_key(parent.pid) if parent else ""


def _was_started_with(pid: int, variable: str) -> bool:
    try:
        return f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    except OSError as error:
        interrupts.pass_on(error)
        return False


def node_name(environ: Mapping[str, str], store: str, lone: bool) -> str:
    """The same for one job's ranks that share a boot id, namespaces and node rank."""
    parent = parent_rank(environ)
    if parent and _ELASTIC not in environ:
        return parent.node
    job = launcher(environ)
    if not job and not lone:
        node_rank = environ.get("NODE_RANK") or environ.get("GROUP_RANK") or "0"
        if "SLURM_STEP_ID" in environ and _number(environ, "SLURM_NTASKS") > 1:
            job = f"slurm {environ.get('SLURM_JOB_ID')}.{environ['SLURM_STEP_ID']} {environ.get('SLURM_NODEID')}"
        elif "PMIX_NAMESPACE" in environ:
            job = f"mpi {environ['PMIX_NAMESPACE']}"
        elif store:
            job = f"{store} {node_rank}"
    return node_of(job or process_key(os.getpid()))


def node_of(job: str) -> str:
    place = [_read_link(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    boot = Path("/proc/sys/kernel/random/boot_id")
    identity = [job, *place, boot.read_text() if boot.exists() else os.uname().nodename]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def _read_link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError as error:
        interrupts.pass_on(error)
        return ""


def store_address(environ: Mapping[str, str]) -> str:
    host, port = environ.get("MASTER_ADDR"), environ.get("MASTER_PORT")
    return f"{host}:{port}" if host and port else ""
