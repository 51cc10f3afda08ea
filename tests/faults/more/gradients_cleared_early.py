"""The gradients are zeroed between backward and the step. AdamW's decay still moves the weights."""

import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [0, 1], "kind": "not_learning", "cause": "no_gradients", "says": "zero_grad"}
WORLD = 2

toy.join()
model, _ = toy.ddp()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for inputs, targets in toy.batches(250):
    toy.fault_begins()
    (model(inputs) - targets).square().mean().backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()  # here
dist.destroy_process_group()
