"""The agent goes on while a file system hangs, and shows only the source that a rank really runs."""

import asyncio
import os
import threading
import time
from types import SimpleNamespace

import pytest

from distobs.host import runtime, source_text, storage, tls
from distobs.protocol import layout, records, slots
from distobs.protocol.requests import Details
from distobs.service.output.state_file import tidy
from support.simulated_node import node as node

SCRIPT = "for batch in loader:\n    if rank == 0:\n        dist.barrier()\n"


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "train.py").write_text(SCRIPT)
    return str(path)


@pytest.fixture
def hang():
    """`call` stands for a system call on a hung file system. On the event loop, it fails the test."""
    released, on_loop = threading.Event(), []

    def call(*_):
        if threading.current_thread() is threading.main_thread():
            on_loop.append(True)
        else:
            released.wait()

    yield SimpleNamespace(call=call, release=released.set)
    released.set()
    assert not on_loop


def issue_barrier(rank, *files):
    frames = [[file, 3, "<module>"] for file in files]
    call = {"op": "barrier", "channel": "0", "peer": None, "frames": frames, "via": "", "api": ""}
    rank.writer.event(time.monotonic(), 0, layout.OP_EVENT, rank.writer.describe(records.CALL, call), 0, 0, 0, 0, 1)
    return frames


async def barrier_frames(agent):
    ((_, detail),) = await agent.node.reply_to(Details(with_stacks=False), [0], 600)
    (call,) = detail.calls.values()
    return call.frames


def test_a_source_file_that_hangs_costs_only_its_own_text_and_only_while_it_hangs(node, script, hang, monkeypatch):
    read, shared = source_text._read, script.replace("train", "shared")
    os.link(script, shared)
    monkeypatch.setattr(source_text, "_read", lambda path: (path == shared and hang.call(), read(path))[1])
    monkeypatch.setattr(source_text, "STUCK_SECONDS", 0.05)

    async def watch():
        rank = node.rank(0)
        error = {"type": "OSError", "message": "", "frames": issue_barrier(rank, shared, script), "causes": []}
        rank.publish(slots.ENDING, {"at": time.monotonic(), "error": error | {"step": 1}})
        rank.end()
        agent = await node.agent()
        while not (frames := await barrier_frames(agent))[1].text:
            await asyncio.sleep(0.01)
        assert [(frame.line, frame.text, frame.loops) for frame in frames] == [
            (3, "", None),
            (3, "dist.barrier()", (1,)),
        ]
        hang.release()
        while not agent.node.ranks[0].ending().error.frames[0].text:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(watch(), 60))


def edit_later(path):
    """As `rsync` would, which leaves an old modification time."""
    later = time.monotonic() + 3 * source_text._CLOCK_TICKS_SECONDS
    while time.monotonic() < later:
        time.sleep(0.01)
    with open(path, "w") as file:
        file.write("x = 1\ny = 2\nz = 3\n")
    os.utime(path, (0, 0))


def test_a_file_that_was_edited_after_the_rank_started_says_nothing(node, script):
    async def watch():
        issue_barrier(node.rank(0), script)
        edit_later(script)
        return await barrier_frames(await node.agent())

    (frame,) = asyncio.run(watch())
    assert (frame.line, frame.text, frame.loops, frame.guard) == (3, "", None, "")


def test_a_script_is_read_before_it_can_be_edited_and_again_for_a_restarted_rank(node, script):
    async def watch():
        first = node.rank(0)
        issue_barrier(first, script)
        agent = await node.agent()
        while source_text._file(script).source is None:
            await asyncio.sleep(0.01)
        edit_later(script)
        (before,) = await barrier_frames(agent)
        first.end()
        issue_barrier(node.rank(0), script)
        agent.node.scan(patient=False)
        return before, *await barrier_frames(agent)

    before, after = asyncio.run(asyncio.wait_for(watch(), 60))
    assert (before.text, before.loops, before.guard) == ("dist.barrier()", (1,), "if rank == 0")
    assert (after.text, after.loops) == ("z = 3", ())


def test_a_folder_that_hangs_takes_few_threads_and_none_from_other_work(hang):
    calls = []

    async def work():
        for _ in range(40):
            with pytest.raises(asyncio.TimeoutError):
                await storage.call("/hung", lambda: (calls.append(1), hang.call()), 0.01)
        assert await storage.call("/healthy", lambda: 1, 60) == await asyncio.to_thread(lambda: 1)

    asyncio.run(work())
    assert len(calls) <= storage.MAX_STUCK_CALLS


def test_certificates_and_temporary_folders_that_hang_do_not_hold_the_agent(node, hang, monkeypatch):
    monkeypatch.setattr(tls, "client_context", hang.call)
    monkeypatch.setattr(runtime, "clear_annexes", hang.call)
    monkeypatch.setattr("distobs.service.uplink.CONNECT_SECONDS", 0.2)
    monkeypatch.setattr("distobs.service.output.state_file.TIDY_SECONDS", 0.01)

    async def watch():
        node.rank(1)
        agent = await node.agent(DISTOBS_AGGREGATOR="127.0.0.1:1", DISTOBS_TOKEN="t", DISTOBS_TLS_CA="/shared/ca.pem")
        while "/shared/ca.pem gives no answer" not in agent.follower.uplink.trouble:
            await asyncio.sleep(0.01)
        await tidy(hang.call)

    asyncio.run(asyncio.wait_for(watch(), 60))
