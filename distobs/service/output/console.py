"""The job's stderr: through `distobs run` where there is one, else the stream inherited from a rank."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import queue
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

from distobs.host import launchers, tasks
from distobs.host.log import log, tolerating
from distobs.host.runtime import has_piped_stderr, is_own_peer, process_key
from distobs.model.masking.secrets import mask_text
from distobs.model.text import printable
from distobs.protocol.wire import RunMessage, RunNews
from distobs.service.output.batch_output import open_batch_output

MAX_QUEUED = 1000


@dataclass
class RunConnection:
    """To one `distobs run`, or to a Ray job's hub. Under `srun distobs run ...`, several share an agent."""

    writer: asyncio.StreamWriter
    launched_at: float | None = None
    ended_at: float | None = None
    status: int | None = None
    command: int = 0  # its process id
    released: bool = False
    keeps_pages: bool = False
    on_ray_news: Callable[[object], None] = lambda _: None

    def send(self, message: RunMessage) -> None:
        if not self.writer.is_closing():
            self.writer.write(json.dumps(message).encode() + b"\n")


class Console:
    """Owns the connections to `distobs run`, on the event loop, and a thread that writes to the inherited stream."""

    def __init__(self, folder: str, on_cancel: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.runs: dict[str, RunConnection] = {}
        self.group = ""  # of a Ray job, whose groups share one output
        self._has_hub = False
        self.is_cancelled = False  # the job is, so srun may be gone
        self._is_piped = has_piped_stderr()
        self._batch_output: int | None = None
        self._folder = folder
        self._on_cancel = on_cancel
        self._on_end = on_end
        self._tried: set[str] = set()
        self._warned: set[str] = set()
        # A full pipe would block a write, and with it the whole agent.
        self._stream = os.dup(2)
        self._queue: queue.Queue[tuple[int, bytes] | None] = queue.Queue(MAX_QUEUED)
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()
        threading.Thread(target=self._find_batch_output, daemon=True).start()

    def _find_batch_output(self) -> None:
        self._batch_output = open_batch_output(os.environ)

    @property
    def is_shared(self) -> bool:
        """With the job's other nodes."""
        return self._has_hub or (self._is_piped and launchers.gathers_output(os.environ))

    @property
    def bypass(self) -> int | None:
        """Where lines go in place of `distobs run` and the stream, if neither can be relied on."""
        return self._batch_output if self.is_cancelled and self._is_piped else None

    async def connect(self, name: str) -> None:
        if not name or name in self._tried:
            return
        self._tried.add(name)
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(1)
            connection.connect(f"\0{name}")
            if not is_own_peer(connection):
                raise PermissionError
        except OSError as error:  # it runs on another machine, as in `distobs run -- srun ...`
            log.info("`distobs run` cannot be reached", exc_info=error)
            connection.close()
            return
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        self.adopt(name, reader, RunConnection(writer))

    def adopt(self, name: str, reader: asyncio.StreamReader, run: RunConnection) -> None:
        self.runs[name] = run
        run.send({"agent": process_key(os.getpid()), "folder": self._folder})
        tasks.spawn(self._listen(name, run, reader))

    async def _listen(self, name: str, run: RunConnection, reader: asyncio.StreamReader) -> None:
        with tolerating("the connection to `distobs run` has broken", Exception):
            async for line in reader:
                message: RunNews = json.loads(line)
                run.launched_at = message.get("launched_at", run.launched_at)
                run.keeps_pages = message.get("keeps_pages", run.keeps_pages)
                self._is_piped |= message.get("is_piped", False)
                if "ray" in message:
                    self._has_hub = True
                    run.on_ray_news(message["ray"])
                if message.get("cancelled"):
                    self._on_cancel()
                if "status" in message:
                    run.status = message["status"]
                    run.command = message["pid"]
                    run.ended_at = asyncio.get_running_loop().time()
                    self._on_end()
        del self.runs[name]
        run.writer.close()
        self._on_end()

    def say(self, lines: list[str]) -> None:
        log.info("%s", "\n".join(lines))
        opening = "warning: " if lines and lines[0].startswith("warning: ") else ""
        group = f"[{self.group}] " if self.group else ""
        self.write(f"distobs: {opening}{group}" + "\n".join(lines).removeprefix(opening) + "\n")

    def write(self, text: str) -> None:
        text = printable(text)
        run = min(self.runs.values(), key=lambda run: run.ended_at is not None, default=None)
        if run and self.bypass is None:
            run.send({"say": text})
        else:
            with tolerating("nobody reads the job's stderr", queue.Full):
                self._queue.put_nowait((self.bypass or self._stream, text.encode(errors="replace")))

    def warn(self, message: str) -> None:
        message = mask_text(message)
        topic = message.partition(":")[0]
        if topic not in self._warned:
            self._warned.add(topic)
            self.say([f"warning: {message}"])
        else:
            log.info("warning: %s", message)

    def _write_all(self) -> None:
        while (queued := self._queue.get()) is not None:
            stream, text = queued
            with tolerating("the job's stderr cannot be written", OSError):
                while text:
                    text = text[os.write(stream, text) :]
        os.close(self._stream)

    async def let_go(self) -> None:
        """Whoever reads the job's stderr must not have to wait for the agent."""
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(None)
        await asyncio.to_thread(self._writer.join, 1.0)
