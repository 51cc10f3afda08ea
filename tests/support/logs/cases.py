"""Logs with their expected verdicts, which are model-labelled."""

from typing import NamedTuple

from support.logs import (
    DEFAULT,
    GLOO_TIMEOUT,
    ILLEGAL,
    OOM,
    REMOTE,
    SAMPLES,
    TORCH,
    behind,
    cancelled,
    dump_signal,
    each,
    native,
    steps,
    thrown,
    timeout,
    torchrun,
    traceback,
    victim,
)


class LogCase(NamedTuple):
    text: str
    brief: tuple
    hosts: list | None = None
    line: int | None = None  # the first of `where`
    says: str = ""  # anywhere in the finding or the notes
    severity: str = "critical"


def sample(name):
    return (SAMPLES / name).read_text()


def died(cause, *ranks):
    return ("rank_died", cause, list(ranks))


def stuck(*ranks, cause=None):
    return ("rank_stuck", cause, list(ranks))


def mismatch(cause, *ranks):
    return ("collective_mismatch", cause, list(ranks))


KEY = "KeyError: 'labels'"
RETRY = "WARNING: retrying the download\n" + traceback(None, "ConnectionError: reset", 20, caught=True)
OOM_KILL = (
    "slurmstepd: error: Detected 1 oom_kill event in StepId=123.0. Some of the step tasks have been OOM Killed.\n"
)
WATCHDOG_DIED = f"[PG ID {DEFAULT} Rank 2] Process group watchdog thread terminated with exception: "
STUCK = (
    "ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress in monitoring enqueued collectives."
)
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
TERMINATED = "RuntimeError: DataLoader worker (pid 77) is killed by signal: Terminated. "
RAY = "\x1b[36m(RayTrainWorker pid=%d, ip=192.0.2.%d)\x1b[0m "
TP = "2 PG GUID 5(mesh_tp)"
RAS = sample("ras_ranks_5_and_6_behind.txt")
RAS_TABLE = RAS.partition("Errors\n======")[0]
GPU_OF_5 = "GPU 1 managed by process 7301 on node 192.0.2.2"


def fingerprint(rank, other, shapes):
    sides = [
        f"Rank {each} is running collective: CollectiveFingerPrint(SequenceNumber=5, OpType=ALLGATHER, "
        f"TensorShape=[{shapes[each]}], TensorDtypes=Float, TensorDeviceTypes=TensorOptions(dtype=float (default)))"
        for each in (rank, other)
    ]
    return victim(rank, f"RuntimeError: Detected mismatch between collectives on ranks. {', but '.join(sides)}.")


def ras_json(counts):
    ranks = "".join(
        f'{{\n"rank": {rank},\n"host": "192.0.2.{1 + rank // 2}",\n"pid": {70 + rank},\n"status": {{\n"init_state": 0,\n'
        f'"async_error": 0\n}},\n"collective_counts": {{\n"Broadcast": 1,\n"AllReduce": {count}\n}}\n}},\n'
        for rank, count in enumerate(counts)
    )
    return (
        f'{{\n"nccl_version": "2.28.7",\n"communicators": [\n{{\n"hash": "0x5b",\n"size": {len(counts)},\n'
        f'"ranks": [\n{ranks}]\n}}\n],\n"ras": {{\n"timeouts_count": 0\n}}\n}}\n'
    )


# From real jobs of torch 2.13 under torchrun or mp.spawn, with their paths replaced.
REAL = {
    "rank0_raises": (died("exception", 0), ["localhost"], 12, "KeyError"),
    "killed": (died("signal", 2), ["localhost"], None, "SIGKILL"),
    "shape_mismatch": (mismatch("shape", 0, 1, 2), None, 16, "may be innocent"),
    "loader_worker_stuck": (stuck(1), ["localhost"], None, "does not show where rank 1 was"),
    "worker_raises": (died("exception", 1), None, 7, "raised FileNotFoundError: [Errno 2]"),
    "all_raise": (died("exception", 0, 1, 2), None, 2, "no_such_module"),
    "spawn": (died("exception", 1), [], 8, "KeyError: 'x', which led to ValueError: bad sample"),
    "segfault": (died("signal", 1), None, 22, "SIGSEGV"),
    "tee": (died("exception", 1), None, 7, "DataLoader worker process 0"),
    "restarts": (died("exception", 0), None, 12, ""),
    "never_joins": (stuck(2), None, 30, "init_process_group"),
    "uneven_inputs": (mismatch(None, 2), None, 13, "barrier"),
    "send_before_recv": (("deadlock", "send_recv", [0, 1]), None, None, ""),
    "unused_branch": (mismatch("unused_parameters", 2), None, 51, "Use every parameter in every"),
    "loader_worker_killed": (died("exception", 2), None, 28, "killed by signal: Killed"),
    "allocation_fails": (died("out_of_memory", 1), None, 15, ""),
    "terminated_alone": (died("signal", 1), None, None, "SIGTERM"),
    "exits_with_zero": (died(None), [], None, "does not show which rank went away"),
    "own_master_port": (("job_stalled", "rendezvous", [0, 1, 2]), None, 13, "127.0.0.1:56833"),
    "barrier_in_cleanup": (died("exception", 1), None, 15, "KeyError"),
    "ctrl_c": (("healthy", "cancelled"), None, None, "SIGINT"),
    "rdzv": (("rank_missing", None, []), None, None, "Too few nodes"),
    "rdzv_static": (("rank_missing", None, []), None, None, "Only 1 of 2 nodes"),
}
CASES = {f"gloo {name}": LogCase(sample(f"gloo_{name}.log"), *expected) for name, expected in REAL.items()}

# fmt: off
CASES |= {
    "rank 0 is silent": LogCase(sample("rank_0_is_silent.log"), stuck(0), ["node-a"], says="Root Cause"),
    "rank 2 never arrived": LogCase(sample("rank_2_never_arrived.log"), stuck(2), says="nothing after #4119"),
    # Errors
    "victims print first": LogCase(each(victim, (0, 1)) + traceback(3, KEY) + torchrun({0: 1, 1: 1, 3: 1}), died("exception", 3), ["node-a"], 58, "Root Cause"),
    "out of memory, then timeouts": LogCase(steps() + traceback(1, OOM) + each(timeout, (0, 2, 3)) + torchrun({0: -6}), died("out_of_memory", 1), ["node-a"], 58),
    "two run out of memory": LogCase(traceback(1, OOM) + traceback(2, OOM, 61) + victim(0, REMOTE), died("out_of_memory", 1, 2)),
    "a later error of another kind": LogCase(traceback(1, KEY) + traceback(2, "OSError: gone", 61), died("exception", 1), says="Rank 2 also failed"),
    "a CUDA error": LogCase(traceback(2, f"torch.AcceleratorError: {ILLEGAL}\nSearch for it.") + native(2, WATCHDOG_DIED + ILLEGAL) + thrown(WATCHDOG_DIED + ILLEGAL) + victim(0, REMOTE) + torchrun({2: -6}), died("device_error", 2), ["node-a"], 58, "illegal memory"),
    "only the watchdog has the CUDA error": LogCase(each(timeout, (0, 1)) + native(2, WATCHDOG_DIED + "CUDA error: uncorrectable ECC error encountered"), died("device_error", 2), says="hardware"),
    "an abort with no prefix": LogCase(thrown(ILLEGAL, "c10::Error") + victim(0) + torchrun({1: -6}), died("device_error", 1)),
    "a kernel's assertion": LogCase("../aten/Loss.cu:250: nll_loss: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.\n" + traceback(3, "RuntimeError: CUDA error: device-side assert triggered"), died("device_error", 3), says="t < n_classes"),
    "NCCL's own error": LogCase(victim(0, REMOTE) + victim(1, "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.26.2\nncclSystemError: System call failed.\nLast error:\nError while creating shared memory segment /dev/shm/nccl-x (size 9637888)"), died("device_error", 1), says="shared memory segment"),
    "an error that follows a rank's own timeout": LogCase(each(timeout, (0, 1, 3)) + traceback(1, "RuntimeError: CUDA error: unspecified launch failure"), stuck(2)),
    "an error while handling a peer's loss": LogCase(victim(0) + DURING + traceback(0, "OSError: cannot save", 75) + torchrun({1: -9}, 2), died("signal", 1)),
    "a server that resets a download": LogCase(traceback(2, "RuntimeError: Connection reset by peer") + victim(0), died("exception", 2)),
    "a port in use": LogCase(traceback(None, "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address. port: 29500, name: EADDRINUSE"), died("exception"), line=58, says="which rank"),
    "an exception of the script's own class": LogCase(traceback(1, "data.shards.BadShard: 7") + victim(0), died("exception", 1), says="BadShard: 7"),
    "no prefix, one failed worker": LogCase(traceback(None, KEY) + torchrun({6: 1}, first=4, host="node-b"), died("exception", 6), ["node-b"], 58),
    "no prefix, several failed workers": LogCase(victim(None) + traceback(None, KEY) + torchrun({0: 1, 2: 1}), died("exception", 0, 2), line=58, says="One of ranks 0,2"),
    "no prefix, written at once": LogCase("Traceback (most recent call last):\n" * 2 + '  File "/src/train.py", line 2, in <module>\n' * 2 + "    import ximport x\nImportErrorImportError: : no xno x\n\n" + torchrun({0: 1, 1: 1}, 2), died("exception", 0, 1), line=2, says="raised ImportError: no x."),
    "logged, then exit 1": LogCase(steps() + "ERROR:root:failed\n" + traceback(None, KEY, caught=True) + victim(0) + torchrun({2: 1}), died("exception", 2), line=58),
    "behind a logger's margin": LogCase(behind("ERROR 12-03 10:00:01 [core.py:9] ", traceback(None, OOM, caught=True)) + torchrun({1: 1}), died("out_of_memory", 1), line=58),
    "logged at the log's end": LogCase(steps() + traceback(None, KEY, caught=True), died("exception"), severity="warning"),
    "old steps are flushed after it": LogCase(traceback(3, KEY) + steps(1, 200) + "srun: error: node-b: task 3: Exited with exit code 1\n", died("exception", 3), ["node-b"]),
    "a bar is drawn once more": LogCase(" 4%| | 4/90 [00:01<00:20]" + traceback(None, KEY) + "\r 5%| | 5/90 [00:01<00:20]\n", died("exception"), line=58),
    "caught long before the real one": LogCase(traceback(1, "OSError: slow disk", 20) + steps(1, 9) + traceback(2, KEY) + victim(1), died("exception", 2)),
    "a checkpoint's error is raised on all": LogCase(each(lambda rank: traceback(rank, "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([1])\nTraceback (most recent call last): (RANK 1)\n" f'  File "{TORCH}/distributed/checkpoint/filesystem.py", line 3, in write\n    f.write(x)\nOSError: [Errno 28] No space left on device'), (0, 1, 2)), died("exception", 1), says="No space left"),
    "the traceback's head is cut off": LogCase(traceback(2, KEY).split("\n", 3)[3] + victim(0), died("exception", 2), line=58),
    "the traceback's end is cut off": LogCase(steps() + traceback(2, KEY).rpartition("[rank2]: Key")[0], died("exception", 2), line=58, says="not in the log"),
    "only the error's line": LogCase(f"[rank5]: {OOM}\n", died("out_of_memory", 5)),
    "drawn by rich": LogCase("╭──── Traceback (most recent call last) ────╮\n│ /src/train.py:90 in <module>   │\n│ ❱ 90 main()   │\n│ /src/train.py:58 in main   │\n╰────╯\n" + KEY + "\n" + torchrun({2: 1}), died("exception", 2), line=58),
    "old steps are flushed, and nothing reports the exit": LogCase(traceback(3, KEY) + steps(1, 200), died("exception", 3)),
    "a wrong flag": LogCase("usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --lr\n" + torchrun({0: 2}, 1), died("exception", 0), says="unrecognized arguments"),
    "accelerate repeats the failure": LogCase(each(victim, (0, 2)) + traceback(None, "subprocess.CalledProcessError: Command 'x' returned non-zero exit status 1."), died(None, 1)),
    # Ends without an error
    "an exit status alone": LogCase(steps() + torchrun({2: 3}), died("exited", 2), ["node-a"]),
    "an exit with status 0": LogCase(each(victim, (0, 2)) + torchrun({0: 1, 2: 1}, 3).replace("Sending process", "-"), died("exited", 1)),
    "a kill on the second node": LogCase(each(victim, range(4)) + torchrun({0: 1}) + each(victim, (4, 5)) + torchrun({6: -9}, first=4, host="node-b", pid=6000), died("signal", 6), ["node-b"]),
    "a kill, and the summary is cut off": LogCase(each(victim, (4, 5)) + torchrun({6: -9}, first=4, summary=False), died("signal", 6)),
    "torchrun kills a rank that ignores SIGTERM": LogCase(each(timeout, (0, 1, 3)) + torchrun({0: -6, 2: -9}).replace("E1203 10:52", "W1203 1 api.py:1] Unable to shutdown process 5003 via 15, forcefully exiting via 9\nE1203 10:52"), stuck(2)),
    "Slurm's OOM kill under torchrun": LogCase(victim(0) + torchrun({1: -9}) + OOM_KILL + "srun: error: node-a: task 0: Out Of Memory\n", died("out_of_memory", 1), ["node-a"]),
    "Slurm's OOM kill of a task": LogCase(behind("0: ", victim(0)) + OOM_KILL + "srun: error: node-b: task 5: Out Of Memory\nsrun: Terminating StepId=123.0\n" + cancelled("", "STEP 123.0") + "srun: error: node-a: tasks 1-3: Killed\nsrun: error: node-a: task 0: Exited with exit code 1\n", died("out_of_memory", 5), ["node-b"]),
    "Slurm's OOM kill of a launcher": LogCase(behind("0: ", each(timeout, range(4)) + torchrun({0: -6})) + OOM_KILL + "srun: error: node-b: task 1: Out Of Memory\n", died("out_of_memory"), ["node-b"]),
    "Slurm's OOM kill alone": LogCase(steps() + OOM_KILL, died("out_of_memory")),
    "the kernel's OOM kill": LogCase(torchrun({1: -9}) + "[812.3] Memory cgroup out of memory: Killed process 5002 (python) total-vm:9kB\n", died("out_of_memory", 1)),
    "an OOM kill of a loader's worker": LogCase(traceback(2, "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed. ") + OOM_KILL, died("out_of_memory", 2)),
    "an OOM kill, and one rank is no victim": LogCase(each(victim, (0, 1, 3)) + OOM_KILL, died("out_of_memory", 2), says="is the suspect"),
    "a task's crash": LogCase("srun: error: node-b: task 6: Segmentation fault (core dumped)\n" + each(victim, (0, 1)), died("signal", 6), ["node-b"]),
    "a crash that only faulthandler reports": LogCase(behind("3: ", 'Fatal Python error: Bus error\n\nThread 0x01 (most recent call first):\n  File "/src/log.py", line 5 in run\n\nCurrent thread 0x02 (most recent call first):\n  File "/src/data.py", line 12 in read\n  File "/src/train.py", line 90 in <module>\n'), died("signal", 3), line=12, says="SIGBUS"),
    "Lightning's child": LogCase("[rank: 1] Child process with PID 77 terminated with code -9. Forcefully terminating all other processes\nKilled\n", died("signal", 1)),
    "mpirun": LogCase("mpirun noticed that process rank 3 with PID 0 on node node-b exited on signal 11 (Segmentation fault).\n", died("signal", 3), ["node-b"]),
    "a node fails": LogCase(steps() + "srun: error: Node failure on node-b\n" + cancelled(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS") + victim(0, REMOTE), ("node_unreachable", None, []), ["node-b"]),
    "some node fails": LogCase(cancelled(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), ("node_unreachable", None, []), [], says="only wrote it"),
    "only victims": LogCase(each(victim, range(4), error=REMOTE) + torchrun({0: 1}), died(None), ["node-b"], says="These ranks are victims"),
    # Timeouts
    "the highest rank is silent": LogCase(each(timeout, range(3), stack_line=64) + torchrun({1: -6}), stuck(3), ["node-a"], 64),
    "the highest rank, by a gather's sizes": LogCase(each(timeout, range(3), op="_ALLGATHER_BASE", sizes=(8, 32)), stuck(3)),
    "two are silent": LogCase(each(timeout, (0, 3)) + torchrun({0: -6}), stuck(1, 2), says="suspects"),
    "a rank that waits prints only the dump signal": LogCase(timeout(0) + dump_signal(1, 41, 40) + dump_signal(2, 40, 40) + dump_signal(3, 42, 40), stuck(2)),
    "the first node's log is missing": LogCase(each(timeout, range(4, 8)) + torchrun({4: -6}, first=4), ("rank_missing", None, [0, 1, 2, 3]), [], says="every node"),
    "the last node's log is missing": LogCase("world_size=8\n" + each(timeout, range(4)) + torchrun({0: -6}), ("rank_missing", None, [4, 5, 6, 7])),
    "two launchers with one pid in one file": LogCase(each(timeout, (0, 1, 2, 3, 4, 6, 7)) + "".join(sorted((torchrun({0: -6}, summary=False) + torchrun({4: -6}, first=4, summary=False)).splitlines(True), reverse=True)) + torchrun({0: -6}) + torchrun({4: -6}, first=4, host="node-b"), stuck(5), ["node-b"]),
    "hosts from NCCL's log": LogCase(each(lambda rank: f"node-{'ab'[rank // 2]}:7{rank}:9 [0] NCCL INFO comm 0x1 rank {rank} nranks 4 cudaDev 0 - Init COMPLETE\n", range(4)) + each(timeout, range(3)), stuck(3), ["node-b"]),
    "all time out": LogCase("world_size=4\n" + each(timeout, range(4)) + torchrun({2: -6}), ("job_stalled", "transport", [0, 1, 2, 3])),
    "all that are seen time out": LogCase(each(timeout, range(4)), ("job_stalled", None, [0, 1, 2, 3]), says="does not give the world size"),
    "another operation": LogCase(each(timeout, (0, 1, 3)) + timeout(2, op="BROADCAST"), mismatch(None, 2)),
    "another size": LogCase(each(timeout, (0, 2, 3)) + timeout(1, sizes=(512, 512)), mismatch("shape", 1)),
    "a tie": LogCase(timeout(0) + timeout(1, op="BROADCAST"), mismatch(None, 0, 1), says="does not show which"),
    "uneven all-to-all is no mismatch": LogCase(timeout(0, op="ALLTOALL_BASE") + timeout(2, op="ALLTOALL_BASE", sizes=(5, 9)), stuck(1)),
    "a wait through a subgroup": LogCase(each(timeout, range(4)) + "".join(timeout(4 + n, 7, group=TP, member=n) for n in (0, 2, 3)), stuck(5)),
    "a subgroup's ranks are not global": LogCase("".join(timeout(4 + n, 7, group=TP, member=n) for n in (0, 1, 3)) + torchrun({4: -6}, 8), stuck(6)),
    "equal numbers in two groups": LogCase(timeout(0, group=TP, member=0) + timeout(2, op="BROADCAST", group="2 PG GUID 6(mesh_tp)", member=0) + timeout(3, op="BROADCAST", group="2 PG GUID 6(mesh_tp)", member=1), stuck(1)),
    "groups in another order": LogCase(timeout(0) + timeout(1, 3, group=TP), ("deadlock", "group_order", [0, 1])),
    "a stuck watchdog": LogCase(timeout(0) + native(2, f"[PG ID {DEFAULT} Rank 2] {STUCK}") + native(2, "Could not acquire GIL within 300 ms on exit, possible GIL induced hang") + torchrun({2: -6}), stuck(2, cause="gil_held")),
    "nccl2": LogCase(each(lambda rank: native(rank, f"[TC][rank={rank}][name=0] Operation timed out after 600661 ms", "WorkNCCL.cpp") + native(rank, f"[TC][rank={rank}][name=0] Aborting process due to timeout on rank {rank} - timeout watchdog detected operation timeout"), (0, 1, 3)) + torchrun({0: -6}), stuck(2)),
    "a blocking wait raises": LogCase(each(lambda rank: victim(rank, f"torch.distributed.DistBackendError: [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=9000)"), (0, 2)), stuck(1), line=70),
    "the stuck rank's stack is dumped": LogCase(behind("1: ", 'Timeout (0:05:00)!\nThread 0x02 (most recent call first):\n  File "/src/data.py", line 12 in read\n') + behind("0: ", timeout(0)) + behind("2: ", timeout(2)), stuck(1), line=12),
    "it caught an error, and skipped a step": LogCase(behind("1: ", traceback(None, OOM, caught=True)) + behind("0: ", timeout(0)) + behind("2: ", timeout(2)), stuck(1), says="rank 1 logged OutOfMemoryError"),
    "a retry long before a hang": LogCase(RETRY + steps() + each(timeout, (0, 1, 3)), stuck(2)),
    "a hang, and then the time limit": LogCase(each(timeout, (0, 1, 3)) + cancelled(), stuck(2)),
    "monitored_barrier": LogCase(victim(0, "RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 2000 ms"), stuck(2, 3)),
    "a rank that comes too late": LogCase(each(victim, (1, 2, 3), error=GLOO_TIMEOUT) + victim(0), stuck(0), says="suspect"),
    "rank 0 never gives NCCL's id": LogCase(victim(5, "torch.distributed.DistBackendError: [5] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: wait timeout after 600000ms"), stuck(0)),
    "NCCL meets another size": LogCase(victim(0, REMOTE) + victim(1, "torch.distributed.DistBackendError: NCCL error: invalid usage\nncclInvalidUsage: This usually reflects invalid usage.\nLast error:\nNET/Socket : peer 192.0.2.1<4> message truncated : receiving 2048 bytes instead of 1024"), mismatch("shape", 0, 1), says="2048 bytes"),
    "fingerprints": LogCase("".join(fingerprint(*pair, (8, 8, 9)) for pair in ((0, 2), (1, 2), (2, 0))), mismatch("shape", 2)),
    "different models": LogCase("".join(victim(rank, f"RuntimeError: DDP expects same model across all ranks, but Rank {rank} has {own} params, while rank {other} has inconsistent {theirs} params.") for rank, own, other, theirs in ((0, 4, 1, 6), (1, 6, 0, 4), (2, 4, 1, 6))), mismatch(None, 1), says="same model"),
    "ranks that only the summary shows to have aborted": LogCase(timeout(0) + torchrun({0: -6, 1: -6, 3: -6}), stuck(2)),
    # Ray
    "Ray's worker": LogCase(behind(RAY % (71, 1), victim(0)) + behind(RAY % (72, 2), traceback(1, KEY)), died("exception", 1), ["192.0.2.2"], 58),
    "Ray's driver repeats it": LogCase("(TorchTrainer pid=9) - (node_id=a, ip=192.0.2.2, pid=72) world_rank=1, local_rank=0, node_rank=1\n" + traceback(None, "ray.exceptions.RayTaskError(KeyError): \x1b[36mray::_RayTrainWorker__execute.get_next()\x1b[39m (pid=72, ip=192.0.2.2, actor_id=1)", 5) + traceback(None, KEY, caught=True).partition("\n")[2], died("exception", 1), ["192.0.2.2"], 58),
    "Ray merges lines": LogCase(behind(RAY % (71, 1), timeout(0)) + RAY % (73, 1) + timeout(2).partition("\n")[0] + "\x1b[32m [repeated 2x across cluster]\x1b[0m\n", stuck(1), says="RAY_DEDUP_LOGS"),
    # Attempts
    "restarted, and fails anew": LogCase(traceback(1, KEY) + torchrun({1: 1}, summary=False) + steps() + traceback(2, OOM) + torchrun({2: 1}), died("out_of_memory", 2), says="in an earlier one: Rank 1 raised KeyError"),
    "restarted, and goes on": LogCase(traceback(1, KEY) + torchrun({1: 1}, summary=False) + steps(), died("exception", 1), says="started again", severity="warning"),
    "requeued, and then fails": LogCase(steps() + cancelled(" DUE TO PREEMPTION") + victim(0) + steps(10) + traceback(2, KEY), died("exception", 2)),
    "two nodes' logs in a row": LogCase(steps() + each(timeout, range(4)) + torchrun({0: -6}) + steps() + traceback(6, KEY) + torchrun({6: 1}, first=4, host="node-b", pid=6000), died("exception", 6), ["node-b"]),
    # RAS
    "RAS: behind": LogCase(RAS, stuck(5, 6), ["192.0.2.2"], severity="warning"),
    "RAS: behind twice": LogCase(RAS + RAS, stuck(5, 6)),
    "RAS: narrows the suspects": LogCase(RAS + each(timeout, (0, 1, 7)), stuck(5, 6)),
    "RAS: moving": LogCase(RAS + RAS.replace("operation 22", "operation 23"), ("healthy", "recorded")),
    "RAS: in a subgroup": LogCase(RAS.replace("4         8         8   RUN", "4         7         8   RUN"), stuck(), ["192.0.2.2"], says="within a communicator", severity="warning"),
    "RAS: one is ahead": LogCase(RAS.partition("  6 ranks")[0] + f"  7 ranks have launched up to operation 9\n  Rank 5 has launched up to operation 10 -- {GPU_OF_5}\n", mismatch(None, 5), severity="warning"),
    "RAS: dead": LogCase(f"{RAS_TABLE}Errors\n======\n\nDEAD\n  1 job process is considered dead (unreachable via the RAS network)\n  Process 7301 on node 192.0.2.2 managing GPU 1\n\n#0-0 (5be1) INCOMPLETE\n  Missing communicator data from 1 rank\n  Rank 5 -- {GPU_OF_5}\n\nWarnings\n", died(None, 5), ["192.0.2.2"]),
    "RAS: an error": LogCase(f"{RAS_TABLE}Errors\n======\n\n#0-0 (5be1) ERROR\n  Asynchronous error on 1 rank\n  Rank 5 reported Unhandled CUDA error -- {GPU_OF_5}\n\nWarnings\n", died("device_error", 5)),
    "RAS: in JSON": LogCase(ras_json([9, 9, 8, 9]), stuck(2), ["192.0.2.2"], severity="warning"),
    "RAS: in order": LogCase(RAS.partition("#0-0")[0].replace("MISMATCH", "OK"), ("healthy", "recorded")),
    "RAS: cut short": LogCase(RAS_TABLE, ("unknown", "recorded"), says="cut short"),
    # No failure
    "steps": LogCase(steps(), ("healthy", "recorded"), says="step 5 loss"),
    "the word error": LogCase("val error: 0.3\nERROR: could not upload; will retry\nMeanSquaredError: 0.1\nsrun: error: ignoring --x\ntimeout=600 Killed it!\n" + steps(), ("healthy", "recorded")),
    "a metric named like an error": LogCase(steps() + "MeanSquaredError: 0.1\n", ("healthy", "recorded")),
    "warnings": LogCase(steps() + "[rank0]:[W1203 10:00:00.1 ProcessGroupNCCL.cpp:1496] Warning: WARNING: destroy_process_group() was not called before program exit\nnode-a:1:2 [0] NCCL WARN NET/IB : Got async event : port error\n", ("healthy", "recorded")),
    "a retry": LogCase(steps() + RETRY + steps(6), ("healthy", "recorded"), says="went on after"),
    "a retry at the end": LogCase(steps() + RETRY, ("healthy", "recorded")),
    "a skipped batch": LogCase(steps() + traceback(None, OOM) + steps(6), ("healthy", "recorded")),
    "a skipped batch, with a prefix": LogCase(traceback(1, OOM) + steps() + "Training finished\n", ("healthy", "finished")),
    "a skipped batch with a prefix, and no end": LogCase(steps() + traceback(1, OOM) + steps(6), ("healthy", "recorded")),
    "all ranks get SIGTERM": LogCase(torchrun(dict.fromkeys(range(4), -15)), ("healthy", "cancelled")),
    "a destructor's error": LogCase(steps() + "Exception ignored in: <function _Loader.__del__>\n" + traceback(None, "AssertionError: can only test a child"), ("healthy", "recorded")),
    "the compiler's warning": LogCase(behind("[rank0]:W1203 10:00:00.1 7 torch/_dynamo/convert_frame.py:1233] ", traceback(None, "torch._dynamo.exc.Unsupported: call")), ("healthy", "recorded")),
    "the store goes first at the end": LogCase("Training complete\n[rank1]:[W1203 10:00:00.1 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=3): Connection reset by peer\n", ("healthy", "finished")),
    "the store goes in the middle": LogCase(steps() + "[rank1]:[W1203 10:00:00.1 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=3): Connection reset by peer\n", ("unknown", "recorded"), says="lost the job's store"),
    "the time limit": LogCase(steps() + cancelled() + traceback(1, TERMINATED) + victim(0) + torchrun({2: -15}) + "srun: error: node-a: task 0: Killed\n", ("healthy", "cancelled"), says="time limit"),
    "preemption": LogCase(steps() + victim(0) + cancelled(" DUE TO PREEMPTION"), ("healthy", "cancelled"), says="preempted"),
    "scancel": LogCase(steps() + "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n" + cancelled("") + victim(0) + "srun: error: node-a: tasks 0-3: Terminated\n", ("healthy", "cancelled")),
}
# fmt: on
