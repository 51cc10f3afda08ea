"""Under FSDP2, rank 0 alone computes the whole gradient norm for its log, which is a hidden all-reduce."""

import torch
import toy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

EXPECT = {"ranks": [0], "kind": "collective_mismatch", "cause": "extra_collective", "never_says": "DDP|model.module"}

rank = toy.join()
model = fully_shard(toy.network(), mesh=init_device_mesh("cpu", (3,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, (inputs, targets) in enumerate(toy.batches(), 1):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), targets).backward()
    if step % 40 == 0 and rank == 0:
        toy.fault_begins()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()  # here
        print("norm", norm.item())
    optimizer.step()
