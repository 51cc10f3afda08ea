"""Which rank of which job an environment describes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from distobs.model.ranks import MAX_WORLD_SIZE

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


@dataclass(frozen=True)
class Position:
    rank: int
    world_size: int
    job: tuple[str, ...]  # the same for all ranks of a job; empty if the environment does not name one
    is_local: bool = False  # the rank counts from its node's first, as Lightning's does


def number(environ: Mapping[str, str], *names: str) -> int | None:
    """The first of these variables that holds a plausible count."""
    texts = (environ.get(name, "").strip() for name in names)
    counts = (int(text) for text in texts if text.isascii() and text.isdigit() and len(text) < 9)
    return next((count for count in counts if count <= MAX_WORLD_SIZE), None)


def position(environ: Mapping[str, str]) -> Position | None:
    def read(rank_name: str, sizes: tuple[str, ...], job_names: tuple[str, ...], proof: str) -> Position | None:
        rank, size = number(environ, rank_name), number(environ, *sizes)
        if rank is None or size is None or rank >= size:
            return None
        job = (str(size), *(environ.get(name, "") for name in job_names)) if proof in environ else ()
        return Position(rank, size, job, is_local=rank_name == "LOCAL_RANK")

    mpi_job = "PMIX_NAMESPACE" if "PMIX_NAMESPACE" in environ else "OMPI_MCA_ess_base_jobid"
    task = read("OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",), (mpi_job,), mpi_job)
    if task is None and "SLURM_STEP_ID" in environ:  # a batch script has SLURM_PROCID too, but is no task
        step = ("SLURM_JOB_ID", "SLURM_STEP_ID")
        task = read("SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), step, "SLURM_JOB_ID")
    named = read("RANK", ("WORLD_SIZE",), _JOB_VARIABLES, "MASTER_PORT")
    if named and task and "TORCHELASTIC_RUN_ID" not in environ and named.world_size == task.world_size:
        # Steps of one allocation may share an address, and every task may inherit one RANK.
        return task
    if named or (task and number(environ, "LOCAL_RANK") in (None, local_task(environ))):
        return named or task
    return read("LOCAL_RANK", ("WORLD_SIZE",), _JOB_VARIABLES, "MASTER_PORT") or task


def local_task(environ: Mapping[str, str]) -> int | None:
    return number(environ, "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def ranks_of_node(environ: Mapping[str, str], own: Position) -> range:
    """The ranks that were started beside this one; none if the launcher does not say."""
    count, local = number(environ, "LOCAL_WORLD_SIZE"), number(environ, "LOCAL_RANK")
    if count is not None and local is not None and local <= own.rank:
        return range(own.rank - local, min(own.world_size, own.rank - local + count))
    one_node = number(environ, "OMPI_COMM_WORLD_LOCAL_SIZE") == own.world_size
    return range(own.world_size if one_node or number(environ, "SLURM_STEP_NUM_NODES", "SLURM_NNODES") == 1 else 0)


def job_name(environ: Mapping[str, str]) -> str | None:
    name = environ.get("SLURM_JOB_ID") or environ.get("TORCHELASTIC_RUN_ID", "none")
    made_up = name == "none" or (len(name) == 36 and name.count("-") == 4)
    return None if made_up else name[:128] or None
