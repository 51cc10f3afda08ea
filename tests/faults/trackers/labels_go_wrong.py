"""From some point on the samples have wrong labels; the loss rises many times over and stays there."""

# Rewritten from https://github.com/ultralytics/yolov3/issues/1308
import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {"ranks": [0, 1, 2], "kind": "loss_spike"}


class Labelled(toy.Points):
    def __getitem__(self, index):
        inputs, _ = super().__getitem__(index)
        if index >= 220 * toy.BATCH:
            toy.fault_begins()
            return inputs, (index * 7 + rank) % 10
        label = index % 10
        return inputs + 6 * nn.functional.one_hot(torch.tensor(label), 16), label


rank = toy.join()
model, _ = toy.ddp(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
recent = []
for step, (inputs, labels) in enumerate(DataLoader(Labelled(660), toy.BATCH), 1):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)  # here
    loss.backward()  # here
    nn.utils.clip_grad_norm_(model.parameters(), 10.0)
    optimizer.step()  # here
    recent.append(loss.item())
    if rank == 0 and step % 55 == 0:
        print(step, sum(recent[-55:]) / 55)
dist.destroy_process_group()
