"""Real jobs for the tests, each on a free loopback port and in a folder of its own."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from distobs.host import procfs, runtime
from support.ports import free_port
from support.tiers import slow_to_start

PATIENCE_SECONDS = float(os.environ.get("TEST_PATIENCE", 180))
TESTS = Path(__file__).resolve().parent.parent
# tests/release/run.sh names a release of torch, and the Python that has it. Other runs count as newer than any.
RELEASE = tuple(map(int, os.environ.get("TEST_TORCH", "99").split(".")))
RELEASE_PYTHON = os.environ["TEST_TORCH_PYTHON"] if "TEST_TORCH" in os.environ else sys.executable
# The second folder makes importing torch cheaper. The fixture `plain_python` leaves it out.
PYTHON_PATH = f"{TESTS}{os.pathsep}{TESTS / 'support' / 'startup'}"
# On a crowded machine a healthy rank may stand still for seconds, or get less of the CPU than its peers.
NO_STRAGGLERS = {"DISTOBS_STRAGGLER_SHARE": "0.99"}
PATIENT = NO_STRAGGLERS | {"DISTOBS_STALL_AFTER": "600"}
PRELUDE = """\
import os, sys, time, torch, torch.distributed as dist
from torch import nn
import toy
from support.steering import gate, reached
"""


@slow_to_start
def need(program):
    if path := shutil.which(program):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def until(condition, what="the condition", seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


def torchrun(ranks, *options):
    rendezvous = options if "--nnodes" in options else ("--standalone", "--local-addr", "127.0.0.1", *options)
    return ["torchrun", "--nproc-per-node", str(ranks), *rendezvous, "train.py"]


def torchrun_of_release(ranks):
    return [RELEASE_PYTHON, "-m", "torch.distributed.run", *torchrun(ranks)[1:]]


def two_nodes(node, port, ranks=1, address="127.0.0.1"):
    return torchrun(
        ranks, "--nnodes", "2", "--node-rank", str(node), "--master-addr", address, "--master-port", str(port)
    )


PYTHON = [sys.executable, "train.py"]


def http(url, method="GET", timeout=60, **kwargs):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, timeout=timeout, **kwargs)


class Metrics:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def find(self, name, **labels):
        wanted = {label: str(value) for label, value in labels.items()}.items()
        return [s for s in self.samples if s.name in (name, f"distobs_{name}") and wanted <= s.labels.items()]

    def value(self, name, **labels):
        found = self.find(name, **labels)
        assert len(found) <= 1
        return found[0].value if found else None

    def by(self, label, name, **labels):
        return {sample.labels[label]: sample.value for sample in self.find(name, **labels)}

    def per_rank(self, name, **labels):
        return [value for _, value in sorted((int(r), value) for r, value in self.by("rank", name, **labels).items())]


def _without_doubles(pids):
    """For a moment, two others have an agent's command line: the process that forks it, and its child before exec."""
    parents = {pid: stat.parent for pid in pids if (stat := procfs.stat(pid))}
    real = set(parents)
    for pid, parent in parents.items():
        if parent in parents:
            with contextlib.suppress(ProcessLookupError):
                real.discard(parent if os.getsid(pid) == parent else pid)
    return sorted(real)


class Logged:
    """Something with a `log`, which is shown if a wait for it fails."""

    def until(self, condition, what="the condition"):
        try:
            return until(condition, what)
        except AssertionError:
            print(self.log)
            raise

    def logged(self, text, count=1):
        self.until(lambda: self.log.count(text) >= count, repr(text))


class Job(Logged):
    @slow_to_start
    def __init__(self, folder, source, command=PYTHON, watched=True, prefix=(), prelude=PRELUDE, output=None, **env):
        self.folder, self.port, self._mark = Path(folder), free_port(), uuid.uuid4().hex
        self.folder.mkdir(exist_ok=True)
        (self.folder / "train.py").write_text(prelude + textwrap.dedent(source))
        shutil.copy(TESTS / "faults" / "toy.py", self.folder)
        self.env = os.environ | {
            "DISTOBS_PORT": str(self.port),
            "DISTOBS_BIND": "127.0.0.1",
            "DISTOBS_LINGER": "0",
            "DISTOBS_DIR": str(self.folder / "out"),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": PYTHON_PATH,
            "JOB_MARK": self._mark,
        }
        self.env = {name: value for name, value in (self.env | env).items() if value is not None}
        self._log = self.folder / f"{self._mark}.log"
        self.node_folders = set()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *(["distobs", "run", "--"] if watched else []), *command],
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # The test runner may itself have been started with SIGINT ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def reached(self, name, count=1):
        """Waits until that many processes have called `reached(name)`, and returns what they said."""

        def said():
            ended = self.process.poll() is not None
            paths = sorted(self.folder.glob(f"{name}.*.reached"))
            assert len(paths) >= count or not ended, f"the job ended before {name}"
            return len(paths) >= count and paths

        return [json.loads(path.read_text()) for path in self.until(said, name)]

    def open_gate(self, name="end"):
        (self.folder / f"{name}.gate").touch()

    def get(self, path, **kwargs):
        def attempt():
            with contextlib.suppress(requests.ConnectionError):
                return [http(self.url + path, **kwargs)]

        return self.until(attempt, path)[0]

    def metrics(self, condition=lambda metrics: True, path="/metrics"):
        def scrape():
            reply = self.get(path)
            assert reply.status_code == 200, reply.text
            return condition(metrics := Metrics(reply.text)) and metrics

        return self.until(scrape, "the metrics")

    def verdict(self):
        """Waits for one on every rank. It is made once a second, so it can know less than the metrics do."""

        def covers_every_rank():
            verdict = self.get("/api/v1/diagnosis").json()
            return verdict["world_size"] and not verdict["unseen_ranks"] and verdict

        return self.until(covers_every_rank, "a verdict on every rank")

    def finding(self, kind, **fields):
        """Waits for one with these fields. On a crowded machine, an earlier pause may have made one of that kind."""

        def found():
            findings = self.get("/api/v1/diagnosis").json()["findings"]
            return next((f for f in findings if f["kind"] == kind and fields.items() <= f.items()), None)

        return self.until(found, f"{kind} {fields}")

    def wait(self):
        self.until(lambda: self.process.poll() is not None, "the job's end")
        return self.process.returncode

    def finish(self):
        self.open_gate()
        assert self.wait() == 0, self.log

    def cli(self, *arguments, **env):
        return subprocess.run(["distobs", *map(str, arguments)], env=self.env | env, capture_output=True, text=True)

    def pids(self):
        """This job's processes, known by a variable that only they inherit."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"JOB_MARK={self._mark}".encode() in (entry / "environ").read_bytes().split(b"\0"):
                    found.append(int(entry.name))
        return found

    def agents(self):
        """Process id and folder of each."""
        found = {}
        for pid in self.pids():
            with contextlib.suppress(OSError):
                command = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if "distobs-agent" in command:
                    found[pid] = Path(command[-3])
        self.node_folders |= set(found.values())
        return {pid: found[pid] for pid in _without_doubles(found)}

    def state(self):
        def read():
            with contextlib.suppress(OSError, StopIteration):
                return json.loads((next(iter(self.agents().values())) / runtime.AGENT_STATE).read_text())

        return self.until(read, "the agent")

    def warnings(self):
        return [line for line in self.log.splitlines() if "distobs: warning" in line]

    def freeze(self):
        frozen = set()
        while running := set(self.pids()) - frozen:
            for pid in running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
            frozen |= running

    def kill(self):
        """As when a machine fails: all are stopped first, so that none lives to report another's death."""
        self.agents()
        while pids := self.pids():
            for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), pids):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            time.sleep(0.05)
        self.process.wait()

    def close(self):
        self.kill()
        for folder in self.node_folders:
            shutil.rmtree(folder, ignore_errors=True)
        assert "internal error" not in self.log, self.log
