"""Real Ray, on hosts of our own. Ray looks up cloud metadata addresses, and from those hosts no route leads out.

with Ray(tmp_path) as ray:
    job = ray.launch(source)  # `distobs run -- python train.py`, where `ray.init()` starts a Ray of its own

with Ray(tmp_path, nodes=2) as ray:
    ray.start_cluster()
    job = ray.launch(source, ["ray", "job", "submit", "--", "python", f"{ray.folder}/train.py"], watched=False)
"""

import contextlib
import secrets
import subprocess
from pathlib import Path

from support.jobs import PYTHON, need
from support.servers.hosts import HostedJob, Network

CPUS = 4  # what Ray is told that a node has
OBJECT_STORE_BYTES = 80 << 20
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(OBJECT_STORE_BYTES),
    "RAY_OVERRIDE_RESOURCES": f'{{"CPU": {CPUS}}}',
    "RAY_TMPDIR": "/dev/shm",  # the node's own, and short enough for the path of a socket
    # On a crowded machine a healthy process may take long to start or to answer.
    "RAY_health_check_failure_threshold": "60",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
    "RAY_memory_monitor_refresh_ms": "0",
}


class RayNode:
    """A host with a PID namespace too, so that all of Ray's processes end with it."""

    def __init__(self, host):
        self._host = host
        self.name = host.name
        self.address = host.address
        self.url = host.url
        self.http = host.http
        self.path = host.path
        host.sh("mount -o remount,size=2g /dev/shm")
        # While the shell waits for `cat`, it reaps the orphans.
        unshare = [need("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", "echo; cat; :"]
        self._holder = subprocess.Popen([*host.prefix, *unshare], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "the PID namespace could not be made"
        self.pid = int(Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text())
        self.prefix = [need("nsenter"), "--target", str(self.pid), "--net", "--mount", "--uts", "--pid"]

    def close(self):
        self._holder.communicate()  # which ends `cat`


class Ray:
    """Nodes for Ray, with nothing running on them yet. A process id that a job reports is of its node's namespace."""

    def __init__(self, folder, nodes=1):
        need("ray")
        self.folder = Path(folder)
        self._jobs = []
        self._token = secrets.token_hex(16)
        self._stack = contextlib.ExitStack()
        network = self._stack.enter_context(Network(folder, nodes))
        self.nodes = [RayNode(host) for host in network.hosts]
        self.address = f"{self.nodes[0].address}:6379"

    def launch(self, source, command=PYTHON, node=0, folder=None, **options):
        """Runs the command on a node, with `source` as train.py. `options` are those of `Job`."""
        options = SETTINGS | {"HOME": str(self.folder), "RAY_AUTH_TOKEN": self._token} | options
        job = HostedJob(self.nodes[node], folder or self.folder, source, command, **options)
        self._jobs.append(job)
        return job

    def start_cluster(self, dashboard=True, **options):
        """`ray start` on each node, which gets a resource of its own name. `ray job submit` needs the dashboard."""
        head = ["--head", "--disable-usage-stats", f"--include-dashboard={dashboard}"]
        for number, node in enumerate(self.nodes):
            command = [
                *("ray", "start", "--block", *([f"--address={self.address}"] if number else head)),
                *(f"--node-ip-address={node.address}", f'--resources={{"{node.name}": 100}}'),
            ]
            daemons = self.launch("", command, number, self.folder / node.name, **{"watched": False} | options)
            daemons.until(lambda job=daemons: "Ray runtime started" in job.log or job.process.poll() is not None)
            assert daemons.process.poll() is None, daemons.log

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self._stack:
            for each in (*self.nodes, *self._jobs):
                self._stack.callback(each.close)
            if failure:
                print(*(f"--- {job.host.name}\n{job.log}" for job in self._jobs), sep="\n")
