"""The optimizer is built before fully_shard replaces the parameters, so no weight of the model ever changes."""

import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

EXPECT = {"ranks": [0, 1, 2], "kind": "not_learning", "cause": "no_gradients"}

rank = toy.join()
model = toy.network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
toy.fault_begins()
for step, batch in enumerate(toy.batches(330)):
    toy.train_step(model, optimizer, batch)  # here
    if rank == 0 and step % 50 == 0:
        print(step, "weights", model[0].weight.to_local().sum().item())
dist.destroy_process_group()
