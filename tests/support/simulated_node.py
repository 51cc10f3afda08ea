"""A real agent in the test's process, over simulated ranks: files of our own making, for processes that sleep."""

import asyncio
import subprocess
import time
from types import SimpleNamespace

import pytest

from distobs import config
from distobs.host import runtime
from distobs.probe.shm.recorder import Recorder
from distobs.protocol import layout
from distobs.service.agent import Agent


@pytest.fixture
def node(tmp_path):
    """Its ranks have no store, so an agent finds no aggregator unless the test hands it one."""
    folder, processes, agents = tmp_path / "node-a", [], []
    folder.mkdir()

    def process():
        processes.append(subprocess.Popen(["sleep", "600"]))
        return processes[-1]

    def rank(number, own=None, world_size=2):
        own = own or process()
        key, writer = runtime.process_key(own.pid), Recorder()
        writer.cells[layout.HEARTBEAT] = time.monotonic()
        identity = {"rank": number, "world_size": world_size, "local_rank": 0, "all_local": False, "confirmed": True}
        identity |= {"lone": False, "process": key, "launcher": launcher, "parent": "", "restart": "", "run_socket": ""}
        identity |= {"store": "", "job": None, "job_key": ""}
        writer.attach(folder / f"{key}-0{layout.RANK_SUFFIX}", identity | {"started_at": time.monotonic()})
        crash = (folder / f"{key}-0.crash").write_text
        return SimpleNamespace(
            writer=writer, end=lambda: (own.kill(), own.wait()), publish=writer.publish, cells=writer.cells, crash=crash
        )

    async def agent(**variables):
        agents.append(new := Agent(config.load({"DISTOBS_DIR": str(tmp_path / "out")} | variables), folder))
        new.console.say, new.pauses.is_catching_up = said.extend, lambda: False
        await new.report()
        return new

    launcher, said = runtime.process_key(process().pid), []
    yield SimpleNamespace(process=process, rank=rank, agent=agent, said=said)
    for each in agents:
        asyncio.run(each.console.let_go())
        for left in each.node.processes:
            left.process.close()
    for each in processes:
        each.kill()
        each.wait()
