"""A real Kubernetes control plane on loopback. It has no scheduler and no kubelet, so Pods stay Pending: see pods.py."""

import base64
import contextlib
import gzip
import json
import os
import secrets
import subprocess
from pathlib import Path

import pytest
import requests

from support.jobs import need, until
from support.ports import free_port

ROOT = Path(__file__).resolve().parents[3]
CHART = ROOT / "helm" / "distobs"
IMAGE = {"image": {"repository": "trainer", "tag": "1.0"}}  # alone, it must hold distobs
IMAGES = IMAGE | {"distobsImage": {"repository": "distobs", "tag": "0.1"}}
_CONTROLLERS = "job,deployment,replicaset,serviceaccount,garbagecollector"
_GROUPS = {
    "batch/v1": "jobs",
    "apps/v1": "deployments",
    "networking.k8s.io/v1": "ingresses networkpolicies",
    "monitoring.coreos.com/v1": "podmonitors servicemonitors prometheusrules",
}


def run(program, *arguments, given=None, check=True, env=None):
    command = [need(program), *map(str, arguments)]
    done = subprocess.run(command, input=given or "", env=os.environ | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stderr + done.stdout
    return done


def selects(selector, labels):
    """For a label selector, or for a Service's plain map."""
    if not {"matchLabels", "matchExpressions"} & set(selector):
        selector = {"matchLabels": selector}
    expressions = selector.get("matchExpressions", [])
    assert all(each["operator"] == "In" for each in expressions)
    wanted = selector.get("matchLabels", {}).items()
    return wanted <= labels.items() and all(labels.get(each["key"]) in each["values"] for each in expressions)


def container_port(pod, name):
    (container,) = pod["spec"]["containers"]
    return next(port["containerPort"] for port in container["ports"] if port.get("name") == name)


def pod_templates(document):
    if isinstance(document, dict) and "containers" in document.get("spec", {}):
        return [document]
    parts = document.values() if isinstance(document, dict) else document if isinstance(document, list) else []
    return [template for part in parts for template in pod_templates(part)]


def crd_folder():
    folder = Path(os.environ.get("TEST_SHARED_DATA") or os.devnull, "kubernetes", "crds")
    return folder if folder.is_dir() else pytest.skip("the CRDs are not at hand (TEST_SHARED_DATA)")


class Cluster:
    def __init__(self, folder):
        self.folder, self.url, self._processes = folder, f"https://127.0.0.1:{free_port()}", []
        self.environ = os.environ | {"KUBECONFIG": f"{folder}/kubeconfig", "KUBECACHEDIR": f"{folder}/cache"}
        self._token = secrets.token_hex(16)

    def start(self):
        folder, key, certificate = self.folder, f"{self.folder}/key", f"{self.folder}/certificate"
        options = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        run("openssl", *options.split(), "-keyout", key, "-out", certificate)
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": certificate}}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        }
        (folder / "kubeconfig").touch(0o600)
        (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            "etcd", data_dir=folder / "etcd", listen_client_urls=client, advertise_client_urls=client,
            listen_peer_urls=peer, initial_advertise_peer_urls=peer, initial_cluster=f"default={peer}",
        )  # fmt: skip
        self._spawn(
            "kube-apiserver", etcd_servers=client, bind_address="127.0.0.1", secure_port=self.url.rpartition(":")[2],
            advertise_address="127.0.0.1", endpoint_reconciler_type="none", tls_cert_file=certificate,
            tls_private_key_file=key, token_auth_file=folder / "tokens", authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24", service_account_issuer="test", service_account_key_file=key,
            service_account_signing_key_file=key,
        )  # fmt: skip
        self._await("/readyz")
        self._spawn(
            "kube-controller-manager", kubeconfig=folder / "kubeconfig", secure_port=0, leader_elect="false",
            controllers=_CONTROLLERS,
        )  # fmt: skip

    def _spawn(self, program, **flags):
        command = [need(program), *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
        with (self.folder / f"{program}.log").open("w") as log:
            self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log))

    def stop(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def api(self, path, method="GET", **options):
        with requests.Session() as session:
            session.trust_env, session.verify = False, f"{self.folder}/certificate"
            session.headers["Authorization"] = f"Bearer {self._token}"
            return session.request(method, self.url + path, timeout=60, **options)

    def _await(self, path):
        def answers():
            assert all(process.poll() is None for process in self._processes), f"see the logs in {self.folder}"
            with contextlib.suppress(requests.ConnectionError):
                return self.api(path).ok

        until(answers, path)

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self.environ, **options)

    def helm(self, *arguments, **options):
        return run("helm", *arguments, env=self.environ, **options)

    def add_crds(self, *patterns):
        for path in (path for pattern in patterns for path in sorted(crd_folder().glob(pattern))):
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            reply = self.api(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                "POST",
                data=content,
                headers={"Content-Type": "application/yaml"},
            )
            assert reply.ok, reply.text
            spec = reply.json()["spec"]
            self._await(f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}")

    def namespace(self, level="restricted"):
        """A new one that enforces that level of Pod Security."""
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        reply = self.api("/api/v1/namespaces", "POST", json={"metadata": {"generateName": "test-", "labels": labels}})
        name = reply.json()["metadata"]["name"]
        self._await(f"/api/v1/namespaces/{name}/serviceaccounts/default")
        return name

    def objects(self, namespace, plural):
        group = next((f"apis/{group}" for group, plurals in _GROUPS.items() if plural in plurals.split()), "api/v1")
        reply = self.api(f"/{group}/namespaces/{namespace}/{plural}")
        return [] if reply.status_code == 404 else reply.json()["items"]


class Release:
    """Of the chart, alone in its namespace."""

    def __init__(self, cluster, values, name="train", chart=CHART, namespace=None):
        self.cluster, self.name, self.namespace, self.values = cluster, name, namespace or cluster.namespace(), values
        self.notes = self.apply(verb="install", chart=chart)

    def apply(self, verb="upgrade", chart=CHART, **changes):
        self.values = self.values | changes
        done = self.cluster.helm(verb, self.name, chart, "-n", self.namespace, "-f", "-", given=json.dumps(self.values))
        assert "PodSecurity" not in done.stderr
        return done.stdout

    def uninstall(self):
        self.cluster.helm("uninstall", self.name, "-n", self.namespace)

    def objects(self, plural):
        found = self.cluster.objects(self.namespace, plural)
        return [each for each in found if each.get("type") != "helm.sh/release.v1"]

    def pods(self, count):
        """Waits for them: `helm install` succeeds even if none is admitted. The aggregator's comes first."""
        until(lambda: len(self.objects("pods")) == count, f"{count} Pods")
        return sorted(self.objects("pods"), key=lambda pod: pod["spec"].get("hostname", ""))

    def secret(self, reference):
        (secret,) = (each for each in self.objects("secrets") if each["metadata"]["name"] == reference["name"])
        return base64.b64decode(secret["data"][reference["key"]]).decode()

    def behind(self, service):
        return [pod for pod in self.objects("pods") if selects(service["spec"]["selector"], pod["metadata"]["labels"])]

    def targets(self):
        """What the monitors, or else the annotations, tell Prometheus to scrape: Pod, port and scrape config."""
        found = []

        def add(pods, port, endpoint, monitor):
            config = self._scrape_config(endpoint) | {"sample_limit": monitor["spec"].get("sampleLimit", 0)}
            found.extend((pod, container_port(pod, port), config) for pod in pods)

        for monitor in self.objects("podmonitors"):
            pods = [p for p in self.objects("pods") if selects(monitor["spec"]["selector"], p["metadata"]["labels"])]
            for endpoint in monitor["spec"]["podMetricsEndpoints"]:
                add(pods, endpoint["port"], endpoint, monitor)
        for service in self.objects("services"):
            ports, said = service["spec"]["ports"], service["metadata"].get("annotations", {})
            for monitor in self.objects("servicemonitors"):
                if selects(monitor["spec"]["selector"], service["metadata"]["labels"]):
                    for endpoint in monitor["spec"]["endpoints"]:
                        (port,) = (port for port in ports if port["name"] == endpoint["port"])
                        add(self.behind(service), port["targetPort"], endpoint, monitor)
            if said.get("prometheus.io/scrape") == "true":
                config = {"metrics_path": said["prometheus.io/path"], "scheme": said["prometheus.io/scheme"]}
                found.extend((pod, int(said["prometheus.io/port"]), config) for pod in self.behind(service))
        return found

    def _scrape_config(self, endpoint):
        """As the operator writes it: its own target labels come before the monitor's relabelings."""
        labels = {
            "namespace": self.namespace,
            "pod": "p",
            "service": "s",
            "container": "c",
            "endpoint": endpoint["port"],
        }
        relabelings = [{"target_label": name, "replacement": value} for name, value in labels.items()]
        config = {"metrics_path": endpoint["path"], "scheme": endpoint.get("scheme", "http")}
        config |= {
            "params": endpoint.get("params", {}),
            "honor_labels": endpoint["honorLabels"],
            "relabel_configs": relabelings + endpoint.get("relabelings", []),
        }
        if "authorization" in endpoint:
            config["authorization"] = {"credentials": self.secret(endpoint["authorization"]["credentials"])}
        if tls := endpoint.get("tlsConfig"):
            (path := self.cluster.folder / f"{self.namespace}.pem").write_text(self.secret(tls["ca"]["secret"]))
            config["tls_config"] = {"ca_file": str(path), "server_name": tls["serverName"]}
        return config


@contextlib.contextmanager
def control_plane(folder):
    cluster = Cluster(folder)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()
