"""All ranks move to another port than torchrun's, where no rank hosts a store."""

import os
import socket

import torch.distributed as dist
import toy

EXPECT = {"ranks": [0, 1], "kind": "job_stalled", "cause": "rendezvous", "says": "torchrun"}
WORLD = 2

agreed = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
reserved = socket.socket()
reserved.bind(("127.0.0.1", 0))
os.environ["MASTER_PORT"] = agreed.compare_set("port", "", str(reserved.getsockname()[1])).decode()
toy.fault_begins()
dist.init_process_group("gloo")  # here
