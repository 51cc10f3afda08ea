"""An agent's connection to the aggregator."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
import time
from collections.abc import Callable, Iterator

import aiohttp
import msgspec

from distobs.agent import tcp_store
from distobs.agent.node import Node
from distobs.config import SettingError, Settings
from distobs.export import request_spans
from distobs.host import storage, tasks, tls
from distobs.host.log import log, tolerating
from distobs.model.masking.secrets import mask_text
from distobs.model.scale import policy_for
from distobs.model.snapshot import LostNode
from distobs.protocol.deltas import DeltaEncoder
from distobs.protocol.requests import read_request
from distobs.protocol.wire import LINK_ROUTE, Digest, Downward, Notice, Refusal, Reply, Request, Verdict, Welcome
from distobs.service import discovery

CONNECT_SECONDS = 3.0
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 2.0
SILENCE_SECONDS = 6.0
LOST_SECONDS = 5.0
NEVER_FOUND_SECONDS = 60.0
_DOWNWARD: msgspec.msgpack.Decoder[Downward] = msgspec.msgpack.Decoder(Downward)


class _OwnError(Exception):
    """Carries its argument, a fault of this agent, past the handlers that would take it for one of the connection."""


@contextlib.contextmanager
def _own_work() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _OwnError(error) from None


class Uplink:
    """Finds the aggregator, keeps one socket to it and answers its requests, in a task on the event loop."""

    def __init__(
        self,
        node: Node,
        settings: Settings,
        digest: Callable[[], Digest],
        on_welcome: Callable[[Welcome], None],
        on_notice: Callable[[Notice | Verdict], None],
    ) -> None:
        self._node = node
        self._settings = settings
        self._digest = digest
        self._on_welcome = on_welcome
        self._on_notice = on_notice
        self.url: str | None = None  # set while connected
        self.welcome: Welcome | None = None
        self.trouble = "it has not published its address"
        self.connected_at = time.monotonic()  # when it last was
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self.delta_encoder = DeltaEncoder()
        self._trusted: ssl.SSLContext | None = None
        self._pause = FIRST_PAUSE_SECONDS
        self._is_at_fault = False  # then the aggregator may be perfectly well
        self._task = tasks.spawn(self._keep_connected())

    @property
    def is_orphan(self) -> bool:
        """It has lost the aggregator, or never found one, so its agent must judge and save what it can by itself."""
        patience = LOST_SECONDS if self.welcome else NEVER_FOUND_SECONDS
        return self.url is None and time.monotonic() - self.connected_at >= patience

    def lost_node(self) -> LostNode | None:
        """The aggregator's, if that is out of reach and had ranks."""
        if self.url is not None or self.welcome is None or not self.welcome.ranks or self._is_at_fault:
            return None
        return LostNode(self.welcome.host, self.welcome.ranks, max(LOST_SECONDS, time.monotonic() - self.connected_at))

    def close(self) -> None:
        self._task.cancel()

    async def send(self, whole: Digest | Reply) -> None:
        message = self.delta_encoder.shorten(whole) if isinstance(whole, Digest) else whole
        if self._socket is not None and message is not None:
            with tolerating("a message cannot be sent", OSError, aiohttp.ClientError, asyncio.TimeoutError):
                await asyncio.wait_for(self._socket.send_bytes(msgspec.msgpack.encode(message)), SILENCE_SECONDS)

    async def _keep_connected(self) -> None:
        """The key may be one of an earlier attempt, so it is read again until an aggregator accepts us."""
        while True:
            try:
                await self._find_and_talk()
                self._is_at_fault = False
            except Exception as error:
                tasks.report_internal_error(error.args[0] if isinstance(error, _OwnError) else error)
                self._is_at_fault = True
                self.trouble = "this node's agent has an internal error"
            await asyncio.sleep(self._pause)
            self._pause = min(1.5 * self._pause, LONGEST_PAUSE_SECONDS)

    async def _find_and_talk(self) -> None:
        try:
            finding = discovery.find(self._node.fact("store") or "", self._settings)
            urls, token = await asyncio.wait_for(finding, CONNECT_SECONDS)
        except (tcp_store.StoreError, asyncio.TimeoutError, ValueError, KeyError, TypeError) as error:
            log.info("the aggregator cannot be found", exc_info=error)
            self.trouble = str(error) or "the store does not answer"
            return
        for url in urls:
            try:
                await self._talk(url, token)
            except (SettingError, aiohttp.ClientSSLError) as error:
                log.info("TLS with %s has failed", url, exc_info=error)
                self.trouble = f"TLS with {url} failed: {getattr(error, 'certificate_error', error)}"
            except (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError, msgspec.DecodeError) as error:
                log.info("the connection to %s has failed", url, exc_info=error)
                refused = isinstance(error, aiohttp.WSServerHandshakeError) and error.status == 401
                self.trouble = f"{url} {'refused the token' if refused else 'does not answer'}"
            finally:
                if self.url is not None:
                    self._pause = FIRST_PAUSE_SECONDS
                self._socket = None
                self.url = None

    async def _trust(self) -> ssl.SSLContext | bool:
        """Read anew for each connection, as certificates are renewed. While their files hang, the last ones serve."""
        cert = self._settings.tls_cert
        authority = self._settings.tls_ca
        if path := authority or cert:
            try:
                self._trusted = await storage.call(path, lambda: tls.client_context(cert, authority), CONNECT_SECONDS)
            except asyncio.TimeoutError:
                if self._trusted is None:
                    raise SettingError(f"{path} gives no answer") from None
        return self._trusted or True

    async def _talk(self, url: str, token: str) -> None:
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as client:
            # The aggregator of a large job can be busy for seconds, and has half of this time to answer a ping.
            heartbeat = SILENCE_SECONDS * 2 / 3 + 6 * policy_for(self._node.world_size).grace_seconds
            closing = aiohttp.ClientWSTimeout(ws_close=0.2)
            trust = await self._trust()
            connecting = client.ws_connect(url + LINK_ROUTE, heartbeat=heartbeat, timeout=closing, ssl=trust)
            async with await asyncio.wait_for(connecting, CONNECT_SECONDS) as connection:
                self._socket = connection
                self.trouble = f"{url} stopped answering"
                self.delta_encoder = DeltaEncoder()
                with _own_work():
                    await self.send(self._digest())
                async for frame in connection:
                    if frame.type is aiohttp.WSMsgType.BINARY:
                        message = _DOWNWARD.decode(frame.data)
                        with _own_work():
                            self._receive(message, url)

    def _receive(self, message: Downward, url: str) -> None:
        if isinstance(message, Welcome):
            self.url = url
            self.welcome = message
            self._on_welcome(message)
        elif isinstance(message, Refusal):
            self.trouble = f"{url} refused this node: {message.reason}"
        elif isinstance(message, Request):
            tasks.spawn(self._answer(message))
        else:
            self._on_notice(message)

    async def _answer(self, request: Request) -> None:
        try:
            with request_spans.resumed(request.traceparent, self._node.telemetry.node_resource(self._node.run_id)):
                asked = read_request(request.method, request.arguments)
                result = await self._node.reply_to(asked, request.ranks, request.timeout)
            reply = Reply(request.id, msgspec.Raw(msgspec.msgpack.encode(result)))
        except Exception as error:
            log.warning("the request %s has failed", request.method, exc_info=error)
            reply = Reply(request.id, error=mask_text(f"{type(error).__name__}: {error}"))
        await self.send(reply)
