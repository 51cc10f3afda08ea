"""Whatever befalls distobs or its machines, training ends as it does without it, and monitoring recovers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import ordeals, unprivileged
from support.jobs import PATIENT, need, torchrun
from support.ordeals import EVERY_PAGE, TRAIN, assert_ends_as_without_distobs, static, watched
from support.servers.hosts import Network

# The probe's own write runs into a page that it may not touch, which kills the rank in the middle of the copy.
TEAR = """
def tear_when_told(*_):
    if rank == 1 and os.path.exists("tear.gate"):
        import ctypes, mmap
        from distobs.protocol import layout, slots
        from distobs.probe.shm.recorder import recorder
        os.remove("tear.gate")
        start, size = layout.SLOTS["identity"]
        base = ctypes.addressof(ctypes.c_char.from_buffer(recorder.memory))
        for half in (0, 1):
            page = (base + start + half * size + size // 2) // mmap.PAGESIZE * mmap.PAGESIZE
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ) == 0
        recorder.publish(slots.IDENTITY, "x" * (size - 100))
nn.modules.module.register_module_forward_pre_hook(tear_when_told)
"""
GROUPS = """
gate("go")
for turn in range(8):
    store = dist.PrefixStore(str(turn), dist.TCPStore("node0", 29500))
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    groups = [dist.new_group([0, 1]) for _ in range(5)]
    for group in groups:
        dist.all_reduce(torch.ones(4), group=group)
    dist.barrier()
    for group in groups[1:]:
        dist.destroy_process_group(group)
    dist.destroy_process_group()
    del groups, group
"""
# No namespace moves the wall clock, and libfaketime breaks Python's `time.sleep`.
WALL_CLOCK = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && clock == CLOCK_REALTIME) now->tv_sec += 420;
    return failed;
}
"""


def other_clocks(folder):
    """A prefix that puts the wall clock seven minutes ahead, and the monotonic clock three."""
    library = folder / "clock.so"
    subprocess.run([need("gcc"), "-shared", "-fPIC", "-xc", "-o", library, "-"], input=WALL_CLOCK.encode(), check=True)
    return ["unshare", "--time", "--monotonic=180", "--boottime=180", "env", f"LD_PRELOAD={library}"]


def test_hard_polling_and_a_partition_on_ipv6_alone_with_clocks_minutes_apart(tmp_path):
    source = "reached('clocks', now=[time.time(), time.monotonic()])\n" + GROUPS + TRAIN
    with Network(tmp_path, ipv6=True) as network:
        first, second = jobs = [
            network.launch(node, source, static(node), prefix=prefix, **PATIENT)
            for node, prefix in enumerate([[], other_clocks(tmp_path)])
        ]
        here, there = (said["now"] for said in first.reached("clocks", 2))
        assert (there[0] - here[0]) - (there[1] - here[1]) == pytest.approx(420 - 180, abs=5)
        first.metrics(lambda metrics: metrics.per_rank("rank_up") == [1, 1])
        with ordeals.polling(jobs, EVERY_PAGE, clients=3) as (answered, errors):
            first.open_gate("go")
            first.until(lambda: errors or answered == set(EVERY_PAGE), "every page")
            watched(first)
        assert errors == []
        assert [entry["targets"] for entry in first.get("/sd").json()][1] == ["[fd00:99::2]:26000"]
        assert not first.warnings() + second.warnings()
        assert "WARNING  " not in first.log

        second.host.unplug()
        finding = first.finding("node_unreachable")
        assert (finding["ranks"], finding["severity"]) == ([1], "warning")
        second.logged("lost the aggregator")
        assert second.metrics(path="/node/metrics").by("rank", "rank_up") == {"1": 1}
        second.host.plug_in()
        second.logged("connected to the aggregator again")
        assert watched(first).value("restarts_total") == 0
        second.metrics(lambda metrics: metrics.value("aggregator_connected") == 1, "/node/metrics")
        with ordeals.polling(jobs, EVERY_PAGE) as (_, errors):
            steps = assert_ends_as_without_distobs(jobs)
        assert errors == []
        assert f"{steps} steps" in first.log
        assert "CRITICAL" not in first.log + second.log


def test_agents_are_killed_and_stopped_on_ipv4_alone_without_root_ptrace_or_room(tmp_path):
    """Node 0's /dev/shm and incident folder fill up; node 1's are read-only."""
    (tmp_path / "out").mkdir()
    with Network(tmp_path) as network:
        filling, locked = network.hosts
        filling.sh(f"mount -t tmpfs -o size=1m none {tmp_path}/out")
        locked.sh(f"mount -t tmpfs -o ro none {tmp_path}/out; mount -o remount,ro /dev/shm")
        prefix = [sys.executable, unprivileged.__file__]
        first, second = jobs = ordeals.start(network, prefix=prefix, REFUSE_PTRACE="1")
        run_id = watched(first).find("world_size")[0].labels["run_id"]
        (agent,) = first.agents()
        assert Path(f"/proc/{agent}").stat().st_uid == unprivileged.NOBODY

        def stacks():
            groups = first.get("/api/v1/stacks").json()["groups"]
            return sorted((rank, group["source"]) for group in groups for rank in group["ranks"] if group["threads"])

        first.until(lambda: stacks() == [(0, "handler"), (1, "handler")])
        filling.fill("/dev/shm")
        filling.fill(f"{tmp_path}/out")
        assert len(set(ordeals.strike(jobs, 5, seed=9))) == 4  # each kind of blow to each
        assert watched(first).value("restarts_total", run_id=run_id) == 0
        assert "CRITICAL" not in first.log + second.log

        rank = first.get("/api/v1/ranks").json()["ranks"][0]["pid"]
        os.kill(rank, signal.SIGSTOP)
        first.logged("CRITICAL  Rank 0")
        os.kill(rank, signal.SIGCONT)
        assert "the evidence cannot be saved" in first.log
        watched(first)
        for job in jobs:  # and they are left so
            os.kill(*job.agents(), signal.SIGSTOP)
        steps = assert_ends_as_without_distobs(jobs)
        assert f"run {run_id} finished" in first.log
        assert f"{steps} steps" in first.log
        assert first.pids() + second.pids() == []
        assert "/dev/shm" in second.warnings()[0]
        assert not [folder for folder in first.node_folders | second.node_folders if folder.exists()]


def test_an_elastic_job_shrinks_after_a_torn_write_and_grows_again(tmp_path):
    def join(node):
        quick = "last_call_timeout=1,keep_alive_interval=2"
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "node0", "--rdzv-conf", quick]
        command = torchrun(1, "--nnodes", "1:2", "--max-restarts", "3", "--local-addr", f"node{node}", *meeting)
        return network.launch(node, TEAR + TRAIN, command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", **PATIENT)

    with Network(tmp_path) as network:
        first = join(0)
        run_id = watched(first, ranks=1).find("world_size")[0].labels["run_id"]
        second = join(1)
        assert watched(first).value("restarts_total", run_id=run_id) == 1
        assert "CRITICAL" not in first.log

        (launcher,) = (pid for pid in second.pids() if psutil.Process(pid).name() in ("torchrun", "pt_elastic"))
        os.kill(launcher, signal.SIGSTOP)  # or it would start the rank again
        first.open_gate("tear")
        first.logged("Rank 1 crashed with SIGSEGV")
        second.kill()
        assert watched(first, ranks=1).value("restarts_total", run_id=run_id) == 2
        (finding,) = json.loads(first.cli("doctor", "--json", tmp_path / "out").stdout)["findings"]
        assert (finding["kind"], finding["cause"], finding["ranks"]) == ("rank_died", "signal", [1])
        assert finding["step"] and finding["where"][0]["function"] == "tear_when_told"

        second = join(1)
        metrics = watched(first)
        assert (metrics.value("restarts_total", run_id=run_id), metrics.value("world_size")) == (3, 2)
        assert_ends_as_without_distobs([first, second])
        assert "(2 ranks, 3 restarts)" in first.log
        assert not first.warnings() + second.warnings()
