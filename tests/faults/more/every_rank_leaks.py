"""Both ranks keep 24 MB of predictions every tenth step, epoch after epoch, and no rank stands out."""

import torch
import toy

EXPECT = {"ranks": [0, 1], "kind": "memory_growth"}
WORLD = 2

toy.join()
model, optimizer = toy.ddp()
predictions = []
toy.fault_begins()
for epoch in range(24):
    for step, batch in enumerate(toy.batches(40)):
        toy.train_step(model, optimizer, batch)
        if step % 10 == 9:
            predictions.append(torch.ones(6 * 2**20))
