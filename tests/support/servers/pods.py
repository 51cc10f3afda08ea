"""Real Pods, on the one node that tests/pods/kube_node.sh starts. No route leads out of it."""

import contextlib
import ctypes
import json
import subprocess
from pathlib import Path

from support.jobs import need, until
from support.servers.cluster import ROOT, Cluster, run

NODE_ADDRESS = "10.88.0.1"
DISTOBS_IMAGE = {"repository": "localhost/distobs", "tag": "test"}
TRAINING_IMAGE = {"repository": "localhost/trainer", "tag": "test"}
_SCRIPT = ROOT / "tests" / "pods" / "kube_node.sh"
_CLONE_NEWNET = 0x40000000
_KEPT = "distobs.test/kept"


class KubeNode(Cluster):
    """The thread that makes it must be in the node's network."""

    def __init__(self, folder):
        super().__init__(folder)
        self.url = f"https://{NODE_ADDRESS}:6443"
        self._token = (folder / "tokens.csv").read_text().partition(",")[0]
        (folder / "certificate").symlink_to("tls.crt")
        pretended = {"status": {"capacity": {"nvidia.com/gpu": "64", "rdma/hca": "1"}}}
        self.patch("/api/v1/nodes/localhost/status", pretended)

    def patch(self, path, change):
        reply = self.api(
            path, "PATCH", data=json.dumps(change), headers={"Content-Type": "application/merge-patch+json"}
        )
        assert reply.ok, reply.text

    def create(self, namespace, *objects):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("create", "--warnings-as-errors", "-n", namespace, "-f", "-", given=listed)

    def provide(self, namespace, claim, folder):
        """Stands in for a storage class: the claim gets this folder."""
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        spec = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteMany"], "hostPath": {"path": str(folder)}}
        spec["claimRef"] = {"namespace": namespace, "name": claim}
        self.create(
            namespace, {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace}, "spec": spec}
        )

    def running(self, namespace, count):
        """Waits until that many Pods run. An aggregator's comes first."""

        def found():
            pods = [pod for pod in self.objects(namespace, "pods") if "running" in _state(pod)]
            return len(pods) == count and sorted(pods, key=lambda pod: pod["spec"].get("hostname", ""))

        return [Pod(self, pod) for pod in until(found, f"{count} running Pods")]

    def clear(self):
        """Prints what each Pod has logged, which pytest shows if the test failed, and ends them all."""
        pods = [Pod(self, each) for each in self.api("/api/v1/pods").json()["items"]]
        for pod in pods:
            logs = self.kubectl("logs", "--all-containers", "-n", pod.namespace, pod.name, check=False)
            print(f"--- {pod.name}: {pod.created['status'].get('containerStatuses')}\n{logs.stdout}{logs.stderr}")
        self.kubectl("delete", "jobs,deployments", "--all", "--all-namespaces", "--cascade=orphan")
        self.kubectl("delete", "replicasets", "--all", "--all-namespaces", "--cascade=orphan")
        self.kubectl("delete", "pods", "--all", "--all-namespaces", "--grace-period=1", "--wait=false")
        for pod in pods:
            pod.release()
        until(lambda: not self.api("/api/v1/pods").json()["items"], "the Pods to go")


def _state(pod):
    return next((each["state"] for each in pod["status"].get("containerStatuses", [])), {})


class Pod:
    """It gets a finalizer, so that its end can be read also after Kubernetes has deleted it."""

    def __init__(self, node, created):
        self._node, self.created = node, created
        self.name, self.namespace = created["metadata"]["name"], created["metadata"]["namespace"]
        self.address = created["status"].get("podIP")
        self._path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self._change({"finalizers": [_KEPT]})

    def _change(self, metadata):
        kind = {"Content-Type": "application/strategic-merge-patch+json"}
        self._node.api(self._path, "PATCH", data=json.dumps({"metadata": metadata}), headers=kind)

    def release(self):
        self._change({"$deleteFromPrimitiveList/finalizers": [_KEPT]})

    @property
    def log(self):
        return self._node.api(f"{self._path}/log").text

    def exec(self, *command):
        return self._node.kubectl("exec", "-n", self.namespace, self.name, "--", *command, check=False)

    def delete(self, grace_seconds):
        assert self._node.api(self._path, "DELETE", params={"gracePeriodSeconds": grace_seconds}).ok

    def wait(self):
        """The container's exit status and termination message."""
        ended = until(lambda: _state(self._node.api(self._path).json()).get("terminated"), f"the end of {self.name}")
        return ended["exitCode"], ended.get("message", "")


class Steering:
    """The test's side of tests/pods/app/train.py, in a folder of the claim."""

    def __init__(self, volume, name="steering"):
        self.folder = volume / name
        self.folder.mkdir(parents=True)
        self.folder.chmod(0o777)
        self.variable = {"name": "STEERING", "value": f"/var/lib/distobs/{name}"}

    def trained(self, ranks, attempt=0):
        """Waits for what each rank says then."""
        pattern = f"trained{attempt}.*.reached"
        paths = until(lambda: len(found := sorted(self.folder.glob(pattern))) == ranks and found, "the ranks to train")
        return [json.loads(path.read_text()) for path in paths]

    def go_on(self, fault=None, attempt=0):
        """The fault is such as `raise1` or `hang0`."""
        (self.folder / f"end{attempt}.partial").write_text(fault or "")
        (self.folder / f"end{attempt}.partial").rename(self.folder / f"end{attempt}.gate")


@contextlib.contextmanager
def _network_of(pid):
    setns = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{pid}/ns/net") as other:
        assert setns(other.fileno(), _CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def kube_node(folder, images):
    """Puts this thread, and what it starts, into the node's network."""
    for program in ("containerd", "kubelet", "kube-proxy", "kube-scheduler", "coredns"):
        need(program)
    try:
        run("bash", _SCRIPT, "up", folder, *images)
        holder = (folder / "holder.pid").read_text().strip()
        with _network_of(int(Path(f"/proc/{holder}/task/{holder}/children").read_text())):
            yield KubeNode(folder)
    finally:
        subprocess.run(["bash", _SCRIPT, "down", folder], check=True)
