"""The launchers' programs and variables, and what an environment says about a rank and its job."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distobs.model.ranks import MAX_WORLD_SIZE

Environ = Mapping[str, str]


class LauncherVariables(NamedTuple):
    """The names under which one kind of launcher tells a process its place."""

    rank: str
    world_size: str
    local_rank: str
    job: tuple[str, ...]  # the same for all ranks of a job; only if the first is set do they name one


ELASTIC_RUN = "TORCHELASTIC_RUN_ID"
GROUP_RANK = "GROUP_RANK"  # torchrun's number for a node
NODE_RANK = "NODE_RANK"  # Lightning's
LOCAL_WORLD_SIZE = "LOCAL_WORLD_SIZE"
SLURM_JOB = "SLURM_JOB_ID"
_SLURM_STEP = "SLURM_STEP_ID"  # a batch script has SLURM_PROCID too, but is no task of a step
_STEP_TASKS = "SLURM_STEP_NUM_TASKS"
_SLURM_NODES = "SLURM_NNODES"
_SLURM_TERMINAL = "SLURM_PTY_PORT"  # in the shell of `salloc` or `srun --pty`
_MPI_JOB = "PMIX_NAMESPACE"
_MPI_LOCAL_SIZE = "OMPI_COMM_WORLD_LOCAL_SIZE"
# Of the hub beside a Ray driver, which gives them to the job's workers.
HUB = "_DISTOBS_HUB"
HUB_TOKEN = "_DISTOBS_HUB_TOKEN"
HUB_VARIABLES = (HUB, HUB_TOKEN)

TORCH = LauncherVariables("RANK", "WORLD_SIZE", "LOCAL_RANK", ("MASTER_PORT", "MASTER_ADDR", ELASTIC_RUN, SLURM_JOB))
LIGHTNING = TORCH._replace(rank=TORCH.local_rank)  # which counts from the node's first rank
_SLURM = LauncherVariables("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", (SLURM_JOB, _SLURM_STEP))
_MPI = LauncherVariables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", (_MPI_JOB,))
_OLDER_MPI = _MPI._replace(job=("OMPI_MCA_ess_base_jobid",))

_PARENTS_OF_RANKS = r"torchrun|torch\.distributed\.(run|launch)|deepspeed\.launcher\.launch|ft_launcher"
_FRONT_ENDS = r"accelerate(-launch)?|accelerate\.commands\..*|deepspeed|ds|deepspeed\.launcher\..*|torchx|tune|fabric"


class RankPosition(NamedTuple):
    rank: int
    world_size: int


class Placement(NamedTuple):
    """Another process's place in its job."""

    rank: int
    world_size: int
    job: tuple[str, ...]  # the same for all ranks of a job; empty if the environment does not name one
    is_local: bool = False  # the rank counts from its node's first, as Lightning's does


class HubAddress(NamedTuple):
    host: str  # an IP address
    port: int  # TCP, for agents
    bell_port: int  # UDP, for ranks


def hub_address(environ: Environ) -> HubAddress | None:
    found = re.fullmatch(r"([0-9a-fA-F.:]+) ([0-9]{1,5}) ([0-9]{1,5})", environ.get(HUB, ""))
    return HubAddress(found[1], int(found[2]), int(found[3])) if found else None


def is_ray_worker(command: Sequence[str]) -> bool:
    return program(command).endswith("/ray/_private/workers/default_worker.py")


def program(command: Sequence[str]) -> str:
    """The script or module on an interpreter's command line."""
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
    return bool(re.fullmatch(f"{_PARENTS_OF_RANKS}|{_FRONT_ENDS}", os.path.basename(program(command))))


def starts_ranks(command: Sequence[str]) -> bool:
    """Whether it is a launcher whose own children are the ranks."""
    return bool(re.fullmatch(_PARENTS_OF_RANKS, os.path.basename(program(command))))


def number(environ: Environ, *names: str) -> int | None:
    """The first of these variables that holds a plausible count."""
    texts = (environ.get(name, "").strip() for name in names)
    counts = (int(text) for text in texts if text.isascii() and text.isdigit() and len(text) < 9)
    return next((count for count in counts if count <= MAX_WORLD_SIZE), None)


def position(environ: Environ, variables: LauncherVariables, *better_sizes: str) -> RankPosition | None:
    rank = number(environ, variables.rank)
    size = number(environ, *better_sizes, variables.world_size)
    return None if rank is None or size is None or rank >= size else RankPosition(rank, size)


def task_among_several(environ: Environ) -> RankPosition | None:
    """The position of a task of Slurm or MPI. With one task per node there is none, as a task may be a launcher."""
    if _MPI.rank in environ:  # Slurm's variables are then those of mpirun's daemon
        return position(environ, _MPI) if (number(environ, _MPI_LOCAL_SIZE) or 0) > 1 else None
    if is_slurm_task(environ) and _step_tasks(environ) > _step_nodes(environ) > 0:
        return position(environ, _SLURM, _STEP_TASKS)
    return None


def _step_tasks(environ: Environ) -> int:
    """0 outside a step. In the one that `salloc` makes for its shell, SLURM_NTASKS is the whole allocation's."""
    if _SLURM_STEP not in environ:
        return 0
    return number(environ, _STEP_TASKS, _SLURM.world_size) or 0


def _step_nodes(environ: Environ) -> int:
    return number(environ, "SLURM_STEP_NUM_NODES", _SLURM_NODES) or 0


def launched_position(environ: Environ) -> RankPosition | None:
    """Only from a launcher that counts processes. Elsewhere WORLD_SIZE may count nodes, or be the script's own word."""
    return position(environ, TORCH) if ELASTIC_RUN in environ else task_among_several(environ)


def placement(environ: Environ) -> Placement | None:
    """The best reading of another process's variables, which may be those of several launchers."""

    def read(variables: LauncherVariables, *better_sizes: str) -> Placement | None:
        found = position(environ, variables, *better_sizes)
        if found is None:
            return None
        job = (str(found.world_size), *(environ.get(name, "") for name in variables.job))
        return Placement(*found, job if variables.job[0] in environ else (), is_local=variables is LIGHTNING)

    task = read(_MPI if _MPI_JOB in environ else _OLDER_MPI)
    if task is None and _SLURM_STEP in environ:
        task = read(_SLURM, _STEP_TASKS)
    named = read(TORCH)
    if named and task and ELASTIC_RUN not in environ and named.world_size == task.world_size:
        # Steps of one allocation may share an address, and every task may inherit one RANK.
        return task
    local_task = number(environ, _MPI.local_rank, _SLURM.local_rank)
    if named or (task and number(environ, TORCH.local_rank) in (None, local_task)):
        return named or task
    return read(LIGHTNING) or task


def local_rank(environ: Environ) -> int | None:
    return number(environ, TORCH.local_rank, _MPI.local_rank, _SLURM.local_rank)


def is_one_node(environ: Environ, own: RankPosition) -> bool:
    """False if the launcher does not say."""
    if LOCAL_WORLD_SIZE in environ or _MPI_LOCAL_SIZE in environ:
        return own.world_size in (number(environ, LOCAL_WORLD_SIZE), number(environ, _MPI_LOCAL_SIZE))
    return _step_nodes(environ) == 1 and number(environ, _STEP_TASKS, _SLURM.world_size) == own.world_size


def ranks_of_node(environ: Environ, own: Placement) -> range:
    """The ranks that were started beside this one; none if the launcher does not say."""
    count = number(environ, LOCAL_WORLD_SIZE)
    local = number(environ, TORCH.local_rank)
    if count is not None and local is not None and local <= own.rank:
        return range(own.rank - local, min(own.world_size, own.rank - local + count))
    one_node = number(environ, _MPI_LOCAL_SIZE) == own.world_size
    return range(own.world_size if one_node or _step_nodes(environ) == 1 else 0)


def job_name(environ: Environ, names: Sequence[str] = (SLURM_JOB, "PBS_JOBID", "LSB_JOBID", ELASTIC_RUN)) -> str | None:
    array = [environ.get(name, "") for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")]
    if all(array):  # as squeue and the output file name it
        return "_".join(array)[:128]
    job = next((environ[name] for name in names if environ.get(name, "none") not in ("", "none")), None)
    # `torchrun --standalone` makes up a UUID, which is no name that anyone knows the job by.
    return None if job is None or re.fullmatch(r"[0-9a-f-]{36}", job) else job[:128]


def job_on_node(environ: Environ, store: str) -> str:
    """The same for those ranks of a job that are on one node; empty if nothing tells."""
    if _step_tasks(environ) > 1:
        return f"slurm {environ.get(SLURM_JOB)}.{environ[_SLURM_STEP]} {environ.get('SLURM_NODEID')}"
    if _MPI_JOB in environ:
        return f"mpi {environ[_MPI_JOB]}"
    return f"{store} {environ.get(NODE_RANK) or environ.get(GROUP_RANK) or '0'}" if store else ""


def is_slurm_task(environ: Environ) -> bool:
    """What is typed into a shell runs alone, however many tasks the shell's step has."""
    return _SLURM_STEP in environ and _SLURM_TERMINAL not in environ


def gathers_output(environ: Environ) -> bool:
    """Whether srun or mpirun started this process, and may be bringing several nodes' output to one place."""
    if _MPI.rank in environ:
        return (number(environ, _MPI.world_size) or 0) > (number(environ, _MPI_LOCAL_SIZE) or 0)
    return is_slurm_task(environ) and (number(environ, "SLURM_JOB_NUM_NODES", _SLURM_NODES) or 0) > 1


def store_address(environ: Environ) -> str:
    host = environ.get("MASTER_ADDR")
    port = environ.get("MASTER_PORT")
    return f"{host}:{port}" if host and port else ""


def elastic_run(environ: Environ) -> str:
    """torchrun's id for the job; empty if it was given none."""
    run = environ.get(ELASTIC_RUN, "")
    return "" if run == "none" else run


def restart_count(environ: Environ) -> str:
    """How often torchrun has restarted this node's ranks; empty under another launcher."""
    return environ.get("TORCHELASTIC_RESTART_COUNT", "")


def requeue_count(environ: Environ) -> int:
    """How often Slurm has put the job back into its queue."""
    return number(environ, "SLURM_RESTART_COUNT") or 0


def launcher_hosts_store(environ: Environ) -> bool:
    """Whether the store at `store_address` is torchrun's own, and not rank 0's."""
    return environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and bool(store_address(environ))
