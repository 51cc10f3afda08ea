"""Healthy: two students train, and in each step wait for a large frozen teacher that has a rank of its own."""

# Rewritten from https://github.com/NVIDIA-NeMo/Automodel/pull/2954
import time

import torch
import torch.distributed as dist
import toy
from torch import nn

EXPECT = {"at_most": "none"}

STEPS, TEACHER = 130, 2


class Deep(nn.Module):
    def forward(self, hidden):
        time.sleep(0.12)
        return hidden


rank = toy.join()
students = dist.new_group([0, 1])
if rank == TEACHER:
    teacher = toy.network(Deep(), nn.Linear(32, 32)).eval()
    for _ in range(STEPS):
        inputs = [torch.zeros(toy.BATCH, 16) for _ in range(3)]
        dist.gather(torch.zeros(toy.BATCH, 16), inputs, dst=TEACHER)
        with torch.no_grad():
            logits = teacher(torch.stack(inputs))
        dist.scatter(torch.zeros(toy.BATCH, 1), list(logits), src=TEACHER)
else:
    model = nn.parallel.DistributedDataParallel(toy.network(), process_group=students)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for inputs, _ in toy.batches(STEPS):
        logits = torch.zeros(toy.BATCH, 1)
        dist.gather(inputs, dst=TEACHER)
        dist.scatter(logits, src=TEACHER)
        toy.train_step(model, optimizer, (inputs, logits))
dist.barrier()
dist.destroy_process_group()
