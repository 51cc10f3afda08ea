"""The socket that agents connect to."""

from __future__ import annotations

import asyncio

import aiohttp
import msgspec
from aiohttp import web

from distobs.aggregator.cluster.links import RemoteLink
from distobs.aggregator.cluster.roster import NodeRefusedError
from distobs.host.log import log
from distobs.protocol.wire import LINK_ROUTE, MAX_MESSAGE_BYTES, Delta, Digest, Refusal, Upward
from distobs.web.access import Level
from distobs.web.context import CONTEXT
from distobs.web.endpoint import Endpoint

_UPWARD: msgspec.msgpack.Decoder[Upward] = msgspec.msgpack.Decoder(Upward)


async def link(request: web.Request) -> web.WebSocketResponse:
    context = request.app[CONTEXT]
    socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False, receive_timeout=60, timeout=1)
    await socket.prepare(request)
    node = RemoteLink(socket, request.remote or "unknown")
    name = ""
    welcomed = None
    try:
        async for frame in socket:
            if frame.type is not aiohttp.WSMsgType.BINARY:
                break
            message = _UPWARD.decode(frame.data)
            if isinstance(message, Delta):
                if node.closed or not context.job.roster.accept_delta(name, message, node):
                    break  # it connects again, and begins with a whole digest
            elif isinstance(message, Digest):
                name = message.node
                welcome = context.admit(message, node)
                if welcome != welcomed:
                    welcomed = welcome
                    await node.send(welcome)
            else:
                node.deliver(message)
            del frame, message  # else each link holds its last reply until the next message
    except (NodeRefusedError, msgspec.DecodeError) as error:
        log.info("the node at %s is refused", node.address, exc_info=error)
        await node.send(Refusal(str(error)))
    except asyncio.TimeoutError:
        log.info("the node at %s has fallen silent", node.address)
    finally:
        node.close()
    return socket


ROUTES = [Endpoint(LINK_ROUTE, link, Level.LINK, quota="links", traced=False)]
