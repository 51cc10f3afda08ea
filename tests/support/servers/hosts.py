"""Machines of our own: namespaces with a name, a /dev/shm and a cable to one switch, which leads nowhere else."""

import contextlib
import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from support.jobs import Job, http, need

PORT = 26000
_CLONE_NEWNET = 0x40000000


class _Namespaces:
    """They last as long as their first process, which ends when this one does."""

    def __init__(self, *kinds):
        self._kinds = kinds
        self._holder = subprocess.Popen(
            [need("unshare"), *kinds, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "the namespaces could not be made"
        self.pid = self._holder.pid

    @property
    def prefix(self):
        return [need("nsenter"), "--target", str(self.pid), *self._kinds]

    def sh(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Host(_Namespaces):
    def __init__(self, network, name, address):
        super().__init__("--net", "--mount", "--uts")
        self.name, self.address, self._switch = name, address, network.switch
        self._switch.sh(f"ip link add {name} master switch up type veth peer name eth0 netns {self.pid}")
        if ":" in address:
            addresses = (
                f"ip link set eth0 addrgenmode none; ip addr add {address}/64 dev eth0 nodad; ip -4 addr flush lo"
            )
        else:
            addresses = f"echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6; ip addr add {address}/24 dev eth0"
        self.sh(
            f"ip link set lo up; {addresses}; ip link set eth0 up; echo {name} > /proc/sys/kernel/hostname;"
            f"mount --bind {network.names} /etc/hosts; mount -t tmpfs -o size=64m none /dev/shm"
        )
        self._clients = ThreadPoolExecutor(32, initializer=self._enter_network)

    def _enter_network(self):
        with open(f"/proc/{self.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0

    def path(self, path):
        """A path of this host, as seen from outside it."""
        return Path(f"/proc/{self.pid}/root{path}")

    @property
    def url(self):
        return f"http://[{self.address}]:{PORT}" if ":" in self.address else f"http://{self.address}:{PORT}"

    def http(self, url, **kwargs):
        return self._clients.submit(http, url, **kwargs).result()

    def unplug(self):
        """Packets vanish, and neither end is told."""
        self._switch.sh(f"ip link set {self.name} nomaster")

    def plug_in(self):
        self._switch.sh(f"ip link set {self.name} master switch")

    def fill(self, folder):
        assert self.path(folder).stat().st_dev != Path(folder).stat().st_dev, "that is not this host's own"
        with contextlib.suppress(OSError), self.path(f"{folder}/filling").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))

    def close(self):
        self._clients.shutdown(cancel_futures=True)
        super().close()


class HostedJob(Job):
    """A command on a host, with the default port and addresses."""

    def __init__(self, host, folder, source, command, prefix=(), **options):
        self.host = host
        defaults = {"DISTOBS_BIND": None, "DISTOBS_PORT": None, "GLOO_SOCKET_IFNAME": "eth0"}
        prefix = [*host.prefix, "env", "--chdir", str(folder), *prefix]
        super().__init__(folder, source, command, prefix=prefix, **defaults | options)

    @property
    def url(self):
        return self.host.url

    def get(self, path, **kwargs):
        def attempt():
            with contextlib.suppress(requests.ConnectionError):
                return [self.host.http(self.url + path, **kwargs)]

        return self.until(attempt, path)[0]

    def diagnosis(self):
        return self.get("/api/v1/diagnosis").json()


class Network:
    def __init__(self, folder, count=2, ipv6=False):
        if os.geteuid() != 0:
            pytest.skip("only root can make namespaces")
        need("ip")
        self.folder, self.names, self._jobs = Path(folder), Path(folder, "hosts"), []
        addresses = {f"node{n}": f"fd00:99::{n + 1}" if ipv6 else f"10.99.0.{n + 1}" for n in range(count)}
        known = {"localhost": "::1" if ipv6 else "127.0.0.1"} | addresses
        lines = [f"{address} {name}\n" for name, address in known.items()]
        self.names.write_text("".join(lines))
        self.switch = _Namespaces("--net")
        self.switch.sh("ip link add switch up type bridge")
        self.hosts = [Host(self, name, address) for name, address in addresses.items()]

    def launch(self, host, source, command, **options):
        self._jobs.append(HostedJob(self.hosts[host], self.folder, source, command, **options))
        return self._jobs[-1]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with contextlib.ExitStack() as stack:
            for each in (self.switch, *self.hosts, *self._jobs):
                stack.callback(each.close)
            if failure:
                print(*(f"--- {job.host.name}\n{job.log}" for job in self._jobs), sep="\n")
