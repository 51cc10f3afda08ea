"""async_save's thread and the training thread use one group; rank 1's thread starts late, so their orders differ."""

import time

import torch.distributed.checkpoint as dcp
import toy

EXPECT = {"ranks": [1], "kind": "collective_mismatch", "cause": "two_threads"}


class Writer(dcp.FileSystemWriter):
    def set_up_storage_writer(self, *arguments, **keywords):
        time.sleep(0.5 if rank == 1 else 0)
        super().set_up_storage_writer(*arguments, **keywords)


rank = toy.join()
model, optimizer = toy.ddp()
for step, batch in enumerate(toy.batches(), 1):
    toy.train_step(model, optimizer, batch)
    if step == 40:
        toy.fault_begins()
        saving = dcp.async_save(model.state_dict(), storage_writer=Writer("saved"))  # here
        time.sleep(0.2)
    if step == 60:
        print("trained on")
