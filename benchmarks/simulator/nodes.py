"""A process that plays some nodes. Node, Rank and Uplink are the product's; files, /proc and py-spy are made up.

It takes one JSON command on each line of its input, and answers each with one line.
"""

import asyncio
import gc
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web
from msgspec.structs import replace

from distobs import config
from distobs.agent.node import Node
from distobs.agent.rank import rank as rank_module
from distobs.aggregator.cluster import process_limits
from distobs.host.py_spy import SpyFrame, SpyThread
from distobs.protocol import layout
from distobs.protocol.requests import CallHandler, Metrics, States, TakeStacks
from distobs.protocol.wire import Answer
from distobs.service.uplink import Uplink
from simulator import training
from simulator.training import FRAMES, PER_NODE, SCRIPT, Grid, Progress

NO_SUCH_PID = 1 << 23  # above the kernel's highest
SLICES = 20  # of a second, over which the nodes' reports are spread
TORCH = "/opt/venv/lib/python3.12/site-packages/torch"
SETUP = {"python": "3.12.3", "torch": "2.13.0", "default dtype": "float32", "deterministic algorithms": "False"}
SETUP |= {"float32 matmul precision": "high", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_NVLS_ENABLE": "0"}
COUNTER = {"total_calls": 1000, "total_time_us": 5e6, "active_count": 0}
WAIT_COUNTERS = json.dumps({f"pytorch.wait_counter.{name}": COUNTER for name in "abcdefghijklmnopqrst"}).encode()
LAYERS = [(f"{TORCH}/nn/modules/module.py", 1780 + depth % 2, "_call_impl") for depth in range(20)]
IDLE = [("/usr/lib/python3.12/threading.py", 355 + depth, "wait") for depth in range(5)]


class File:
    def __init__(self, grid, rank, progress):
        self.progress, self.cells, self._groups = progress, progress.cells, grid.groups(rank)
        self._table = training.table(grid, rank)
        model = {"signature": f"{progress.stage:08x}", "replica_group": self._groups["data"][0]}
        identity = {"rank": rank, "world_size": grid.world_size, "local_rank": rank % PER_NODE, "setup": SETUP}
        identity |= {"process": NO_SUCH_PID + rank, "started_at": progress.began, "confirmed": True}
        identity |= {"restart": ""}
        self._slots = {"identity": identity | {"job_key": "simulated", "model": model | {"frames": FRAMES["update"]}}}
        workload = {"replicas": grid.per_stage // PER_NODE, "context": 1, "sums_losses": False, "precision": "16-bit"}
        self._slots["workload"] = workload | {"has_attention": True, "has_frozen": False, "peak_flops": 989e12}
        self.mark()

    def mark(self):
        self._slots["marks"] = self.progress.marks(self._groups)

    def slot(self, slot):
        return self._slots.get(slot.name)

    def unchecked_slot(self, name):
        return self._slots.get(name)

    def records(self, kind):
        return self._table.get(kind.name, {})

    def events(self):
        return self.progress.events()

    def steps(self):
        return iter(())


class RankProcess(SimpleNamespace):
    def __init__(self, pid):
        super().__init__(pid=pid, folder="/", started_at=time.monotonic(), environ={}, command=["python", SCRIPT])

    @property
    def key(self):
        return str(self.pid)

    def is_alive(self):
        return True

    def state(self):
        return "S"

    def python_children(self):
        return []

    def children(self):
        return []

    def thread_cpu_seconds(self, thread):
        return None

    def thread_in_io(self, thread):
        return False

    def file_in_use(self, thread):
        return ""

    def shared_memory_free(self):
        return None

    def figures(self):
        return {"cpu_seconds_total": time.monotonic(), "threads": 40, "open_fds": 120}


class HandlerClient:
    def __init__(self, socket):
        pass

    async def call(self, name, *_):
        return Answer(200, WAIT_COUNTERS) if name == "wait_counter_values" else Answer.failure("absent", "simulated")


class SimulatedNode(Node):
    # Nodes of one stage would render the same but for their ranks' numbers, and one machine cannot afford that.
    rendered = {}  # noqa: RUF012
    turn = asyncio.Semaphore(4)  # real nodes do not hold up each other's reports

    def __init__(self, grid, number, progress, settings):
        super().__init__(Path(f"/nonexistent/node-{number}"), lambda: None, print)
        self.host = self._collectors._host = f"gpu-{number:05}"
        self.generation, self.run_id, self.stage, self._spy = "simulated", "simulated", progress.stage, self
        self.silent, self.uplink, self._digest, self._answers = False, None, None, {}
        for rank in range(number * PER_NODE, (number + 1) * PER_NODE):
            rank_module.RankFile = lambda path, rank=rank: File(grid, rank, progress)
            self.ranks[rank] = rank_module.Rank(self.folder / f"{rank}{layout.RANK_SUFFIX}")
            self.ranks[rank].pace, self.ranks[rank].rss = progress.pace, (10 << 30) + rank
        self._settings = settings

    def connect(self):
        self.uplink = Uplink(self, self._settings, lambda: self.digest(None), lambda _: None, lambda _: None)

    async def report(self):
        """A digest that the uplink is going to drop is not worth making."""
        if self._digest is None or self.uplink.delta_encoder.is_due(self._digest.world_size):
            self._digest = self.digest(None)
        await self.uplink.send(self._digest)

    def scan(self, patient=True):
        """No rank comes or goes."""

    async def threads(self, pid, timeout):
        """In place of py-spy."""
        own, main = FRAMES[self.ranks[pid - NO_SUCH_PID].file.progress.function]
        return [
            SpyThread(pid, [SpyFrame(*frame) for frame in frames], name, os_thread_id=0)
            for name, frames in (("MainThread", [own, *LAYERS, main]), ("pin_memory", IDLE), ("Feeder", IDLE))
        ]

    async def reply_to(self, request, numbers, timeout):
        if self.silent:
            await asyncio.Event().wait()
        moving = all(not rank.file.progress.issued for rank in self.ranks.values())
        if not isinstance(request, Metrics | TakeStacks) or len(numbers) < PER_NODE or not moving:
            async with self.turn:
                await asyncio.sleep(0)
                if isinstance(request, States):
                    for number in numbers:
                        self.ranks[number].file.mark()  # only now, since deltas carry none
                return await super().reply_to(request, numbers, timeout)
        key = (self.stage, request)
        if key not in self.rendered:
            self.rendered[key] = (self, asyncio.create_task(super().reply_to(request, numbers, timeout)))
        if key not in self._answers:
            first, rendering = self.rendered[key]
            result = await rendering
            if isinstance(request, TakeStacks):
                self._answers[key] = [(numbers, found) for _, found in result]
            else:
                self._answers[key] = [replace(piece, samples=self._as_own(piece.samples, first)) for piece in result]
        return self._answers[key]

    def _as_own(self, samples, other):
        for theirs, own in zip(other.ranks, self.ranks, strict=True):
            samples = samples.replace(b'rank="%d",run' % theirs, b'rank="%d",run' % own)
        return samples.replace(other.host.encode(), self.host.encode())


class Nodes:
    def __init__(self, world_size, numbers, began):
        self.grid, self.began, self.last_step = Grid(world_size), began, None
        self.stages = [Progress(stage, began) for stage in range(training.STAGES)]
        self._advance()
        settings = config.load(os.environ)
        os.environ.clear()  # each rank would search it for secrets
        self.nodes = {
            number: SimulatedNode(self.grid, number, self.stages[self.grid.stage(number * PER_NODE)], settings)
            for number in numbers
        }

    def _advance(self):
        for progress in self.stages:
            progress.run_until(min(int(time.monotonic() - self.began), self.last_step or sys.maxsize))

    async def report(self):
        """Once a second for each node, as the agent's own loop does."""
        nodes, done = list(self.nodes.values()), 0
        while True:
            self._advance()
            now = int(time.monotonic() * SLICES)
            due = [node for turn in range(max(done, now - SLICES), now) for node in nodes[turn % SLICES :: SLICES]]
            await asyncio.gather(
                *(node.report() for node in due if not node.silent and node.uplink and node.uplink.url)
            )
            done = now
            await asyncio.sleep(1 / SLICES)

    async def connect(self):
        for node in self.nodes.values():
            node.connect()
            await asyncio.sleep(0.001)

    async def prepare(self):
        for node in self.nodes.values():
            await node.reply_to(Metrics(openmetrics=False, node=True), list(node.ranks), 5)
            await asyncio.sleep(0)

    async def silence(self, every):
        """Their sockets stay open, as when a machine loses power."""
        for number, node in self.nodes.items():
            node.silent = bool(every) and number % every == every - 1

    async def stall(self, step, culprit, on_device, hangs):
        self.last_step, stopped = step, {}
        await asyncio.sleep(self.began + step - time.monotonic())
        for rank in (rank for node in self.nodes.values() for rank in node.ranks.values()):
            number = rank.number
            stage, *place = key = (self.grid.stage(number), self.grid.blocked_at(number, culprit), number == culprit)
            if key not in stopped:
                stopped[key] = Progress(stage, self.began)
                stopped[key].run_until(step)
                stopped[key].stop(place[0], on_device, hangs if number == culprit else None)
            rank.file.progress, rank.cells = stopped[key], stopped[key].cells

    async def listen(self):
        """A port for each rank, which answers as torch's worker server does. Returns the ports."""
        ports = []
        for node in self.nodes.values():
            answers = await node.reply_to(CallHandler("dump_traceback"), list(node.ranks), 60)
            for answer in answers.values():

                async def reply(request, body=answer.body):
                    return web.Response(body=body, content_type="text/plain")

                runner = web.ServerRunner(web.Server(reply))
                await runner.setup()
                await web.TCPSite(runner, "127.0.0.1", 0).start()
                ports.append(runner.addresses[0][1])
        return ports


async def main(world_size, place, processes, began):
    rank_module.RankProcess, rank_module.HandlerClient = RankProcess, HandlerClient
    process_limits.raise_descriptor_limit()
    gc.disable()
    nodes = Nodes(world_size, range(place, world_size // PER_NODE, processes), began)
    gc.freeze()
    gc.enable()
    process_limits.collect_seldom()
    reporting = asyncio.create_task(nodes.report())
    while line := await asyncio.to_thread(sys.stdin.readline):
        command, arguments = json.loads(line)
        print(json.dumps(await getattr(nodes, command)(*arguments)), flush=True)
        assert not reporting.done(), reporting.exception()
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*json.loads(sys.argv[1])))
