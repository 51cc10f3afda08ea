"""Healthy: rank 0 trains without a pause, while rank 1 waits for its weights. It must not be aborted."""

import torch
import torch.distributed as dist
import toy

WORLD = 2
EXPECT = {"at_most": "warning"}
SETTINGS = {"DISTOBS_HANG_AFTER": "8", "DISTOBS_ABORT_AFTER": "1"}

rank = toy.join()
model = toy.network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if rank == 0:
    for batch in toy.batches(400):
        toy.train_step(model, optimizer, batch)
dist.broadcast(model[0].weight.data, 0)
dist.destroy_process_group()
