"""Writes logs in the formats of torch, gloo, NCCL and Slurm, and runs `distobs doctor` on them."""

import json
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner

from distobs.cli.main import main

SAMPLES = Path(__file__).parents[2] / "unwatched" / "logs" / "samples"
TORCH = "/opt/venv/lib/python3.12/site-packages/torch"
CLOSED = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:544] Connection closed by peer [192.0.2.2]:4455"
GLOO_TIMEOUT = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 60000ms for recv operation to complete"
REMOTE = (
    "torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:3353, remote process exited or there was a network error, NCCL version 2.26.2\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.\n"
    "Last error:\nsocketProgress: Connection closed by remote peer node-b<42830>"
)
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 79.15 GiB"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
ALL_REDUCE = (f"{TORCH}/distributed/distributed_c10d.py", 2810, "all_reduce", "work.wait()")
DEFAULT = "0 PG GUID 0(default_pg)"


def steps(first=1, count=5):
    return "".join(f"step {step} loss {3 - step / 1e5:.4f}\n" for step in range(first, first + count))


def behind(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def traceback(rank, error, line=58, inside=(), caught=False):
    """With a rank, as torch's excepthook prints it. One that was caught lacks the outermost frame."""
    frames = [("/src/train.py", 90, "<module>", "main()"), ("/src/train.py", line, "main", "step(batch)"), *inside]
    text = "Traceback (most recent call last):\n"
    for file, number, function, source in frames[1:] if caught else frames:
        text += f'  File "{file}", line {number}, in {function}\n    {source}\n    ^^^^^^\n'
    return behind("" if rank is None else f"[rank{rank}]: ", text + error)


def victim(rank, error=CLOSED, line=70):
    return traceback(rank, error, line, [ALL_REDUCE])


def native(rank, text, file="ProcessGroupNCCL.cpp"):
    return f"[rank{rank}]:[E1203 10:51:19.110057096 {file}:683] {text}\n"


def timeout(rank, seq=41, op="ALLREDUCE", sizes=(1024, 1024), group=DEFAULT, member=None, stack_line=None):
    member = rank if member is None else member
    caught = (
        f"[Rank {member}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, "
        f"NumelIn={sizes[0]}, NumelOut={sizes[1]}, Timeout(ms)=600000) ran for 600020 milliseconds before timing out."
    )
    where = f"[PG ID {group} Rank {member}]"
    text = native(rank, caught)
    text += native(
        rank,
        f"{where}  failure detected by watchdog at work sequence id: {seq} PG status: last enqueued work: {seq}, last completed work: {seq - 1}",
    )
    if stack_line:
        text += native(rank, "Stack trace of the failed collective: ")
        text += f"#0 all_reduce from {ALL_REDUCE[0]}:2810\n#1 main from /src/train.py:{stack_line}\n\n"
    last_words = f"{where} Process group watchdog thread terminated with exception: {caught}"
    return text + native(rank, last_words) + thrown(last_words)


def thrown(text, name="c10::DistBackendError"):
    return (
        f"terminate called after throwing an instance of '{name}'\n  what():  {text}\n"
        "Exception raised from run at /pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:2074 (most recent call first):\n"
        f"frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96 (0x7fb41016c1b6 in {TORCH}/lib/libc10.so)\n\n"
    )


def dump_signal(rank, enqueued, completed, sender=0):
    return native(
        rank,
        f"[PG ID {DEFAULT} Rank {rank}] Received a dump signal due to a collective timeout from  rank {sender} and we will "
        f"try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.",
    )


def torchrun(codes, size=4, first=0, host="node-a", summary=True, pid=5000):
    """`codes` are those of the ranks that ended by themselves, the root cause first. The others get SIGTERM."""
    stamp = f"1203 10:52:20.100000 {pid} torch/distributed/elastic/multiprocessing/api.py:900]"
    pids = {rank: pid + 1 + rank for rank in range(first, first + size)}
    root = next(iter(codes))
    text = "".join(f"W{stamp} Sending process {pids[r]} closing signal SIGTERM\n" for r in pids if r not in codes)
    text += (
        f"E{stamp} failed (exitcode: {codes[root]}) local_rank: {root - first} (pid: {pids[root]}) of binary: python\n"
    )
    if not summary:
        return text

    def entry(rank):
        return (
            f"[0]:\n  time      : 2026-12-03_10:52:20\n  host      : {host}\n  rank      : {rank} (local_rank: {rank - first})\n"
            f"  exitcode  : {codes[rank]} (pid: {pids[rank]})\n  error_file: <N/A>\n  traceback : To enable traceback see: ...\n"
        )

    return (
        f'{text}Traceback (most recent call last):\n  File "/opt/venv/bin/torchrun", line 8, in <module>\n    sys.exit(main())\n'
        f'  File "{TORCH}/distributed/launcher/api.py", line 270, in launch_agent\n    raise ChildFailedError(\n'
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n======\ntrain.py FAILED\n------\nFailures:\n"
        f"{''.join(entry(rank) for rank in codes if rank != root)}------\nRoot Cause (first observed failure):\n{entry(root)}======\n"
    )


def cancelled(reason=" DUE TO TIME LIMIT", what="JOB 123"):
    return f"slurmstepd: error: *** {what} ON node-a CANCELLED AT 2026-12-03T10:52:20{reason} ***\n"


def each(write, ranks, **arguments):
    return "".join(write(rank, **arguments) for rank in ranks)


class Verdict(NamedTuple):
    exit_code: int
    document: dict
    notes: str

    @property
    def finding(self):
        (finding,) = self.document["findings"]
        return finding

    @property
    def brief(self):
        """The finding's kind, cause and ranks; with none, the status and the state."""
        if not self.document["findings"]:
            return (self.document["status"], self.document["state"])
        return (self.finding["kind"], self.finding["cause"], self.finding["ranks"])


def run(*arguments):
    return CliRunner().invoke(main, ["doctor", *map(str, arguments)], catch_exceptions=False)


def doctor(*targets):
    result = run("--json", *targets)
    document, end = json.JSONDecoder().raw_decode(result.output)
    return Verdict(result.exit_code, document, result.output[end:])


def doctor_on(folder, content, name="job.log"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return doctor(path)
