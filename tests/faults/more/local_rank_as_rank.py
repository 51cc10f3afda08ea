"""The script takes its rank modulo the number of devices, so two processes are rank 0 and none is rank 2."""

import os

import torch.distributed as dist
import toy

EXPECT = {"ranks": [2], "kind": "rank_missing", "cause": "duplicate_rank"}

toy.fault_begins()
dist.init_process_group("gloo", rank=int(os.environ["RANK"]) % 2, world_size=3)  # here
