"""Ray, Dask and submitit pickle a script's own classes and functions by value. Needs cloudpickle."""

import subprocess
import sys
from sys import exit

import cloudpickle
import torch
from tiny import model


class Lion(torch.optim.Optimizer):
    def step(self, closure=None):
        return "stepped"


class Net(torch.nn.Sequential):
    def leave(self):
        exit(5)


optimizer, net = Lion(model.parameters(), {"lr": 0.1}), Net(model)
net(torch.ones(2, 4))
optimizer.step()
shipped = cloudpickle.dumps((optimizer, net))
print("mentions distobs:", b"distobs." in shipped)
load = "import pickle, sys; optimizer, net = pickle.load(sys.stdin.buffer); print(optimizer.step()); net.leave()"
elsewhere = subprocess.run([sys.executable, "-E", "-c", load], input=shipped, capture_output=True)
print(elsewhere.returncode, elsewhere.stdout)
