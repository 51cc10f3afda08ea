"""A store that gives no answer, from the node's agent over the wire to the page."""

import asyncio
import socket
from types import SimpleNamespace

import msgspec
import pytest

from distobs.agent.node import Node
from distobs.protocol import wire
from distobs.service.uplink import Uplink
from distobs.web.pages.torch_sources.store import store


@pytest.mark.parametrize(("by_torchrun", "host"), [("True", "torchrun hosts"), ("False", "Rank 0 hosts")])
def test_it_is_an_error_that_any_release_can_read_and_the_page_names_its_host(tmp_path, by_torchrun, host):
    sent = []

    async def send(reply):
        sent.append(msgspec.msgpack.decode(msgspec.msgpack.encode(reply), type=wire.Upward))

    async def ask(request, ranks, timeout):
        await Uplink._answer(
            SimpleNamespace(_node=node, send=send), wire.Request(0, request.method, ranks, {}, timeout)
        )
        return SimpleNamespace(result=None, failures={0: wire.Answer.failure("error", sent[0].error)})

    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = str(silent.getsockname()[1])
        environ = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": by_torchrun}
        node = Node(tmp_path, lambda: None, print)
        node.ranks[0] = SimpleNamespace(
            identity={"confirmed": True, "store": f"127.0.0.1:{port}"},
            process=SimpleNamespace(environ=environ),
            secrets=[],
            lacks=lambda feature: None,
        )
        job = SimpleNamespace(fan_out=SimpleNamespace(ask=ask), snapshot=lambda: SimpleNamespace(ranks={}))
        result = asyncio.run(store(SimpleNamespace(job=job, ranks=[0], timeout=0.1)))
    assert f"the store at 127.0.0.1:{port} has not listed its keys" in sent[0].error
    assert result.shown["silence"].startswith("the store at")
    assert (host in result.shown["silence"], result.shown["silence"].count(" hosts ")) == (True, 1)
