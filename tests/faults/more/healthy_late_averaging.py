"""Healthy: local SGD under DDP's no_sync(), with the weights averaged every 300 steps. It must not be aborted."""

import torch.distributed as dist
import toy

WORLD = 2
EXPECT = {"at_most": "warning"}
SETTINGS = {"DISTOBS_ABORT_AFTER": "2"}

toy.join()
model, optimizer = toy.ddp()
for step, batch in enumerate(toy.batches(330), 1):
    with model.no_sync():
        toy.train_step(model, optimizer, batch)
    if step % 300 == 0:
        for weight in model.parameters():
            dist.all_reduce(weight.data.div_(2))
dist.destroy_process_group()
