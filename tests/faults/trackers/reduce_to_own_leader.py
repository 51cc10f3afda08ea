"""Each rank reduces the logged loss to its node's first rank, in the whole group; rank 2 is on another node."""

# Rewritten from https://github.com/pytorch/pytorch/issues/39706
import torch.distributed as dist
import toy

EXPECT = {"ranks": [2], "kind": "collective_mismatch", "cause": "root"}

PER_NODE = 2
rank = toy.join()
leader = rank - rank % PER_NODE
model, optimizer = toy.ddp()
for step, batch in enumerate(toy.batches(), 1):
    loss = toy.train_step(model, optimizer, batch)
    if step % 50 == 0:
        toy.fault_begins()
        dist.reduce(loss, dst=leader)  # here
    if step % 50 in (0, 1):
        print(rank, step, loss.item())
dist.destroy_process_group()
