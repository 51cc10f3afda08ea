"""Healthy: a tensor-parallel server. Rank 0 waits for requests, twice for 8 s, and the workers wait in its broadcast."""

import queue
import threading
import time

import torch
import torch.distributed as dist
import toy

EXPECT = {"at_most": "none"}
SETTINGS = {"DISTOBS_HANG_AFTER": "5", "DISTOBS_ABORT_AFTER": "1"}


def clients():
    for pause in [0.1] * 40 + [8] + [0.1] * 20 + [8] + [0.1] * 10:
        time.sleep(pause)
        requests.put(torch.rand(1, 16))
    requests.put(-torch.ones(1, 16))


rank = toy.join()
model, requests = toy.network().eval(), queue.Queue()
if rank == 0:
    threading.Thread(target=clients).start()
while True:
    request = requests.get() if rank == 0 else torch.zeros(1, 16)
    dist.broadcast(request, 0)
    if request.min() < 0:
        break
    with torch.inference_mode():
        dist.all_reduce(model(request))
dist.destroy_process_group()
