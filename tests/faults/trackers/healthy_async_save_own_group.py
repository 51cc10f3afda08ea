"""Healthy: async_save's thread has a group of its own, where it waits 4 s for rank 1's disk while training goes on."""

# Rewritten from https://github.com/pytorch/torchtitan/pull/313
import time

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import toy

EXPECT = {"at_most": "none"}


class Writer(dcp.FileSystemWriter):
    def write_data(self, *arguments, **keywords):
        time.sleep(4.5 if rank == 1 else 0.5)
        return super().write_data(*arguments, **keywords)


rank = toy.join()
group = dist.new_group(backend="gloo")
model, optimizer = toy.ddp()
saving = None
for step, batch in enumerate(toy.batches(500), 1):
    toy.train_step(model, optimizer, batch)
    if step % 130 == 0:
        if saving:
            saving.result()
        saving = dcp.async_save(model.state_dict(), storage_writer=Writer(f"step-{step}"), process_group=group)
saving.result()
dist.destroy_process_group()
