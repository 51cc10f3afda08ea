"""Trains in several ways, and prints all that watching could change: the weights, and what Dynamo has compiled."""

import hashlib
import threading

import torch
import torch.distributed as dist
import toy
from torch._dynamo.utils import counters
from torch.distributed import _functional_collectives
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Breaks(torch.nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        dist.all_reduce(torch.ones(1))
        return x * 2


def train(name, model, optimizer):
    for batch in toy.batches(3):
        toy.train_step(model, optimizer, batch)
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    digest = hashlib.sha256(repr([each.tolist() for each in weights]).encode()).hexdigest()
    said.append(f"{name} {digest} frames {dict(counters['frames'])} graphs {counters['stats']['unique_graphs']}")


said = []
rank = toy.join()
train("ddp", *toy.ddp())
model, optimizer = toy.ddp(toy.network(Breaks()))
train("compiled", torch.compile(model, backend="aot_eager"), optimizer)
model = toy.network()
train("one graph", torch.compile(model, backend="aot_eager", fullgraph=True), torch.optim.Adam(model.parameters()))
model = toy.network()
parallelize_module(model, dist.init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
train("tensor parallel", model, torch.optim.AdamW(model.parameters()))
total = _functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
said.append(f"total {total.item()} threads {len(threading.enumerate())} random {torch.rand(1).item()}")
if rank == 0:
    print(*(f"said: {line}" for line in said), sep="\n")
dist.barrier()
dist.destroy_process_group()
