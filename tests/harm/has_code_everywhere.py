"""Every object that a watcher might look at runs code when it is looked at. Prints how often each piece ran."""

import collections
import contextlib
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

ran = collections.Counter()


def counting(kind, *names):
    """A subclass whose methods and attributes of those names count their uses."""

    def member(name):
        def use(self):
            ran[f"{kind.__name__}.{name}"] += 1
            return getattr(super(made, self), name)

        return property(use)

    made = type(f"Counting{kind.__name__}", (kind,), {name: member(name) for name in names})
    return made


class Augmented(Mapping):
    def __getitem__(self, key):
        return torch.randn(2, 4)

    def __iter__(self):
        return iter(["image"])

    def __len__(self):
        return 1


class Sampler:
    @property
    def batch_size(self):
        ran["batch_size"] += 1
        return 2

    def __iter__(self):
        return iter([[0, 1], [2, 3]])


class Proxy:
    def __getattribute__(self, name):
        ran[f"proxy {name}"] += 1
        return object.__getattribute__(self, name)


class Traced(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        ran[f"subclass {function.__name__}"] += 1
        return super().__torch_function__(function, kinds, args, kwargs)


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        ran[f"function {function.__name__}"] += 1
        return function(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        ran[f"operator {operator}"] += 1
        return operator(*args, **(kwargs or {}))


class Refusal(Exception):
    def __str__(self):
        ran["error text"] += 1
        return "refused"

    def __bool__(self):
        ran["error truth"] += 1
        return True


class Net(counting(nn.Module, "children", "parameters", "named_parameters", "named_modules")):
    def __init__(self, weight=nn.Parameter):
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.scale = weight(torch.ones(1))
        self.modules = [self.layer]

    def forward(self, *extras, inputs):
        if inputs is None:
            raise ValueError(Proxy()) from Refusal()
        return self.layer(inputs) * self.scale


class Descent(torch.optim.SGD):
    def __getattribute__(self, name):
        ran[f"optimizer {name}"] += not name.startswith("_")
        return super().__getattribute__(name)


def train(model, batches=((),) * 4, rate=0.1, scaler=None):
    optimizer = Descent(model.parameters(), lr=rate, foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch, inputs=torch.randn(2, 4)).sum()
        (scaler.scale(loss) if scaler else loss).backward()
        dist.all_reduce(loss.detach())
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
    return [parameter.sum().item() for parameter in model.parameters()]


torch.manual_seed(0)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

# The first steps are the ones that a watcher samples, so the modes come first.
with Functions():
    print(train(Net(), rate=torch.tensor(0.1), scaler=torch.amp.GradScaler("cpu")))
with torch.profiler.profile() as profile:
    print(train(Net(), [()] * 40))
print(sorted((event.key, event.count) for event in profile.key_averages() if event.key.startswith("aten::")))
with Operators():
    print(train(Net(), [()] * 40))

lazy = [
    Augmented(),
    counting(list, "__iter__", "__len__")([torch.ones(2, 4)]),
    counting(dict, "values", "items", "__iter__")(image=torch.ones(2, 4)),
    counting(collections.UserDict, "values", "__getitem__", "__iter__")(image=torch.ones(2, 4)),
    Proxy(),
]
print(train(Net(), lazy))
for batch in lazy:
    print(train(Net(), DataLoader(range(4), batch_sampler=Sampler(), collate_fn=lambda _, batch=batch: batch)))
print(train(Net(lambda values: nn.Parameter(values.as_subclass(Traced))), [()] * 70))
print(train(Net(counting(nn.Parameter, "shape", "numel", "element_size", "is_cuda")), [()] * 140))
print(train(nn.parallel.DistributedDataParallel(nn.ModuleDict({"net": Net()})).module["net"]))

with contextlib.suppress(ValueError):
    Net()(inputs=None)
try:
    raise Refusal
except Refusal:
    dist.barrier()
print(sorted(ran.items()), torch.rand(1).item())
dist.destroy_process_group()
