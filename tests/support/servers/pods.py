"""Stands in for the kubelet: runs what a created Pod says on this machine's files, in namespaces of its own.

Each Pod gets a network, a host name, process 1, its user id, its volumes and a read-only root. A hosts file made from
the Services stands in for the cluster's DNS. The network has no route out.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import sysconfig
import uuid

import pytest

from support.jobs import need, until
from support.servers.cluster import ROOT, run

_CLONE_NEWNET = 0x40000000


def expand(text, variables):
    """The kubelet's rule for commands and variables."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def variables_of(pod, release):
    variables = {}
    for entry in pod["spec"]["containers"][0]["env"]:
        source = entry.get("valueFrom", {})
        if "secretKeyRef" in source:
            variables[entry["name"]] = release.secret(source["secretKeyRef"])
        elif "fieldRef" in source:
            part, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", source["fieldRef"]["fieldPath"]).groups()
            variables[entry["name"]] = pod["metadata"][part][key]
        else:
            variables[entry["name"]] = expand(entry["value"], variables)
    return variables


class Container:
    def __init__(self, pod, variables, network, folder, hosts, volumes):
        spec, self.folder = pod["spec"], folder
        (container,) = spec["containers"]
        folder.mkdir()
        (folder / "message").touch()
        (folder / "hosts").write_text(hosts)
        user = spec["securityContext"]
        options = ["--unshare-user", "--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--cap-drop", "ALL"]
        options += ["--unshare-pid", "--as-pid-1", "--die-with-parent", "--dev", "/dev", "--proc", "/proc"]
        options += ["--unshare-uts", "--hostname", spec.get("hostname", pod["metadata"]["name"])]
        for path in ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache"):
            options += ["--ro-bind-try", path, path]
        for mount in container.get("volumeMounts", []):
            source = volumes.get(mount["name"], folder / mount["name"])
            source.mkdir(exist_ok=True)
            options += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
        for path in (ROOT, sys.prefix, sys.base_prefix):
            options += ["--ro-bind", path, path]
        options += ["--ro-bind", folder / "hosts", "/etc/hosts", "--chdir", container.get("workingDir", "/")]
        options += ["--bind", folder / "message", container["terminationMessagePath"]]
        options += ["--remount-ro", "/"] if container["securityContext"]["readOnlyRootFilesystem"] else []
        command = [expand(word, variables) for word in container["command"] + container.get("args", [])]
        image = {"PATH": f"{sysconfig.get_path('scripts')}:/usr/bin:/bin", "PYTHONPATH": str(ROOT / "tests")}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [need("ip"), "netns", "exec", network, need("bwrap"), *map(str, options), *command],
                env=image | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def message(self):
        return (self.folder / "message").read_text()

    def wait(self):
        until(lambda: self.process.poll() is not None, "the container's end")
        return self.process.returncode


class PodNetwork:
    """A bridge in a namespace of its own, which is also where Prometheus stands."""

    def __init__(self, folder):
        if os.geteuid() != 0:
            pytest.skip("only root can make network namespaces")
        self.folder, self._networks, self._containers, self._addresses = folder, [], [], {}

    def __enter__(self):
        self._hub = self._network(["link add eth0 type bridge"], "10.99.0.1")
        return self

    def __exit__(self, *_):
        for container in self._containers:
            container.process.kill()
            container.process.wait()
            print(container.log)
        for name in self._networks:
            run("ip", "netns", "delete", name)

    def _network(self, steps, address):
        name = f"distobs{uuid.uuid4().hex[:8]}"
        run("ip", "netns", "add", name)
        self._networks.append(name)
        steps = [*steps, f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"]
        run("ip", "-n", name, "-batch", "-", given="\n".join(steps) + "\n")
        return name

    def address(self, pod):
        return self._addresses.setdefault(pod["metadata"]["name"], f"10.99.0.{len(self._addresses) + 2}")

    def _hosts(self, pod, release):
        lines = ["127.0.0.1 localhost", f"{self.address(pod)} {pod['spec'].get('hostname', pod['metadata']['name'])}"]
        for service in release.objects("services"):
            name, spec = service["metadata"]["name"], service["spec"]
            for member in release.behind(service):
                if spec["clusterIP"] != "None":
                    lines.append(f"{self.address(member)} {name}.{release.namespace}.svc")
                elif spec.get("publishNotReadyAddresses") and member["spec"].get("subdomain") == name:
                    lines.append(f"{self.address(member)} {member['spec']['hostname']}.{name}")
        return "\n".join(lines) + "\n"

    def start(self, pod, release, **volumes):
        """A volume that is not named is an empty folder, or holds its Secret's items."""
        cable = f"pod{len(self._containers)}"
        for volume in (each for each in pod["spec"].get("volumes", []) if "secret" in each):
            volumes[volume["name"]] = folder = self.folder / f"{cable}-{volume['name']}"
            folder.mkdir()
            for item in volume["secret"]["items"]:
                text = release.secret({"name": volume["secret"]["secretName"], "key": item["key"]})
                (folder / item["path"]).write_text(text)
        network = self._network([f"link add eth0 type veth peer {cable} netns {self._hub}"], self.address(pod))
        run("ip", "-n", self._hub, "link", "set", cable, "master", "eth0", "up")
        hosts, variables = self._hosts(pod, release), variables_of(pod, release)
        self._containers.append(Container(pod, variables, network, self.folder / cable, hosts, volumes))
        return self._containers[-1]

    @contextlib.contextmanager
    def inside(self):
        """Puts this thread, and what it starts, on the bridge."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self._hub}") as hub:
            assert setns(hub.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), _CLONE_NEWNET) == 0
