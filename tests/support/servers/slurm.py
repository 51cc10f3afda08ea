"""A real Slurm cluster of our own: a login host and two nodes. slurm.sh says how they are kept apart."""

import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from support.jobs import PATIENCE_SECONDS, PRELUDE, PYTHON_PATH, TESTS, Logged, need, until

SCRIPT = Path(__file__).with_name("slurm.sh")
# For a batch script: one torchrun a node.
TORCHRUN = "torchrun --nnodes 2 --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint node1:29400 train.py"
_ACTIVE = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED")


class Slurm:
    def __init__(self, folder, proctrack="linuxproc"):
        if os.geteuid() != 0:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("only root can make namespaces")
        for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "pgrep"):
            need(program)
        self.folder = Path(folder)
        self.proctrack = proctrack
        if proctrack == "cgroup" and not os.path.isdir("/sys/fs/cgroup/freezer"):
            pytest.skip("this needs cgroup v1")
        env = os.environ | {"PROCTRACK": proctrack}
        subprocess.run([SCRIPT, "up", self.folder, str(os.getpid())], check=True, env=env, stdout=subprocess.DEVNULL)

    def prefix(self, host="login"):
        return [str(SCRIPT), "on", str(self.folder), host]

    def run(self, *command, host="login", check=True, **options):
        command = [*self.prefix(host), *map(str, command)]
        options = {"cwd": self.folder, "stdin": subprocess.DEVNULL, "timeout": PATIENCE_SECONDS} | options
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def clear(self):
        """Ends every job, so that the next test has both nodes."""
        if jobs := self.run("squeue", "--noheader", "--format=%A").stdout.split():
            self.run("scancel", "--signal=KILL", "--full", *jobs, check=False)
            self.run("scancel", *jobs, check=False)
        until(lambda: not self.run("squeue", "--noheader").stdout, "an empty queue")

    def close(self):
        subprocess.run([SCRIPT, "down", self.folder], check=True)


class Project:
    """A user's folder, which every host sees, with `train.py` in it. Ports and addresses are the defaults."""

    def __init__(self, cluster, folder, source, prelude=PRELUDE, **env):
        self.cluster, self.folder = cluster, Path(folder)
        self.folder.mkdir(exist_ok=True)
        (self.folder / "train.py").write_text(prelude + textwrap.dedent(source))
        shutil.copy(TESTS / "faults" / "toy.py", self.folder)
        self.state_dir = self.folder / "out"
        defaults = {
            "DISTOBS_DIR": str(self.state_dir),
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": PYTHON_PATH,
        }
        self.env = {name: value for name, value in (os.environ | defaults | env).items() if value is not None}

    def run(self, *command, **options):
        """On the login host, unless `host` names another."""
        return self.cluster.run(*command, cwd=self.folder, env=self.env, **options)

    def submit(self, script, *options):
        """The text of a batch script. Without a first line of its own, it gets one task on each node."""
        text = textwrap.dedent(script).lstrip()
        if not text.startswith("#!"):
            text = f"#!/bin/bash\n#SBATCH --nodes=2\n{text}"
        (self.folder / "job.sh").write_text(text + "\n")
        return BatchJob(self, self.run("sbatch", "--parsable", *options, "job.sh").stdout.strip())

    def open_gate(self, name="end"):
        (self.folder / f"{name}.gate").touch()

    def bundles(self):
        return sorted(self.state_dir.rglob("*.zip"))


class BatchJob(Logged):
    def __init__(self, project, job_id):
        self.project, self.id = project, job_id

    @property
    def log(self):
        """The output file."""
        path = self.project.folder / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def state(self):
        return self.project.run("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", self.id).stdout.strip()

    def reached(self, name, count=1):
        """Waits until that many processes have called `reached(name)`."""
        self.until(lambda: len(list(self.project.folder.glob(f"{name}.*.reached"))) >= count, name)

    def wait(self):
        """Returns the state that it ended in."""
        self.until(lambda: not any(state in _ACTIVE for state in self.state.split()), "the job's end")
        assert "internal error" not in self.log, self.log
        return self.state


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    cluster = Slurm(tmp_path_factory.mktemp("slurm"))
    yield cluster
    cluster.close()


@pytest.fixture
def project(slurm, tmp_path):
    """Makes a `Project` on the module's cluster, and ends its jobs after the test."""
    yield lambda source, **options: Project(slurm, tmp_path, source, **options)
    slurm.clear()
