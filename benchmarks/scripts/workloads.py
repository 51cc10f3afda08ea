"""A small transformer under DDP or FSDP2, or a loop of tiny collectives: workloads.py PIPE KIND."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

kind = sys.argv[2]
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True) for _ in range(4)]
model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 1000))
if kind == "fsdp":
    for part in (*layers, model):
        fully_shard(part)
elif kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
tokens = torch.randint(1000, (40_000, 65), generator=torch.Generator().manual_seed(dist.get_rank()))
batches = iter(torch.utils.data.DataLoader(tokens, batch_size=8))
tiny = torch.zeros(1)


def step():
    tokens = next(batches)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())


def collective():
    dist.all_reduce(tiny)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


with open(f"{sys.argv[1]}{dist.get_rank()}") as turns:
    for turn in turns:
        name, count = turn.split()
        times = [seconds(collective if kind == "tiny" else step) for _ in range(int(count))]
        if dist.get_rank() == 0:  # the median, as the machine is shared
            Path(f"round{name}").write_text(json.dumps({"seconds": statistics.median(times)}))
