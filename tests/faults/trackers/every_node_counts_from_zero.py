"""Two nodes of two processes (simulated) pass the local rank as the rank: 0 and 1 come twice, 2 and 3 never."""

# Rewritten from https://github.com/pytorch/pytorch/issues/23074
import os

import torch.distributed as dist
import toy

WORLD = 4
EXPECT = {"ranks": [2, 3], "kind": "rank_missing", "cause": "duplicate_rank"}

PER_NODE = 2
local_rank = int(os.environ["LOCAL_RANK"]) % PER_NODE
toy.fault_begins()
dist.init_process_group("gloo", rank=local_rank, world_size=int(os.environ["WORLD_SIZE"]))  # here
print("joined")
