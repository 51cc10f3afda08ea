"""A job that trains, compiles, is steered, hangs and crashes, each when the test lets it."""

import os
import time
from importlib.metadata import distributions

import torch
import torch.distributed as dist
import toy

import distobs
from distobs import dumper
from distobs.debug import DebugHandler, Route, fetch_all, start_debug_server
from support.steering import gate, reached


class Pings(DebugHandler):
    def routes(self):
        return [Route("/pings", self.show)]

    def nav_links(self):
        return []

    def show(self, request):
        addresses, replies = fetch_all("ping")
        return request.frontend.render_template("raw_resp.html", title="Pings", addrs=addresses, resps=replies)


def breaks(x):
    x = x.sin()
    print(end="")  # breaks here
    return x.cos()


def sized(x):
    return x * 2


def all_may_go_on(name):
    closed = torch.tensor(float(not os.path.exists(f"{name}.gate")))
    dist.all_reduce(closed)
    return closed.item() == 0


rank = toy.join()
start_debug_server(port=int(os.environ["DISTOBS_PORT"]), handlers=[Pings()])
model, optimizer = toy.ddp()
for batch in toy.batches(5):
    loss = toy.train_step(model, optimizer, batch)
    dumper.dump("weight", model.module[0].weight)
    dumper.step()
dumper.flush()
pair = dist.new_group([0, 1])
dist.reduce(torch.ones(6), 0, group=pair)
if rank:
    dist.recv(torch.ones(3), 0)
else:
    dist.send(torch.ones(3), 1)
torch.compile(breaks, backend="aot_eager")(torch.ones(4))
for size in (4, 8):
    torch.compile(sized, backend="eager")(torch.ones(size))
installed = [each.name for each in distributions()]
reached("trained", loss=loss.item(), torch=torch.__version__, installed=installed)

gate("steer")
while not all_may_go_on("hang"):
    toy.train_step(model, optimizer, batch)
    if distobs.knob("greeting", "none") == "hello":
        reached("greeted")
    time.sleep(0.02)

if rank == 1:
    gate("crash")  # hangs here
    raise ValueError("no such shard")
toy.train_step(model, optimizer, batch)
