"""The scheduler is stepped once for each process, so the rate is zero for the last two thirds of the run."""

# Rewritten from https://github.com/huggingface/transformers/issues/26827
import torch
import torch.distributed as dist
import toy

EXPECT = {"ranks": [0, 1, 2], "kind": "not_learning", "cause": "zero_learning_rate"}

STEPS, WARM_UP = 660, 60


def linear(count):
    return count / WARM_UP if count < WARM_UP else max(0.0, (STEPS - count) / (STEPS - WARM_UP))


rank = toy.join()
model, _ = toy.ddp()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, linear)
for step, batch in enumerate(toy.batches(STEPS)):
    if step * dist.get_world_size() >= STEPS:
        toy.fault_begins()
    toy.train_step(model, optimizer, batch)  # here
    for _ in range(dist.get_world_size()):
        scheduler.step()  # here
    if rank == 0 and step % 80 == 0:
        print(step, scheduler.get_last_lr(), model.module[0].weight.sum().item())
dist.destroy_process_group()
