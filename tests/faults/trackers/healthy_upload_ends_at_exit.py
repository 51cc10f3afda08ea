"""Healthy: after its peers have left, rank 0 waits at exit for a 12 s upload, which ends. It must not be aborted."""

# Rewritten from https://github.com/huggingface/diffusers/issues/2851
import atexit
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "warning"}
SETTINGS = {"DISTOBS_ABORT_AFTER": "1"}


def wait_for(upload):
    while upload.poll() is None:
        print("waiting for the upload")
        time.sleep(2)


rank = toy.join()
model, optimizer = toy.ddp()
for batch in toy.batches(150):
    toy.train_step(model, optimizer, batch)
dist.barrier()
dist.destroy_process_group()
if rank == 0:
    torch.save(model.module.state_dict(), "final.pt")
    atexit.register(wait_for, subprocess.Popen([sys.executable, "-c", "import time; time.sleep(12)"]))
