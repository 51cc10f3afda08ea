"""Trains with a sampler that counts its uses, with gradients of zero, and with clipping, compiled and not."""

import collections
import inspect
import pickle
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, DistributedSampler

ran = collections.Counter()
warnings.showwarning = lambda message, *_: print(str(message)[:60])


class Watchful(DistributedSampler):
    def __getattribute__(self, name):
        ran[f"sampler {name}"] += 1
        return super().__getattribute__(name)

    def __eq__(self, other):
        ran["sampler compared"] += 1
        return self is other

    def __len__(self):
        ran["sampler length"] += 1
        return super().__len__()


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        ran[f"function {function.__name__}"] += 1
        return function(*args, **(kwargs or {}))


def clip(model):
    return clip_grad_norm_(model.parameters(), 0.5) + get_total_norm([each.grad for each in model.parameters()])


def train(clip=clip, weight=1.0):
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    rows = torch.randn(24, 8)
    loader = DataLoader(rows, 4, sampler=Watchful(rows))
    for _ in range(3):
        for batch in loader:
            optimizer.zero_grad()
            (weight * model(batch).square().mean() + 1).backward()
            norm = clip(model)
            optimizer.step()
    print(norm.item(), [(each.sum().item(), each._version, each.grad._version) for each in model.parameters()])


torch.manual_seed(0)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with Functions():
    train(weight=0.0)
train()
train(torch.compile(clip, backend="eager"))
print({name: dict(counters[name]) for name in ("stats", "frames")}, sum(counters["graph_break"].values()))
print(inspect.signature(get_total_norm), b"distobs" in pickle.dumps((clip_grad_norm_, get_total_norm)))
print(sorted(ran.items()), torch.rand(1).item())
dist.destroy_process_group()
