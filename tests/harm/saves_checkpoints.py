"""Saves in every way that is timed, and looks at the functions that do it."""

import inspect
import io
import pickle
import threading
import time

import torch
import torch.distributed.checkpoint as dcp
from tiny import model, step
from torch import save

for _ in range(4):
    step()
print(torch.save is torch.serialization.save is save, pickle.loads(pickle.dumps(torch.save)) is torch.save)
for function in (torch.save, dcp.save, dcp.async_save):
    print(function.__module__, function.__qualname__, list(inspect.signature(function).parameters))

buffer = io.BytesIO()
print(save(obj=model.state_dict(), f=buffer), b"distobs" in buffer.getvalue(), len(buffer.getvalue()))
dcp.save(model.state_dict(), checkpoint_id="at_once")
dcp.async_save(model.state_dict(), checkpoint_id="later").result()
loaded = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
dcp.load(loaded, checkpoint_id="later")
print(loaded)
for wrong in (lambda: torch.save(model, "nowhere/model.pt"), lambda: torch.save(model), lambda: dcp.save({}, 1, 2, 3)):
    try:
        wrong()
    except (RuntimeError, TypeError) as error:
        print(type(error).__name__, error)

graphs = []


@torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
def saving(inputs):
    doubled = inputs * 2
    torch.save(doubled, io.BytesIO())
    return doubled + 1


print(saving(torch.ones(1)), saving(torch.ones(1)), len(graphs))


class Finalized:
    """The probe samples this thread's stack, and must not keep its variables alive."""

    def __del__(self):
        finalized_on.add(threading.get_ident())


def briefly(depth):
    held = Finalized()
    return briefly(depth - 1) if depth else id(held)


finalized_on = set()
until = time.monotonic() + 1.2
while time.monotonic() < until:
    briefly(200)
print(finalized_on == {threading.get_ident()})
