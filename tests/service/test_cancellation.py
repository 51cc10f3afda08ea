"""Signals on one machine: how often the command gets them, and which of them cancel a job."""

import os
import signal

import psutil
import pytest

from support.jobs import NO_STRAGGLERS, torchrun

COUNTER = """
    import os, signal
    from support.steering import reached
    if os.environ["APART"]:
        os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    reached("ready")
    senders = []
    while (got := signal.sigwaitinfo({signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG})).si_signo != signal.SIGURG:
        senders.append(got.si_pid)
    reached("counted", senders=senders)
"""
HANDLES_SIGTERM = """
    import signal
    signal.signal(signal.SIGTERM, lambda *_: reached("handled"))
    rank = toy.join()
    model, optimizer = toy.ddp()
    for batch in toy.batches(12):
        toy.train_step(model, optimizer, batch)
    if not (child := os.fork()):
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0)
    os.waitpid(child, 0)
    reached("trained")
    if rank == 1:
        gate()
    dist.barrier()
"""


def children(pid):
    return [child.pid for child in psutil.Process(pid).children()]


@pytest.mark.parametrize("apart", ["", "in a session of its own"])
def test_a_burst_of_signals_to_every_process_is_not_passed_on(launch, apart):
    job = launch(COUNTER, prelude="", APART=apart)
    (command,) = job.reached("ready")
    supervisor = job.process.pid
    job.until(lambda: len(children(supervisor)) == 3, "the witnesses")
    # As a scheduler does, one after another. It stands still meanwhile, however busy the machine is.
    os.kill(supervisor, signal.SIGSTOP)
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT):
        for pid in (*children(supervisor), supervisor):
            os.kill(pid, number)
    os.kill(supervisor, signal.SIGURG)  # only this one is to be passed on
    (counted,) = job.reached("counted")
    assert counted == {"pid": command["pid"], "senders": [os.getpid()] * 2}


def test_with_variables_alone_only_a_signal_to_all_ranks_cancels_a_job(launch):
    command = ["sh", "-c", 'eval "$(distobs env)"; exec "$@"', "sh", *torchrun(2)]
    job = launch(HANDLES_SIGTERM, command, watched=False, DISTOBS_STALL_AFTER="2", **NO_STRAGGLERS)
    ranks = job.reached("trained", 2)
    os.kill(ranks[1]["pid"], signal.SIGTERM)
    job.reached("handled", 3)  # and the two forked children
    job.finding("rank_stuck")
    assert job.verdict()["state"] == "running"

    job.process.terminate()  # rank 0 is inside the barrier, where its handler cannot run
    job.logged("evidence saved")
    assert "the job was told to end. What was wrong at that moment:\n  WARNING  Rank 1 " in job.log
    assert job.cli("doctor", *job.folder.rglob("*.zip")).returncode == 1
    job.open_gate()
    job.logged("was cancelled after")


def test_ctrl_c_saves_a_warning_with_the_stacks_of_living_ranks(launch):
    job = launch(HANDLES_SIGTERM, torchrun(2), DISTOBS_STALL_AFTER="2", **NO_STRAGGLERS)
    job.finding("rank_stuck", ranks=[1])
    os.killpg(job.process.pid, signal.SIGINT)
    job.logged("evidence saved")
    stacks = job.cli("stacks", *job.folder.rglob("*.zip")).stdout
    assert "gate()" in stacks
    assert "dist.barrier()" in stacks


CLOSES_DESCRIPTORS = """
    import signal
    signal.signal(signal.SIGUSR1, lambda *_: None)
    toy.network()(torch.ones(1, 16))
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    os.close(wakeup)  # as `os.closerange` would
    files = [open(f"shard-{number}", "wb") for number in range(64)]
    signal.raise_signal(signal.SIGUSR1)
    reached("signalled")
"""


def test_a_signal_writes_into_no_file_of_a_script_that_has_closed_our_descriptor(launch):
    command = ["sh", "-c", 'eval "$(distobs env)"; exec "$@"', "sh", *torchrun(1)]
    job = launch(CLOSES_DESCRIPTORS, command, watched=False)
    job.reached("signalled")
    assert job.wait() == 0
    assert [path.read_bytes() for path in job.folder.glob("shard-*")] == [b""] * 64
