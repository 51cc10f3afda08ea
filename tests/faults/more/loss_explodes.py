"""A resume sets a rate that is far too high; the loss rises a thousandfold and stays there, finite."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [0, 1, 2], "kind": "loss_spike"}

rank = toy.join()
model, _ = toy.ddp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step, batch in enumerate(toy.batches(420)):
    if step == 150:
        toy.fault_begins()
        optimizer.param_groups[0]["lr"] = 30.0
    loss = toy.train_step(model, optimizer, batch)  # here
    if rank == 0 and step % 40 == 25:
        print(step, loss.item())
dist.destroy_process_group()
