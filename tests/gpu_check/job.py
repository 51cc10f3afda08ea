"""One job of a case, on free loopback ports and in a folder of its own."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import sys
import time
import uuid

import psutil

from gpu_check.machine import SCRIPTS
from support.ports import free_port

POLL_SECONDS = 0.25
REQUEST_SECONDS = 15
KILL_SECONDS = 10  # a process that a GPU's driver holds may never go
# From this tree, and on this Python's own libraries: PYTHONPATH is the job's.
_MAIN = f"import sys; sys.path.insert(0, {str(SCRIPTS.parents[2])!r}); import distobs.__main__"
DISTOBS = [sys.executable, "-E", "-c", _MAIN]


class WrongResultError(Exception):
    """The case has failed, for this reason."""


class Job:
    """Owns every process that inherits its mark, and kills them all at the end of a `with` block."""

    def __init__(self, trial, watched=True, more_variables=None, **arguments):
        self.trial = trial
        self.folder = trial.folder / ("watched" if watched else "plain")
        self.folder.mkdir()
        self.port = free_port()
        self.ras_port = free_port()
        self._mark = uuid.uuid4().hex
        self._token = uuid.uuid4().hex  # some sandboxes do not tell the agent who owns a socket
        self._log = trial.kept / ("log.txt" if watched else "log-without-distobs.txt")
        case = trial.case
        store_port = str(free_port())
        variables = {
            "GPU_CHECK_JOB": self._mark,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": store_port,
            "NCCL_RAS_ADDR": f"127.0.0.1:{self.ras_port}",
            "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": str(trial.kept / "recorder-at-timeout-"),
            "TORCH_FR_DUMP_TEMP_FILE": str(trial.kept / "recorder-at-timeout-"),
            "DISTOBS_PORT": str(self.port),
            "DISTOBS_BIND": "127.0.0.1",
            "DISTOBS_TOKEN": self._token,
            "DISTOBS_LINGER": "0",
            "DISTOBS_DIR": str(self.folder / "out"),
            "DISTOBS_DUMPER_DIR": str(self.folder / "dumps"),
            "DISTOBS_LOG": str(trial.kept / "agent.txt"),
            "DISTOBS_STRAGGLER_SHARE": "0.99",  # ranks that take turns on one GPU do straggle
        }
        script = [SCRIPTS / "rank.py", case.function, json.dumps(case.arguments | arguments), json.dumps(case.joining)]
        if trial.machine.is_real or case.always_torchrun:
            meeting = ["--master-addr", "127.0.0.1", "--master-port", store_port]
            script = ["-m", "torch.distributed.run", "--nproc-per-node", str(case.ranks), *meeting, *script]
        else:
            script.append(str(case.ranks))
        wrapper = [*DISTOBS, "run", "--"] if watched else []
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, trial.machine.executable, *script],
                cwd=self.folder,
                env=trial.machine.variables | variables | case.variables | (more_variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        give_up_at = time.monotonic() + KILL_SECONDS
        node_folders = set()
        while (processes := self._processes()) and time.monotonic() < give_up_at:
            for process in processes:  # all are stopped first, so that none reports another's death
                with contextlib.suppress(psutil.Error):
                    process.suspend()
                    if "distobs-agent" in (command := process.cmdline()):
                        node_folders.add(command[command.index("distobs-agent") + 1])
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        self.process.poll()
        for folder in node_folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _processes(self):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if (process := psutil.Process(pid)).environ().get("GPU_CHECK_JOB") == self._mark:
                    found.append(process)
        return found

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def has_ended(self):
        return self.process.poll() is not None

    def told(self, name):
        """What each rank has passed to `checker.tell`."""
        return {int(path.suffixes[0][1:]): json.loads(path.read_text()) for path in self.folder.glob(f"{name}.*.told")}

    def get(self, path):
        """The status and the body, or (None, b"") if there is no answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.trial.left(REQUEST_SECONDS))
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", path, headers={"Authorization": f"Bearer {self._token}"})
            reply = connection.getresponse()
            return reply.status, reply.read()
        return None, b""

    def json(self, path):
        status, body = self.get(path)
        return json.loads(body) if status == 200 else None

    def command(self, *arguments):
        """One of distobs's, on this job. It must succeed."""
        variables = os.environ | {"DISTOBS_TOKEN": self._token}
        command = [*DISTOBS, *arguments, f"127.0.0.1:{self.port}"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=self.trial.left(30))
        if done.returncode:
            raise WrongResultError(f"distobs {arguments[0]} ended with {done.returncode}: {done.stdout}{done.stderr}")

    def ranks(self):
        return (self.json("/api/v1/ranks") or {}).get("ranks", [])

    def findings(self):
        """Of a job that has ended, those in its bundles. None while the agent does not answer."""
        if not self.has_ended:
            return (self.json("/api/v1/diagnosis") or {}).get("findings")
        command = [*DISTOBS, "doctor", "--json", self.folder / "out"]
        text = subprocess.run(command, capture_output=True, timeout=self.trial.left(REQUEST_SECONDS)).stdout
        return json.loads(text)["findings"] if text.startswith(b"{") else []

    def report(self):
        """Of a job that has ended."""
        command = [*DISTOBS, "report", "--json", self.folder / "out"]
        return json.loads(subprocess.check_output(command, timeout=self.trial.left(REQUEST_SECONDS)))

    def polls(self, awaited, pause=POLL_SECONDS):
        """For a loop that leaves once it has what it awaits. It gets one last round after the job's end."""
        while True:
            has_ended = self.has_ended
            if self.trial.is_over:
                raise WrongResultError(f"out of time while waiting for {awaited}")
            yield
            if has_ended:
                raise WrongResultError(f"the job ended with status {self.process.returncode} before {awaited}")
            time.sleep(pause)

    def ask_to_end(self):
        (self.folder / "enough").touch()

    def wait_for_success(self):
        for _ in self.polls("a clean exit"):
            if self.process.poll() == 0:
                return
