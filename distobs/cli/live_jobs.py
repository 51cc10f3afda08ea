"""Finds a live job and talks to it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import socket
import ssl
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import requests
from requests.adapters import HTTPAdapter

from distobs import config
from distobs.cli import ray_jobs
from distobs.cli.errors import CannotTell, exit_on
from distobs.host import runtime, tls
from distobs.model.text import plural
from distobs.runs import address, store

if TYPE_CHECKING:
    from distobs.service.output.state_file import AgentState

TIMEOUT_SECONDS = 30
ANNOUNCING_SECONDS = 60  # for the ranks to agree on a change
REACHING_SECONDS = 3.0  # for a job on another host to show that it is there
MAX_ADDRESSES = 2
_LOOPBACK = re.compile(r"https?://(127\.|\[::1\])")
Document = TypeVar("Document")
_IPV6 = re.compile(r"[0-9a-f]*(:[0-9a-f]*){2,7}", re.I)
# A resolver would take a scheduler's job id, such as 4242 or 4242.0, for an IPv4 address.
_HOST_NAME = re.compile(r"\d{1,3}(\.\d{1,3}){3}|(?![\d._]+$)\w[\w.-]*", re.ASCII)
_FILE_NAME = re.compile(r"^incident-\d|\.(zip|gz|tgz|tar|json|jsonl|log|txt|out|err|html?|pkl|pickle|py|pt)$", re.I)


class _ContextAdapter(HTTPAdapter):
    """Trusts that context alone. requests takes no context, and would add the public authorities to ours."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, ssl_context=self._context, assert_hostname=False, **kwargs)

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        return super().build_connection_pool_key_attributes(*args, **kwargs)[0], {}

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        """The context does."""


@dataclass
class LiveJob:
    """Where a job's aggregator is, and what it takes to be let in. Each call makes a connection of its own."""

    url: str
    token: str | None
    run_id: str = ""
    world_size: int = 0
    run_folder: str | None = None
    reads_only: bool = False  # the token is the one that went through the job's store
    trust: tuple[str | None, str | None] = (None, None)  # the certificate, and its authority
    own_token: str | None = None  # from the user's settings
    timeout: float = TIMEOUT_SECONDS

    def get(self, path: str) -> bytes:
        return self._ask("GET", path, self.token, (200,))

    def read(self, path: str, kind: type[Document]) -> Document:
        try:
            return msgspec.json.decode(self.get(path), type=kind)
        except msgspec.DecodeError:
            raise CannotTell(f"{self.url} is not a distobs agent") from None

    def read_whole(self, path: str, key: str) -> Any:
        """The JSON as it came, with the fields of other releases too. It must have that key."""
        return _parsed(self.get(path), key)

    def control(self, path: str, body: object, key: str, wait: float = 0) -> Any:
        """Asks for a change. The answer, as for `read_whole`, may also be that of one that was called off."""
        if self.reads_only and not self.own_token:
            raise CannotTell(
                "changing a job needs its control token, and this machine has only the one for reading.\n"
                "  Run this on rank 0's node, or set DISTOBS_TOKEN to the job's token."
            )
        token = self.own_token if self.reads_only else self.token
        return _parsed(self._ask("POST", path, token, (200, 409), body, wait + ANNOUNCING_SECONDS), key)

    def _ask(
        self, method: str, path: str, token: str | None, good: tuple[int, ...], body: object = None, wait: float = 0
    ) -> bytes:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with exit_on(config.SettingError):
            context = tls.client_context(*self.trust) if self.url.startswith("https:") else None
        try:
            with requests.Session() as session:
                session.trust_env = False  # never through a proxy
                if context:
                    session.mount("https://", _ContextAdapter(context))
                timeout = self.timeout + wait
                reply = session.request(method, self.url + path, json=body, headers=headers, timeout=timeout)
        except requests.exceptions.SSLError:
            remedy = "set DISTOBS_TLS_CA to its certificate or authority"
            raise CannotTell(f"TLS with {self.url} failed: {remedy}") from None
        except requests.RequestException as error:
            raise CannotTell(f"no answer from {self.url} ({type(error).__name__})") from None
        if reply.status_code == 401:
            rejected = ", and rejected the one that it was given" if token else ""
            raise CannotTell(f"{self.url} wants a token{rejected}: set DISTOBS_TOKEN to the job's")
        if reply.status_code == 400:
            raise CannotTell(reply.text[:1000].strip().removeprefix("distobs: "))
        if reply.status_code not in good:
            raise CannotTell(f"{self.url} answered {reply.status_code}: {reply.text[:200].strip()}")
        return reply.content


def _parsed(answer: bytes, key: str) -> Any:
    with contextlib.suppress(ValueError):
        document = json.loads(answer)
        if isinstance(document, dict) and key in document:
            return document
    raise CannotTell("the answer is not that of a distobs job")


def local_jobs() -> list[LiveJob]:
    """This user's jobs with an agent on this machine, each by its aggregator."""
    jobs: dict[tuple[str, str], LiveJob] = {}
    for folder in runtime.node_folders():
        with contextlib.suppress(OSError, ValueError, KeyError):
            state: AgentState = json.loads((folder / runtime.AGENT_STATE).read_text())
            if not runtime.is_alive(state["process"]):
                continue
            run_id = state["run_id"] or "unknown"
            job = LiveJob(state["local_url"], state["control_token"], run_id, state["world_size"], state["run_folder"])
            job.trust = state["trust"]
            key = (run_id, state["read_token"])
            if state["aggregator"]:  # the aggregator's own entry may be here too, and it has the control token
                jobs.setdefault(key, replace(job, url=state["aggregator"], token=state["read_token"], reads_only=True))
            else:
                jobs[key] = job
    return list(jobs.values())


@functools.cache  # a command asks more than once, and a host that drops packets takes its time
def job_elsewhere(folder: Path) -> LiveJob | None:
    """The job whose aggregator has left its address in that run's folder, if it answers from here."""
    left = address.read(folder)
    if left is None:
        return None
    for url in left.urls[:MAX_ADDRESSES]:
        if _LOOPBACK.match(url) and left.host != socket.gethostname():
            continue
        job = LiveJob(url, left.read_token, left.run_id, run_folder=str(folder), reads_only=True, trust=left.trust)
        with contextlib.suppress(CannotTell):
            # A job that was killed has left its address behind, and another may have its port by now.
            if replace(job, timeout=REACHING_SECONDS).read_whole("/api/v1/status", "run_id")["run_id"] == left.run_id:
                return job
    return None


def moved(job: LiveJob) -> LiveJob:
    """The job's next attempt, if one has come up with another address or token. Else the job as it is."""
    job_elsewhere.cache_clear()
    return (job_elsewhere(Path(job.run_folder)) if job.run_folder else None) or job


def run_meant(target: str, settings: config.Settings) -> str:
    """The target, unless it names a Ray job."""
    jobs = local_jobs()
    if any(job.run_id == target for job in jobs):
        return target
    return ray_jobs.run_meant(target, settings, (job.run_folder for job in jobs))


def find_job(target: str | None, settings: config.Settings) -> LiveJob:
    """The job with that run id or address, or else the only one on this machine."""
    trust = (settings.tls_cert, settings.tls_ca)
    jobs = local_jobs()
    for job in jobs:
        job.own_token = settings.token
    at_own_port = [job for job in jobs if job.url.endswith(f":{settings.port}")] or jobs
    if target is not None:
        target = run_meant(target, settings)
        if named := [job for job in jobs if job.run_id == target]:
            return named[0]
        folder = store.run_folder(settings.state_dir, target)
        if elsewhere := job_elsewhere(folder):
            return replace(elsewhere, own_token=settings.token)
        if target and (os.path.exists(folder / store.FILE_NAME) or store.holds_bundles(folder)):
            raise CannotTell(f"run {target} has ended, or cannot be reached from here. See `distobs doctor` for it")
        if target.isdecimal() and (tasks := [each.name for each in folder.parent.glob(f"{folder.name}_[0-9]*")]):
            first = min(tasks, key=lambda name: (len(name), name))
            raise CannotTell(f"job {target} is an array, and each task is a run of its own. Name one, such as {first}")
        url = _url(target, settings)
        if jobs and _is_this_machine(target):
            return _only(at_own_port)
        return next((job for job in jobs if job.url == url), LiveJob(url, settings.token, trust=trust))
    if settings.aggregator:
        return LiveJob(settings.aggregator, settings.token, trust=trust)
    if not jobs:
        raise CannotTell(
            "no job of yours is being watched on this machine.\n"
            "  Start one:         distobs run -- torchrun --nproc-per-node 4 train.py\n"
            "  One elsewhere:     name its run id, which `distobs runs` lists, or its address\n"
            "  One without it:    distobs doctor --pid PID\n"
            f"  One that is over:  distobs doctor {settings.state_dir}"
        )
    return _only(at_own_port if os.environ.get("DISTOBS_PORT") else jobs)


def _only(jobs: list[LiveJob]) -> LiveJob:
    if len(jobs) > 1:
        jobs = sorted(jobs, key=lambda job: job.run_id)  # which puts a Ray job's groups together
        listed = "".join(f"\n  {job.run_id}  {plural(job.world_size, 'rank')}  {job.url}" for job in jobs)
        raise CannotTell(f"several jobs are running here; name one by its id or address:{listed}")
    return jobs[0]


def _is_this_machine(host: str) -> bool:
    """Whether it names this machine and no port. Its job is known here, with its token and the port that it took."""
    own = socket.gethostname().lower()
    return host.lower() in ("localhost", "127.0.0.1", "::1", "[::1]", own, own.partition(".")[0])


def _url(target: str, settings: config.Settings) -> str:
    """The target as a URL. A mistyped file name or run id must not pass for a host, which would be sent the token."""
    unknown = CannotTell(
        f"{target} is no file, folder, running job or known host, and no recorded run under {settings.state_dir}.\n"
        "  A job on other hosts is found there once its first rank has started, if it has the same DISTOBS_DIR."
    )
    malformed = CannotTell(f"{target} is not an address such as node-0:26000")
    if os.path.exists(target):  # it may still be a host's name too
        unknown = malformed = CannotTell(
            f"{target} is a {'folder' if os.path.isdir(target) else 'file'}, and this command takes a run id or an "
            "address: no bundle, record or log.\n"
            f"  What went wrong:    distobs doctor {shlex.quote(target)}\n"
            f"  A bundle's stacks:  distobs stacks {shlex.quote(target)}"
        )
    host = f"[{target}]" if _IPV6.fullmatch(target) else target
    is_bare = ":" not in host.partition("/")[0]
    if is_bare and (not _HOST_NAME.fullmatch(host) or _FILE_NAME.search(host)):
        raise unknown
    is_secure = bool(settings.tls_cert or settings.tls_ca)
    try:
        url = config.agent_url(host, is_secure, settings.port or config.DEFAULT_PORT)
    except ValueError:
        raise malformed from None
    if is_bare and not _is_this_machine(host):
        try:
            socket.getaddrinfo(host, None)
        except OSError:
            raise unknown from None
    return url
