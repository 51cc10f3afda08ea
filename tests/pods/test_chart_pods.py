"""The chart's Pods on a real kubelet, at the restricted level. The training image has torch and no distobs."""

import json
import re
import shlex
import subprocess

import pytest
import yaml

from support.jobs import http, need, until
from support.servers.cluster import CHART, ROOT, Release, run
from support.servers.otlp import Sink
from support.servers.pods import DISTOBS_IMAGE, NODE_ADDRESS, TRAINING_IMAGE, Steering
from support.servers.prometheus import prometheus

pytestmark = pytest.mark.slow
IMAGES = {"image": TRAINING_IMAGE, "distobsImage": DISTOBS_IMAGE}
AWKWARD = ["$(HOME)", "$$ $$$ $x", "a b; 'c' \"d\"\n# e: {{ .Values }}", "", "1e-4", "ü"]
VERDICT = "CRITICAL  Rank 1 raised KeyError: 'labels'"


@pytest.fixture
def steering(volume):
    return Steering(volume)


@pytest.fixture
def install(node, volume, steering):
    def start(job=(), namespace=None, **values):
        job = {"enabled": True, "nodes": 2, "args": ["train.py", *AWKWARD], "env": [steering.variable], **dict(job)}
        namespace = namespace or node.namespace()
        node.provide(namespace, "train-distobs", volume)
        return Release(node, IMAGES | {"job": job, "storage": {"size": "1Gi"}} | values, namespace=namespace)

    return start


def run_id_of(release):
    (job,) = release.objects("jobs")
    return job["metadata"]["name"]


def scrape_configs(release):
    configs = []
    for pod, port, config in release.targets():
        way = config["metrics_path"] + "".join(config.get("params", {}).get("level", []))
        target = {"targets": [f"{pod['status']['podIP']}:{port}"], "labels": {"way": way}}
        configs.append(config | {"job_name": pod["metadata"]["name"] + way, "static_configs": [target]})
    return configs


def assert_scraped_once(query, run_id, way):
    labels = f'{{run_id="{run_id}", way="{way}"}}'
    query(f"count(distobs_steps_total{labels} == 3) >= 2")
    assert sorted(each["metric"]["rank"] for each in query(f"distobs_steps_total{labels}")) == ["0", "1"]
    assert len(query(f"distobs_world_size{labels} == 2")) == 1
    assert "metrics" in {
        each["metric"]["endpoint"] for each in query(f"distobs_fetch_duration_seconds_count{labels} > 0")
    }


@pytest.mark.usefixtures("monitors")
def test_the_commands_of_the_page_and_the_verdict_on_the_pod_that_is_left(node, volume, steering, tmp_path):
    page = (ROOT / "docs" / "kubernetes.md").read_text()
    install, doctor, forward, messages, monitor = re.findall(r"^(?:helm|kubectl) .*", page, re.MULTILINE)
    values = yaml.safe_load(re.search(r"# llama.yaml\n(.*?)```", page, re.DOTALL)[1])
    values["job"] |= {"processesPerNode": 1, "env": [steering.variable]}  # its GPUs are only pretended
    (tmp_path / "llama.yaml").write_text(json.dumps(values | IMAGES))
    (tmp_path / "helm").symlink_to(CHART.parent)
    namespace = node.namespace()
    node.provide(namespace, "llama-distobs", volume)

    def typed(line):
        program, *arguments = shlex.split(line, comments=True)
        return {"args": [need(program), "-n", namespace, *arguments], "env": node.environ, "cwd": tmp_path}

    def output(line):
        return subprocess.check_output(**typed(line), text=True)

    output(monitor)
    assert node.objects(namespace, "podmonitors") and node.objects(namespace, "prometheusrules")
    output(install)
    first, second = node.running(namespace, 2)
    steering.trained(2)
    (announced,) = until(lambda: re.findall(r"watching 2 ranks at (\S+)", first.log), "the address")
    fetch = f"import urllib.request; print(urllib.request.urlopen('{announced}/metrics').read())"
    assert "distobs_world_size" in second.exec("python3", "-c", fetch).stdout
    until(lambda: "2 ranks" in subprocess.run(**typed(doctor), capture_output=True, text=True).stdout, "a verdict")
    with subprocess.Popen(**typed(forward), stdout=subprocess.PIPE) as forwarding:
        try:
            forwarding.stdout.readline()
            assert "llama-distobs" in http("http://localhost:26000/").text
        finally:
            forwarding.kill()

    steering.go_on("raise1")
    endings = [pod.wait() for pod in (first, second)]
    assert all(status and VERDICT in message and " failed after " in message for status, message in endings), endings
    for pod in (first, second):
        pod.release()
    assert VERDICT in output(messages)
    (bundle,) = re.findall(r"Evidence: distobs doctor /var/lib/distobs/(\S+)", endings[0][1])
    assert (
        bundle.startswith(f"{namespace}/")
        and "KeyError" in run("distobs", "doctor", volume / bundle, check=False).stdout
    )


@pytest.mark.usefixtures("monitors")
def test_the_image_is_left_alone_and_each_way_of_scraping_sees_the_job_and_its_end(node, install, steering, tmp_path):
    ingress = {"enabled": True, "host": "train.example", "tlsSecret": "certificate"}
    release = install(auth="token", port=9400, ingress=ingress)
    pods, run_id = node.running(release.namespace, 2), run_id_of(release)
    configs = scrape_configs(release)
    for change in ({"podMonitor": {"enabled": True}}, {"monitoring": {"level": "job", "sampleLimit": 1500}}):
        release.apply(**change)
        configs += scrape_configs(release)
    with prometheus(tmp_path, configs) as query:
        for said in steering.trained(2):
            assert (said["arguments"], said["user"], said["may_write"]) == (AWKWARD, 65532, [False, True])
            assert said["path"][:2] == ["/srv/app", "/srv/lib"] and not said["has_our_libraries"]
        assert_scraped_once(query, run_id, "/metrics")
        assert_scraped_once(query, run_id, "/node/metrics")
        query('count(up{way="/node/metricsjob"} == 1) == 2 and count(distobs_world_size{way="/node/metricsjob"}) == 1')
        assert not query('distobs_steps_total{way="/node/metricsjob"}', wait=False)
        assert {each["metric"]["url"] for each in query("distobs_job_info")} == {"https://train.example"}
        assert http(f"http://{pods[1].address}:9400/node/metrics").status_code == 401
        assert not any("distobs: warning" in pod.log for pod in pods)
        steering.go_on()
        for status, message in (pod.wait() for pod in pods):
            assert status == 0 and message.startswith(f"distobs: run {run_id} finished")
        assert query('max_over_time(distobs_job_state{state="finished"}[5m]) == 1')


def test_replaced_pods_are_the_next_attempt_with_traces_of_their_own(node, install, steering):
    with Sink(host=NODE_ADDRESS) as sink:
        path = {"name": "PYTHONPATH", "value": "$(HOME)/mine:/srv/lib"}
        release = install({"backoffLimit": 2}, otlp={"endpoint": sink.url}, env=[path])
        pods = node.running(release.namespace, 2)
        assert all(said["path"][1:3] == ["/tmp/mine", "/srv/lib"] for said in steering.trained(2))
        steering.go_on("raise1")
        assert all(pod.wait()[0] for pod in pods)
        first_traces = {span.trace for span in sink.spans}
        first_spans = len(sink.spans)
        steering.trained(2, attempt=1)
        pods = node.running(release.namespace, 2)
        restarts = f'distobs_restarts_total{{run_id="{run_id_of(release)}"}} 1'
        until(lambda: restarts in http(f"http://{pods[0].address}:26000/metrics").text, "the restart")
        steering.go_on(attempt=1)
        status, message = pods[0].wait()
    assert status == 0 and " finished after " in message and "1 restart)" in message
    second_traces = {span.trace for span in sink.spans[first_spans:]}
    assert first_traces and second_traces and not first_traces & second_traces
    assert {span.resource["k8s.namespace.name"] for span in sink.spans} == {release.namespace}


def test_abort_after_ends_a_hang_whose_line_py_spy_has_read(node, install, steering):
    user = {"runAsUser": 4321, "runAsGroup": 4321, "fsGroup": None}
    settings = {"stall_after": 5, "hang_after": 30, "abort_after": 5}
    release = install({"nodes": 1, "processesPerNode": 2}, settings=settings, podSecurityContext=user)
    (pod,) = node.running(release.namespace, 1)
    assert [said["user"] for said in steering.trained(2)] == [4321, 4321]
    steering.go_on("hang1")
    until(lambda: "Rank 1 is asleep" in pod.log, "the finding")
    pid = steering.trained(2)[1]["pid"]
    assert pod.exec("bash", "-c", f"kill -STOP {pid}").returncode == 0  # so that only py-spy can read its stack
    assert "train.py" in pod.exec("distobs", "stacks", "--ranks", "1").stdout
    status, message = pod.wait()
    assert status and " was aborted after " in message and "CRITICAL  Rank 1" in message


def test_the_copied_python_needs_nothing_of_the_training_image_but_an_old_glibc(node, install):
    (pod,) = node.running(install({"nodes": 1}).namespace, 1)
    loads = "import grpc, ssl, distobs.service.agent; print(open('/proc/self/maps').read())"
    maps = pod.exec("/distobs/python/bin/python3", "-I", "-c", loads).stdout
    borrowed = set(re.findall(r" /(?:usr/)?lib\S*/([\w+]+)[^/\s]*\.so", maps))
    assert "/distobs/python/lib/libstdc++" in maps
    assert {"libc"} <= borrowed <= {"ld", "libc", "libdl", "libm", "libpthread", "librt", "libutil"}
    needed = pod.exec("grep", "-rhoaE", r"GLIBC_2\.[0-9]+", "/distobs").stdout.split()
    assert max(int(each.partition(".")[2]) for each in needed) <= 28


def add_certificate(release, name, host, folder):
    """A Secret as cert-manager makes it."""
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split()
    ca, ca_key, cert, key = (folder / file for file in ("ca.crt", "ca.key", "tls.crt", "tls.key"))
    run("openssl", *new, "-subj", "/CN=authority", "-keyout", ca_key, "-out", ca)
    signed = ("-CA", ca, "-CAkey", ca_key, "-addext", f"subjectAltName=DNS:{host}")
    run("openssl", *new, "-subj", "/CN=job", *signed, "-keyout", key, "-out", cert)
    files = (f"--from-file={path}" for path in (ca, cert, key))
    release.cluster.kubectl("create", "secret", "generic", name, *files, "-n", release.namespace)


def helm_test(release):
    return release.cluster.helm("test", release.name, "-n", release.namespace, check=False)


@pytest.mark.usefixtures("monitors")
def test_with_a_certificate_the_aggregator_is_ready_passes_its_test_and_outlives_the_job(
    node, install, steering, tmp_path
):
    tls = {"existingSecret": "mine", "caKey": "ca.crt", "serverName": "train.example"}
    release = install(aggregator={"enabled": True}, tls=tls)
    add_certificate(release, "mine", "train.example", tmp_path)
    server, *pods = node.running(release.namespace, 3)
    node.kubectl("wait", "--for=condition=Ready", "--timeout=3m", "-n", release.namespace, f"pod/{server.name}")
    run_id, configs = run_id_of(release), scrape_configs(release)
    release.apply(podMonitor={"enabled": True})
    configs += scrape_configs(release)
    assert [config["scheme"] for config in configs] == ["https"] * 4
    with prometheus(tmp_path, configs) as query:
        steering.trained(2)
        assert_scraped_once(query, run_id, "/metrics")
        query("count(up == 1) == 4")
        steering.go_on()
        for status, message in (pod.wait() for pod in pods):
            assert status == 0 and message.startswith(f"distobs: run {run_id} finished")
        assert query(f'distobs_job_state{{run_id="{run_id}", state="finished"}} == 1')
    assert not any("distobs: warning" in pod.log for pod in (server, *pods))
    assert helm_test(release).returncode == 0
    release.apply(tls=tls | {"serverName": "other.example"})
    assert helm_test(release).returncode != 0
    assert "Hostname mismatch" in node.kubectl("logs", "train-distobs-test", "-n", release.namespace).stdout


def test_an_image_that_holds_distobs_needs_no_other(node, install, steering, volume):
    release = install({"nodes": 1}, image={"repository": "localhost/rebuilt", "tag": "test"}, distobsImage={})
    (pod,) = node.running(release.namespace, 1)
    assert "initContainers" not in pod.created["spec"]
    steering.trained(1)
    assert helm_test(release).returncode == 0
    steering.go_on("raise0")
    status, message = pod.wait()
    assert status == 1 and "CRITICAL  Rank 0 raised KeyError" in message
    assert list(volume.glob(f"incidents/{run_id_of(release)}/incident-*.zip"))


def test_the_values_for_infiniband_give_a_pod_the_hosts_network_and_the_right_to_lock_memory(node, install, steering):
    values = yaml.safe_load(re.search(r"# infiniband.yaml\n(.*?)```", (CHART / "README.md").read_text(), re.DOTALL)[1])
    release = install(values.pop("job") | {"nodes": 1}, node.namespace("privileged"), **values)
    (pod,) = node.running(release.namespace, 1)
    steering.trained(1)
    assert pod.address == NODE_ADDRESS
    assert int(pod.exec("grep", "CapEff", "/proc/1/status").stdout.split()[1], 16) == 1 << 14  # only CAP_IPC_LOCK
    steering.go_on()
    status, message = pod.wait()
    assert status == 0 and " finished after " in message
