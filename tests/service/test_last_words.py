"""What a node with a log of its own says at its end, whichever node ends first. They are as Pods are."""

import os
import signal

import pytest

from support.jobs import NO_STRAGGLERS, PATIENT
from support.ports import free_port

SCRIPT = """
    rank = toy.join()
    model, optimizer = toy.ddp()
    for batch in toy.batches(12):
        toy.train_step(model, optimizer, batch)
    reached("trained")
    gate(f"go{rank}")
    if os.path.exists(f"raise{rank}"):
        raise KeyError("labels")
    if os.path.exists("meet"):
        dist.barrier()
"""
RAISED = "CRITICAL  Rank 1 raised KeyError: 'labels'"
STUCK = "WARNING  Rank 1 is asleep"


@pytest.fixture
def nodes(launch, tmp_path):
    def start(stall_after="600"):
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        env |= NO_STRAGGLERS | {"DISTOBS_STALL_AFTER": stall_after}
        jobs = [
            launch(SCRIPT, folder=tmp_path, RANK=str(n), NODE_RANK=str(n), DISTOBS_TERMINATION_LOG=f"message{n}", **env)
            for n in (0, 1)
        ]
        jobs[0].reached("trained", 2)
        jobs[0].verdict()
        return jobs

    return start


def message(job, node):
    """The summary, once the node has ended."""
    job.wait()
    text = (job.folder / f"message{node}").read_text()
    assert text in job.log
    return text


def stuck(nodes, tmp_path):
    first, second = nodes(stall_after="2")
    (tmp_path / "meet").touch()
    first.open_gate("go0")
    first.logged(STUCK)
    return first, second


def test_a_node_that_fails_long_before_the_aggregators_gives_the_verdict(nodes, tmp_path):
    first, second = nodes()
    (tmp_path / "raise1").touch()
    second.open_gate("go1")
    said = message(second, 1)
    assert said.count(RAISED) == 1
    first.logged("Evidence saved")
    (bundle,) = (tmp_path / "out").rglob("*.zip")
    assert "Evidence" not in said or str(bundle) in said

    # Kubernetes then deletes the other Pod, which makes the job no cancelled one.
    first.process.terminate()
    said = message(first, 0)
    assert "failed after" in said
    assert RAISED in said


def test_a_node_names_its_own_failure_if_the_aggregator_is_silent(nodes, tmp_path):
    first, second = nodes()
    first.freeze()
    (tmp_path / "raise1").touch()
    second.open_gate("go1")
    assert RAISED in message(second, 1)


def test_a_healthy_node_that_ends_first_claims_no_more_than_it_knows(nodes):
    _, second = nodes()
    second.open_gate("go1")
    assert "Nothing had been found when the aggregator was last heard from." in message(second, 1)


def test_a_warning_outlives_the_aggregators_node(nodes, tmp_path):
    first, second = stuck(nodes, tmp_path)
    first.verdict()  # a round has passed on its event loop, so the other node has been told
    first.kill()
    second.process.terminate()
    assert STUCK in message(second, 1)


def test_both_nodes_give_a_warning_and_its_evidence_when_they_are_ended_at_once(nodes, tmp_path):
    jobs = stuck(nodes, tmp_path)
    for job in jobs:
        os.kill(job.process.pid, signal.SIGTERM)
    messages = [message(job, node) for node, job in enumerate(jobs)]
    (bundle,) = (tmp_path / "out").rglob("*.zip")
    for said in messages:
        assert "was cancelled" in said
        assert STUCK in said
        assert str(bundle) in said


def test_of_nodes_that_share_a_log_one_tells_of_the_aggregators_loss(launch, tmp_path):
    """Three of them, which is more than the tests' Slurm cluster has."""
    env = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "SLURM_STEP_ID": "0"}
    env |= {"SLURM_JOB_ID": str(os.getpid()), "SLURM_NTASKS": "3", "SLURM_NNODES": "3"}
    piped = ["sh", "-c", "distobs run -- python train.py 2>&1 | cat"]
    first, *others = (
        launch(SCRIPT, piped, folder=tmp_path, watched=False, RANK=n, SLURM_NODEID=n, **env | PATIENT) for n in "012"
    )
    first.reached("trained", 3)
    first.verdict()
    first.kill()
    (tmp_path / "meet").touch()
    for node, job in enumerate(others, 1):
        job.open_gate(f"go{node}")
    assert [job.wait() for job in others] == [0, 0]
    assert others[0].log.count("distobs: run ") == others[0].log.count("distobs: CRITICAL") == 1, others[0].log
    assert "distobs:" not in others[1].log
    assert len(list((tmp_path / "out").rglob("*.zip"))) == 2
