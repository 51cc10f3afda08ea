"""The parent of a watched command: prints what the agents say, and waits for their last word."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import psutil

from distobs.cli.supervise.agent_restart import AgentRestarter
from distobs.cli.supervise.signals import PASSED, SignalWitness
from distobs.host import runtime
from distobs.model.text import duration
from distobs.service.output.termination_log import TerminationLog

if TYPE_CHECKING:
    from distobs.protocol.wire import RunMessage, RunNews

POST_MORTEM_SECONDS = 5.0
ABORT_GRACE_SECONDS = 10.0


class Prompts(NamedTuple):
    """What the demo says in a terminal, where its pages stay up until Enter or Ctrl-C."""

    after_finding: str
    after_summary: str


@dataclass
class _KnownAgent:
    """What the supervisor knows of one node folder's agent."""

    connection: socket.socket | None = None
    process: str = ""
    done: bool = False
    stays: bool = False
    linger: float = 0.0
    patience: float = POST_MORTEM_SECONDS


def _as_text(summaries: list[list[str]]) -> str:
    return "".join(dict.fromkeys("distobs: " + "\n".join(lines) + "\n" for lines in summaries))


class Supervisor:
    """Owns the command's process, and the socket that its agents connect to. One thread serves all, by a selector."""

    def __init__(self, termination_log: str | None = None, prompts: Prompts | None = None) -> None:
        self._prompts = prompts
        self._termination_log = TerminationLog(termination_log) if termination_log else None
        self.name = f"distobs-run-{secrets.token_hex(8)}-{os.getpid()}"  # by its id, ranks know if they descend from it
        self._selector = selectors.DefaultSelector()
        self._agents: dict[str, _KnownAgent] = {}
        self._restarter = AgentRestarter(lambda message: self._print(f"distobs: warning: {message}\n"))
        self._summaries: list[list[str]] = []
        self._news: RunNews = {"is_piped": runtime.has_piped_stderr()}  # what an agent is told when it connects
        self._unprinted: list[list[str]] = []  # those of them that another node prints
        self._status: int | None = None
        self._impatient = False  # for the summary
        self._must_leave = False  # without a last scrape
        self._kill_at: float | None = None
        self._aborted: list[psutil.Process] = []
        with contextlib.suppress(OSError):  # without it, agents write to the stream that they inherit
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(f"\0{self.name}")
            listener.listen(1024)
            self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))

    def start(self, command: Sequence[str], environ: dict[str, str]) -> None:
        self._signals, writing = socket.socketpair()
        self._signals.setblocking(False)
        writing.setblocking(False)
        self._wakeup = writing  # kept, or it would be closed
        signal.set_wakeup_fd(writing.fileno(), warn_on_full_buffer=False)
        self._selector.register(self._signals, selectors.EVENT_READ, self._signalled)
        for number in (*PASSED, signal.SIGCHLD):
            # One that is ignored, as under nohup, stays so for the command.
            if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGCHLD:
                signal.signal(number, lambda *_: None)
        self._news["launched_at"] = time.monotonic()
        self._child = subprocess.Popen(command, env=environ, close_fds=False)
        self._witness = SignalWitness()
        if self._prompts:
            self._news["keeps_pages"] = True
            self._selector.register(sys.stdin, selectors.EVENT_READ, self._entered)

    def finish(self) -> NoReturn:
        self._serve_until(lambda: self._status is not None, None)
        assert self._status is not None
        with contextlib.suppress(Exception):  # whatever goes wrong from here on, the status must get through
            self._wait_for_agents()
        self._witness.stop()
        if self._status < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(OSError, ValueError):
                signal.signal(-self._status, signal.SIG_DFL)
            os.kill(os.getpid(), -self._status)
        sys.exit(self._status if self._status >= 0 else 128 - self._status)

    def _wait_for_agents(self) -> None:
        status = self._status or 0
        agents = self._agents.values()
        self._kill_survivors()
        for folder in self._agents:
            runtime.wake_agent(Path(folder))
        self._tell({"status": -status if status < 0 else status << 8, "pid": self._child.pid})
        self._serve_once(0)
        patience = max((agent.patience for agent in agents), default=0.0)
        self._serve_until(lambda: self._impatient or all(agent.done for agent in agents), patience)
        printed = [lines for lines in self._summaries if lines not in self._unprinted]
        self._print(_as_text(printed))
        self._leave_message(_as_text(self._summaries))  # before the wait for a scrape, which a SIGKILL may cut short
        if not self._agents:
            self._print("distobs: no rank ran on this machine, so there is nothing to sum up.\n")
        elif not self._summaries and not all(agent.done for agent in agents):
            self._print("distobs: the agent gave no summary in time.\n")
        if self._prompts:
            self._keep_pages(self._prompts.after_summary)
        linger = max((agent.linger for agent in agents if runtime.is_alive(agent.process)), default=0)
        if linger and printed:
            self._print(f"distobs: waiting up to {duration(linger)} for a last scrape.\n")
        leaving = [agent for agent in agents if agent.done and not agent.stays]
        self._serve_until(
            lambda: self._must_leave or not any(runtime.is_alive(agent.process) for agent in leaving), linger + 2
        )
        for folder in self._agents:
            runtime.sweep(Path(folder))

    def _keep_pages(self, prompt: str) -> None:
        def is_over() -> bool:
            return self._must_leave or not any(agent.connection for agent in self._agents.values())

        if "cancelled" not in self._news and not is_over():
            self._print(prompt)
            self._serve_until(is_over, None)
        self._must_leave = False  # the agent is about to go, and is worth waiting for
        self._tell({"keeps_pages": False})

    def _entered(self) -> None:
        """Enter, or the end of the input, does what Ctrl-C would."""
        self._selector.unregister(sys.stdin)
        if self._status is None:
            self._tell({"cancelled": True})
            self._child.terminate()
        else:
            self._must_leave = True
        os.read(sys.stdin.fileno(), 4096)  # or the shell would get the line

    def _leave_message(self, summary: str) -> None:
        try:
            if self._termination_log and summary:
                self._termination_log.write(summary)
        except OSError as error:
            self._print(f"distobs: warning: DISTOBS_TERMINATION_LOG cannot be written: {error.strerror}.\n")

    def _serve_until(self, condition: Callable[[], bool], seconds: float | None) -> None:
        deadline = None if seconds is None else time.monotonic() + seconds
        while not condition() and (deadline is None or time.monotonic() < deadline):
            self._serve_once(1.0 if deadline is None else 0.02)

    def _serve_once(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            with contextlib.suppress(Exception):  # no message may come between the command and its parent
                key.data()
        if self._status is None:
            self._status = self._child.poll()
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self._kill_survivors()
        for folder, agent in self._agents.items():
            if self._status is None and agent.connection is None and not agent.done:
                with contextlib.suppress(Exception):
                    self._restarter.missed(folder)

    def _signalled(self) -> None:
        numbers = self._take_signals()
        if numbers and self._status is None:
            shares_group = os.getpgid(self._child.pid) == os.getpgrp()
            for number in self._witness.ours_alone(numbers, self._take_signals, shares_group):
                os.kill(self._child.pid, number)

    def _take_signals(self) -> list[int]:
        try:
            numbers = [number for number in self._signals.recv(64) if number != signal.SIGCHLD]
        except BlockingIOError:
            return []
        for number in (number for number in numbers if number in runtime.CANCELLING_SIGNALS):
            if self._status is None:
                self._tell({"cancelled": True})
            elif "cancelled" not in self._news or self._summaries:
                self._must_leave = True
                # A scheduler ends the other nodes when one has failed, and still wants to know why.
                self._impatient |= number in (signal.SIGINT, signal.SIGQUIT)
        return numbers

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        if not runtime.is_own_peer(connection):
            connection.close()
            return
        connection.setblocking(False)
        unread = bytearray()
        agent = _KnownAgent()

        def read() -> None:
            try:
                chunk = connection.recv(1 << 16)
            except BlockingIOError:
                return
            except OSError:
                chunk = b""
            *lines, unread[:] = (unread + chunk).split(b"\n")
            for line in lines:
                self._receive(json.loads(line), agent, connection)
            if not chunk:
                self._selector.unregister(connection)
                connection.close()
                agent.connection = None
                agent.patience = POST_MORTEM_SECONDS
                agent.done = agent.done or self._status is not None

        self._selector.register(connection, selectors.EVENT_READ, read)
        read()

    def _receive(self, message: RunMessage, agent: _KnownAgent, connection: socket.socket) -> None:
        if "expect" in message and (message["expect"] not in self._agents or self._agents[message["expect"]].done):
            self._agents[message["expect"]] = _KnownAgent()
        if "agent" in message:
            agent.connection = connection
            agent.process = message["agent"]
            self._agents[message["folder"]] = agent
            connection.sendall(json.dumps(self._news).encode() + b"\n")
            self._restarter.met(message["folder"], connection)
        agent.patience = message.get("patience", agent.patience)
        if "say" in message:
            self._print(message["say"])
            if self._prompts and message["say"].startswith(("distobs: CRITICAL", "distobs: WARNING")):
                self._print(self._prompts.after_finding)
        if summary := message.get("summary"):
            self._summaries.append(summary)
            if message.get("quiet"):
                self._unprinted.append(summary)
        if "done" in message:
            agent.done = True
            self._news["launched_at"] = time.monotonic()
            agent.stays = message.get("stays", False)
            agent.linger = message.get("linger", 0.0)
        if "abort" in message and self._status is None and self._kill_at is None:
            self._abort()

    def _tell(self, news: RunNews) -> None:
        self._news |= news
        for agent in self._agents.values():
            if agent.connection is not None:
                with contextlib.suppress(OSError):
                    agent.connection.sendall(json.dumps(news).encode() + b"\n")

    def _abort(self) -> None:
        """Sends SIGTERM, having resumed stopped ranks: they would not act on it, and torchrun would wait for them."""
        command = psutil.Process(self._child.pid)
        self._aborted = [*command.children(recursive=True), command]
        self._kill_at = time.monotonic() + ABORT_GRACE_SECONDS
        for process in self._aborted:
            with contextlib.suppress(psutil.Error):
                process.resume()
        command.terminate()

    def _kill_survivors(self) -> None:
        for process in self._aborted:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self._aborted and self._status == 0:
            self._status = 1  # a script that ends tidily on SIGTERM must still be restarted
        self._kill_at = None

    @staticmethod
    def _print(text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="replace"))
