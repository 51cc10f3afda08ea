"""`distobs doctor` beside `grep -c`, as whole commands on generated logs of 1 GB with their failure in the middle."""

import json
import random
import shutil
import tempfile
from pathlib import Path

from harness import report
from recordings import measure

LOG_BYTES = 10**9
CULPRIT = 5
RUNS = 3


def plain(step, noise):
    return f"step {step} loss {noise.uniform(1, 3):.4f}\n"


def busy(step, noise):
    """Lines as a large job's are: long, behind srun's labels, and with nearly every letter in any few of them."""
    rank = noise.randrange(8)
    figures = [
        f"[2026-12-03 10:41:{step % 60:02}] iteration {step:8}/  500000",
        f"consumed samples: {step * 512}",
        f"elapsed time per iteration (ms): {noise.uniform(900, 999):.1f}",
        "throughput per GPU (TFLOP/s/GPU): 412.3",
        f"lm loss: {noise.uniform(1, 3):.6E}",
    ]
    lines = [
        f" {' | '.join(figures)} |\n",
        f"node-a:51{rank}0:52{rank}0 [{rank}] NCCL INFO AllReduce: opCount {step:x} "
        f"sendbuff 0x{noise.getrandbits(48):x} count 6553600 datatype 7 op 0 [nranks=8] via NET/IB/0/GDRDMA\n",
        f"Epoch 3:  41%|████      | {step}/500000 [12:01<17:20,  1.41it/s, val_error={noise.random():.3f}]\r",
        f"WARNING: Keeping the last batch of /data/JPEG/{noise.getrandbits(32):08x}.tar (recoverable error)\n",
    ]
    return f"{rank}: {noise.choice(lines)}"


def write_log(path, line):
    noise = random.Random(0)
    text = "".join(line(step, noise) for step in range(50_000)).encode()
    failure = (
        f"\n[rank{CULPRIT}]: Traceback (most recent call last):\n"
        f'[rank{CULPRIT}]:   File "/src/train.py", line 58, in main\n'
        f"[rank{CULPRIT}]: KeyError: 'labels'\nsrun: error: node-a: task {CULPRIT}: Exited with exit code 1\n"
    )
    with path.open("wb") as file:
        for half in (failure.encode(), b""):
            for _ in range(LOG_BYTES // 2 // len(text) + 1):
                file.write(text)
            file.write(half)


def big_logs():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for line in (plain, busy):
            write_log(path, line)
            ours = [measure("distobs", "doctor", "--json", path) for _ in range(RUNS)]
            peer = [measure(shutil.which("grep"), "-c", "Traceback", path) for _ in range(RUNS)]
            (finding,) = json.JSONDecoder().raw_decode(ours[0][3])[0]["findings"]
            assert finding["ranks"] == [CULPRIT] and peer[0][3] == "1\n", (ours[0][3], peer[0][3])
            yield report(f"doctor on 1 GB of {line.__name__} log / grep -c, CPU", min(ours)[0], min(peer)[0], "s", 10)
