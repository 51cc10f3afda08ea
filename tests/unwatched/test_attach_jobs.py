"""Real jobs that know nothing of distobs, examined from outside."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from distobs.host import procfs
from distobs.unwatched import attach
from faults import score
from support.jobs import PYTHON, Job, torchrun, until
from support.ports import free_port

FAULTS = Path(__file__).parents[1] / "faults"
SECONDS = 0.5
TRAINS_THEN_HANGS = """
    import threading
    from torch.utils.data import DataLoader

    class Source(toy.Points):
        def __getitem__(self, index):
            if rank == 1 and os.path.exists("hang.gate"):
                reached("stuck")
                gate("resume")  # <b>here</b>
            return super().__getitem__(index)

    rank = toy.join()
    model, optimizer = toy.ddp()
    loader = DataLoader(Source(20000), batch_size=toy.BATCH, num_workers=1, multiprocessing_context="fork")
    for step, batch in enumerate(loader):
        toy.train_step(model, optimizer, batch)
        if step == 2:
            reached("training")
        if os.path.exists("resume.gate"):
            reached("resumed")
"""


def glance(pid):
    return attach.examine(pid, 0.01).snapshot


def pids(snapshot):
    return [state.pid for _, state in sorted(snapshot.ranks.items())]


def examined(job, status, pid=None):
    """Healthy and faulty alike may take a busy machine a while to show."""

    def look():
        seen = attach.examine(pid or job.process.pid, SECONDS)
        return seen if seen.diagnosis.status == status else None

    return job.until(look, status)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Under a shell. The tests take it from health to a hang and back, in their order."""
    command = ["sh", "-c", " ".join(torchrun(2)) + "; true"]
    started = Job(tmp_path_factory.mktemp("outside"), TRAINS_THEN_HANGS, command, watched=False)
    try:
        started.ranks = [said["pid"] for said in started.reached("training", 2)]
        yield started
    finally:
        started.close()


def test_a_job_that_trains_is_healthy(job):
    seen = attach.examine(job.process.pid)
    assert (seen.diagnosis.status, seen.diagnosis.findings, seen.diagnosis.unseen_ranks) == ("healthy", [], [])
    assert "do not show" in seen.notes[-1]


def test_any_process_of_the_job_leads_to_its_ranks(job):
    assert len(job.pids()) >= 6  # the shell, torchrun, two ranks and their workers
    thread = max(map(int, os.listdir(f"/proc/{job.ranks[1]}/task")))
    for pid in (*job.pids(), thread):
        snapshot = glance(pid)
        assert (pids(snapshot), snapshot.world_size) == (job.ranks, 2)

    def roles():  # py-spy may fail on a stack that changes while it reads
        found = [thread.role for thread in glance(job.process.pid).details[1].stacks.threads]
        return {"training", "loader"} <= set(found) and found

    seen = job.until(roles)
    assert seen[0] == "training" and seen.count("loader") == 1


def as_another_user(pid):
    """Loads everything first, as the interpreter may lie where that user cannot read."""
    script = f"""
import os, msgspec
from distobs.unwatched import attach
attach.examine({pid}, 0.01)
os.setgroups([]); os.setgid(65534); os.setuid(65534)
seen = attach.examine({pid}, 1.5)
print(msgspec.json.encode([seen.diagnosis, seen.notes, seen.snapshot]).decode())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
def test_when_ptrace_is_refused_it_says_how_to_get_it_and_still_sees_a_stopped_rank(job):
    diagnosis, notes, snapshot = as_another_user(job.process.pid)
    assert (diagnosis["status"], diagnosis["findings"]) == ("unknown", [])
    assert all(words in " ".join(notes) for words in ("ermission", "sudo", "user root", "SYS_PTRACE", "cannot be read"))
    assert snapshot["details"]["0"]["stacks"]["error"]
    os.kill(job.ranks[1], signal.SIGSTOP)
    try:
        diagnosis, _, snapshot = as_another_user(job.ranks[0])
        assert procfs.stat(job.ranks[1]).state == "T"
    finally:
        os.kill(job.ranks[1], signal.SIGCONT)
    (finding,) = diagnosis["findings"]
    assert (finding["ranks"], finding["cause"], finding["severity"]) == ([1], "stopped", "critical")
    assert f"kill -CONT {job.ranks[1]}" in finding["advice"]
    assert snapshot["ranks"]["1"]["stopped_for"] > 0


def test_a_stuck_worker_is_named_and_the_job_goes_on_afterwards(job):
    job.open_gate("hang")
    (worker,) = job.reached("stuck")
    (finding,) = examined(job, "warning", worker["pid"]).diagnosis.findings
    assert (finding.kind, finding.cause, finding.ranks, finding.waiting_ranks) == ("rank_stuck", "input", [1], [0])
    assert any(place.text.endswith("<b>here</b>") and place.rank == 1 for place in finding.where)
    job.open_gate("resume")
    job.reached("resumed", 2)


def test_a_cycle_of_sends_is_told_from_the_rank_that_only_waits(launch):
    case = score.Case(FAULTS / "send_before_recv.py")
    job = launch(case.anonymous, torchrun(3), watched=False, prelude="", FAULT_CLOCK="clock")
    job.until((job.folder / "clock").exists)
    (finding,) = examined(job, "critical").diagnosis.findings
    assert (finding.kind, finding.cause, finding.ranks, finding.waiting_ranks) == ("deadlock", "send_recv", [0, 1], [2])
    assert finding.where[0].line in case.lines


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_mp_spawn(launch, method):
    source = f"""
        def main(rank):
            reached(f"rank{{rank}}")
            if rank == 1:
                time.sleep(600)
            dist.init_process_group("gloo", init_method="tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method={method!r})
    """
    job = launch(source, PYTHON, watched=False)
    ranks = [job.reached(f"rank{rank}")[0]["pid"] for rank in (0, 1)]
    assert pids(glance(job.process.pid)) == ranks
    seen = examined(job, "warning", ranks[0])
    assert (seen.diagnosis.findings[0].ranks, pids(seen.snapshot)) == ([1], ranks)


def test_the_process_that_starts_the_others_is_rank_0_as_in_lightning(launch):
    """Lightning is not installed: the script sets the variables that its launcher does."""
    source = f"""
        import subprocess
        if "LOCAL_RANK" not in os.environ:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}", NODE_RANK="0", LOCAL_RANK="0", WORLD_SIZE="2")
            subprocess.Popen([sys.executable, os.path.abspath("train.py")], env=os.environ | {{"LOCAL_RANK": "1"}})
        dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]))
        reached(f"rank{{dist.get_rank()}}")
        gate()
    """
    job = launch(source, PYTHON, watched=False)
    ranks = [job.reached(f"rank{rank}")[0]["pid"] for rank in (0, 1)]
    assert [pids(glance(pid)) for pid in ranks] == [ranks, ranks]


# Finding ranks takes only their environments, so these run no torch. There is no Slurm or Open MPI here.
SCHEMES = {
    "torchrun": "RANK=$n LOCAL_RANK=$n WORLD_SIZE=4 LOCAL_WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=$job",
    "slurm": "SLURM_PROCID=$n SLURM_LOCALID=$n SLURM_NTASKS=4 SLURM_JOB_ID=$$ SLURM_STEP_ID=$job",
    "mpi": "OMPI_COMM_WORLD_RANK=$n OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=mpi-$job",
}
IDLE = "import os, sys\nfrom support.steering import *\nreached(sys.argv[1])\nos.fork()\ngate()"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_two_jobs_are_kept_apart_and_absent_ranks_are_unseen(launch, scheme):
    names = [free_port(), free_port()]
    wrapped = f"{SCHEMES[scheme]} sh -c '{sys.executable} train.py $0; true' $job-$n &"
    command = ["sh", "-c", f"for job in {names[0]} {names[1]}; do for n in 2 1 0; do {wrapped} done; done; wait"]
    both = launch(IDLE, command, watched=False, prelude="")
    jobs = [[both.reached(f"{name}-{n}")[0]["pid"] for n in range(3)] for name in names]
    for ranks in jobs:
        assert pids(glance(ranks[1])) == ranks
    with pytest.raises(attach.OutsideError, match="has started 2 jobs"):
        glance(both.process.pid)
    children = Path(f"/proc/{jobs[0][2]}/task/{jobs[0][2]}/children")
    for pid in (*until(children.read_text).split(), jobs[0][2]):
        os.kill(int(pid), signal.SIGKILL)
    until(lambda: not procfs.stat(jobs[0][2]))
    seen = attach.examine(jobs[0][0], 0.1)
    assert (seen.diagnosis.unseen_ranks, pids(seen.snapshot)) == ([2, 3], jobs[0][:2])
    assert seen.diagnosis.status != "healthy" and any("other nodes" in note for note in seen.notes)


def test_local_ranks_of_a_later_node_are_expected_under_their_global_numbers(launch):
    node = f"NODE_RANK=1 LOCAL_WORLD_SIZE=3 WORLD_SIZE=6 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    command = ["sh", "-c", f"for n in 0 1; do {node} LOCAL_RANK=$n {sys.executable} train.py rank$n & done; wait"]
    job = launch(IDLE, command, watched=False, prelude="")
    ranks = [job.reached(f"rank{n}")[0]["pid"] for n in (0, 1)]
    seen = attach.examine(job.process.pid, 0.01)
    assert (list(seen.snapshot.ranks), pids(seen.snapshot), seen.observation.gone) == ([3, 4], ranks, [5])


def test_bad_input_gets_a_clear_error(launch):
    sleeper = launch("", ["sleep", "600"], watched=False)
    with pytest.raises(attach.OutsideError, match="no rank of a PyTorch job"):
        attach.examine(sleeper.process.pid)
    with pytest.raises(attach.OutsideError, match="time to watch"):
        attach.examine(sleeper.process.pid, float("nan"))
    sleeper.kill()
    with pytest.raises(attach.OutsideError, match="no running process"):
        glance(sleeper.process.pid)
