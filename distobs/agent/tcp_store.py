"""A client of torch's TCPStore, so that the agent needs neither torch nor a living rank to use the store."""

from __future__ import annotations

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterator

from distobs.model.masking import secrets

MAX_KEYS = 10_000
MAX_SHOWN_VALUE = 1000
MAX_VALUE_BYTES = 64 << 20
# From QueryType and validationMagicNumber in torch's TCPStoreBackend.hpp.
_VALIDATE = 0
_SET = 1
_GET = 3
_CHECK = 5
_LIST_KEYS = 17
_MAGIC = 0x3C85F7CE
_SIZE = struct.Struct("=Q")


class StoreError(Exception):
    pass


def _sized(content: bytes) -> bytes:
    return _SIZE.pack(len(content)) + content


class StoreClient:
    """One connection, for one task at a time. Keys are as torch's client shows them, without the slash that it adds."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.local_address: str = writer.get_extra_info("sockname")[0]
        writer.write(struct.pack("=BI", _VALIDATE, _MAGIC))

    async def _size(self) -> int:
        size: int = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))[0]
        if size > MAX_VALUE_BYTES:
            raise StoreError("the store's answer is too large, or it is no TCPStore")
        return size

    async def has(self, key: bytes) -> bool:
        self._writer.write(bytes([_CHECK]) + _SIZE.pack(1) + _sized(b"/" + key))
        return await self._reader.readexactly(1) == b"\0"

    async def get(self, key: bytes) -> bytes | None:
        if not await self.has(key):  # the store treats a GET of a missing key as a fault
            return None
        self._writer.write(bytes([_GET]) + _sized(b"/" + key))
        return await self._reader.readexactly(await self._size())

    async def set(self, key: bytes, value: bytes) -> None:
        self._writer.write(bytes([_SET]) + _sized(b"/" + key) + _sized(value))
        await self.has(key)  # SET has no answer; this one shows that it arrived

    async def keys(self) -> list[bytes]:
        self._writer.write(bytes([_LIST_KEYS]))
        keys = [await self._reader.readexactly(await self._size()) for _ in range(await self._size())]
        return sorted(key[1:] for key in keys if key.startswith(b"/"))


def is_tcp(address: str) -> bool:
    return not address.startswith("file:") and address.rpartition(":")[2].isdigit()


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


@contextlib.asynccontextmanager
async def connect(address: str) -> AsyncIterator[StoreClient]:
    try:
        reader, writer = await asyncio.open_connection(host_of(address), int(address.rpartition(":")[2]))
        try:
            yield StoreClient(reader, writer)
        finally:
            writer.close()
    except (OSError, EOFError, OverflowError, UnicodeError) as error:
        raise StoreError(f"the store at {address} does not answer: {error}") from None


async def listing(address: str, known_secrets: list[str]) -> list[tuple[str, str]]:
    """The first keys, each with the `repr` of its value, masked."""
    rows = []
    async with connect(address) as store:
        for key in (await store.keys())[:MAX_KEYS]:
            value = await store.get(key)
            if value is not None:
                name = key.decode(errors="backslashreplace")
                text = repr(value[: 2 * MAX_SHOWN_VALUE])
                rows.append((name, secrets.mask_text(secrets.mask_value(name, text), known_secrets)[:MAX_SHOWN_VALUE]))
    return rows
