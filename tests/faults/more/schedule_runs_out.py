"""A linear schedule is stepped once for each rank in every step, so its rate is 0 after a third of the run."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [0, 1, 2], "kind": "not_learning", "cause": "zero_learning_rate", "says": "schedule's length"}

toy.join()
model, optimizer = toy.ddp()
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=360)
for batch in toy.batches(360):
    toy.train_step(model, optimizer, batch)  # here
    for _ in range(dist.get_world_size()):
        scheduler.step()
    if scheduler.get_last_lr() == [0]:
        toy.fault_begins()
dist.destroy_process_group()
