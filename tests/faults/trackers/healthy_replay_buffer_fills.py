"""Healthy: each rank's replay buffer grows by 130 MB in about 23 s, and then overwrites its oldest episodes."""

# Rewritten from https://github.com/facebookresearch/hanabi_SAD/issues/14
import random
import resource
import time

import torch
import torch.distributed as dist
import toy

WORLD = 2
EXPECT = {"at_most": "none"}

rank = toy.join()
model, optimizer = toy.ddp()
torch.manual_seed(1 + rank)
random.seed(rank)
replay, capacity = [], 500
for step in range(700):
    time.sleep(0.04)
    if len(replay) < capacity:
        replay.append(torch.empty(4096, 16))
    replay[step % capacity].normal_()
    states = torch.stack([random.choice(replay)[random.randrange(4096)] for _ in range(toy.BATCH)])
    toy.train_step(model, optimizer, (states, states.sum(1, keepdim=True)))
    if rank == 0 and step % 100 == 99:
        print(step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, "MB")
dist.destroy_process_group()
