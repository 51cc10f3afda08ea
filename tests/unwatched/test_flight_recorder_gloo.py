"""`distobs doctor` on the flight-recorder dumps of a real gloo job that ran without distobs."""

import json

import pytest

from distobs.unwatched.flight_recorder import examine
from support.jobs import Job, torchrun
from support.torchfrtrace import torchfrtrace

SCRIPT = """
from datetime import timedelta
from pathlib import Path
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(4)
pair = dist.new_group([1, 2])
timing_out, mismatching = dist.new_group(), dist.new_group()

def dump(name):
    for path, content in ((Path(name, f"trace_{rank}"), _dump_fr_trace()), (Path(name + "_json", f"rank{rank}.json"), _dump_fr_trace_json())):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)

def meet(name):
    reached(name)
    while len(list(Path().glob(f"{name}.*.reached"))) < 3:
        time.sleep(0.02)

model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
for step in range(6):
    model(x).sum().backward()  # backward
    if step == 2 * rank:
        dump("moments")
    if rank:
        dist.all_reduce(x, group=pair)
    dist.all_reduce(x)  # logging
dump("plain")

if rank != 2:
    work = dist.all_reduce(x, async_op=True)  # awaited
    try:
        work.wait(timedelta(seconds=4))
    except RuntimeError:
        pass
dump("late")
meet("late")
work.wait() if rank != 2 else dist.all_reduce(x)

dist.gather(x, [x.clone() for _ in range(3)] if rank == 0 else None)
dist.scatter(x, [x.clone() for _ in range(3)] if rank == 0 else None)
dist.reduce_scatter_tensor(x, torch.ones(12))
dist.all_gather_object([None] * 3, "a" * rank)
dist.all_to_all_single(torch.ones(3 * rank + 3), torch.ones(6), [rank + 1] * 3, [1, 2, 3])
if rank < 2:
    dist.recv(x, 0) if rank else dist.send(x, 1)
dist.barrier(timing_out)
dist.barrier()
dump("healthy")

timing_out.set_timeout(timedelta(seconds=1))
if rank != 1:
    try:
        dist.all_reduce(x, group=timing_out)
    except RuntimeError:
        pass
dump("timeout")
meet("timeout")

work = dist.barrier(mismatching, async_op=True) if rank == 2 else dist.all_reduce(x, group=mismatching, async_op=True)
dump("mismatch")
reached("done")
gate()
"""
MEMBERS = {"0": [0, 1, 2], "1": [1, 2], "2": [0, 1, 2], "3": [0, 1, 2]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("gloo"), SCRIPT, torchrun(3), watched=False)
    try:
        job.reached("done", 3)
    finally:
        job.close()
    return job


@pytest.mark.parametrize("name", ["plain", "healthy", "healthy_json", "moments", "moments_json"])
def test_a_healthy_job_raises_no_alarm(job, name):
    diagnosis = examine(job.folder / name).diagnosis
    assert (diagnosis.status, diagnosis.world_size, diagnosis.findings) == ("healthy", 3, [])


def test_the_command_names_the_late_rank_and_its_line(job):
    result = job.cli("doctor", "--json", job.folder / "late")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.returncode, finding["kind"], finding["ranks"]) == (1, "rank_stuck", [2])
    lines = (job.folder / "train.py").read_text().splitlines()
    assert [lines[place["line"] - 1].partition("# ")[2] for place in finding["where"]] == ["logging", "awaited"]
    assert examine(job.folder / "late_json").diagnosis.findings[0].ranks == [2]


def test_torchfrtrace_agrees_once_it_is_told_the_members(job):
    assert torchfrtrace(job.folder / "plain", MEMBERS) == set()
    assert torchfrtrace(job.folder / "late", MEMBERS) == {2}


def test_an_operation_that_timed_out_is_not_taken_for_completed(job):
    (finding,) = examine(job.folder / "timeout").diagnosis.findings
    assert (finding.kind, finding.severity, finding.ranks, finding.waiting_ranks) == (
        "rank_stuck",
        "critical",
        [1],
        [0, 2],
    )


@pytest.mark.parametrize("name", ["mismatch", "mismatch_json"])
def test_a_mismatch_names_the_odd_rank(job, name):
    (finding,) = examine(job.folder / name).diagnosis.findings
    assert (finding.kind, finding.ranks) == ("collective_mismatch", [2])


def test_a_missing_last_rank_is_noticed(job):
    (job.folder / "plain_json" / "rank2.json").unlink()
    diagnosis = examine(job.folder / "plain_json").diagnosis
    assert (diagnosis.status, diagnosis.unseen_ranks, diagnosis.findings) == ("unknown", [2], [])
