import pytest

from distobs.host import launchers


@pytest.mark.parametrize("options", [(), ("-u",), ("-X", "faulthandler"), ("-W", "ignore")])
def test_a_launcher_is_known_behind_the_interpreters_options(options):
    assert launchers.starts_ranks(["python", *options, "-m", "torch.distributed.run", "train.py"])
    assert not launchers.starts_ranks(["python", *options, "train.py", "torchrun"])


def test_a_run_id_names_the_job_unless_torchrun_made_it_up():
    chosen = "llama-seventy-billion-long-contexts1"  # as long as a UUID, and with as many hyphens
    assert launchers.job_name({launchers.ELASTIC_RUN: chosen}) == chosen
    for made_up in ("none", "0b5f3c1e-7a42-4d0c-9e55-1f2a3b4c5d6e"):
        assert launchers.job_name({launchers.ELASTIC_RUN: made_up}) is None


def test_a_world_size_that_no_aggregator_would_accept_gives_no_position():
    assert launchers.position({"RANK": "1", "WORLD_SIZE": str(1 << 20)}, launchers.TORCH) == (1, 1 << 20)
    assert launchers.position({"RANK": "1", "WORLD_SIZE": str(1 << 21)}, launchers.TORCH) is None


STEP = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_NNODES": "2"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("more", "position", "is_gathered"),
    [
        ({}, (0, 8), True),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1"}, (0, 4), True),
        ({"SLURM_STEP_NUM_TASKS": "2"}, None, True),  # each may be a launcher
        ({"SLURM_NNODES": "1"}, (0, 8), False),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_PTY_PORT": "34597"}, None, False),  # salloc
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "34597"}, None, False),  # srun --pty bash
        (MPI, (3, 4), True),
    ],
)
def test_a_process_of_a_slurm_step(more, position, is_gathered):
    assert launchers.task_among_several(STEP | more) == position
    assert launchers.gathers_output(STEP | more) == is_gathered


def test_a_task_of_an_array_has_the_name_that_squeue_shows():
    assert launchers.job_name(STEP) == "9"
    assert launchers.job_name(STEP | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}) == "7_0"
