"""The chart on a real API server, and its Pods' commands run for real."""

import json
import shutil
import textwrap

import pytest
import yaml

from support.jobs import PRELUDE, http, until
from support.servers.cluster import CHART, IMAGE, ROOT, Release, container_port, control_plane, crd_folder, run, selects
from support.servers.pods import PodNetwork, variables_of
from support.servers.prometheus import prometheus

JOB = {"enabled": True, "nodes": 2, "args": ["train.py"]}
EXTRAS = {
    "ingress": {"enabled": True, "host": "train.example", "tlsSecret": "certificate"},
    "networkPolicy": {"enabled": True},
    "storage": {"size": "1Gi"},
    "otlp": {"endpoint": "http://collector:4318", "headersSecret": "headers"},
}
# Values, and how many Pods they make.
USES = {
    "monitor": ({"auth": "token"}, 0),
    "job": (IMAGE | EXTRAS | {"job": JOB | {"gpus": 8}}, 2),
    "aggregator": (IMAGE | EXTRAS | {"aggregator": {"enabled": True}}, 1),
}
KINDS = "pods jobs deployments services secrets configmaps ingresses networkpolicies podmonitors servicemonitors prometheusrules"
AWKWARD = ["$(HOME)", "$$ $$$ $x", "a b; 'c' \"d\"\n# e: {{ .Values }}", "", "1e-4", "ü"]
SCRIPT = """
    rank = toy.join()
    model, optimizer = toy.ddp()
    for batch in toy.batches(3):
        toy.train_step(model, optimizer, batch)
    reached("trained", arguments=sys.argv[1:], user=os.getuid(), may_write=[os.access(p, os.W_OK) for p in ("/", os.path.expanduser("~"))])
    gate()
    if os.path.exists(f"raise{rank}"):
        raise KeyError("labels")
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("bare")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def equipped(tmp_path_factory):
    crd_folder()
    with control_plane(tmp_path_factory.mktemp("equipped")) as cluster:
        cluster.add_crds("monitoring.*", "jobset.*", "kubeflow.*", "*_trainjobs.*", "*_trainingruntimes.*")
        yield cluster


@pytest.fixture(scope="module")
def next_version(tmp_path_factory):
    chart = shutil.copytree(CHART, tmp_path_factory.mktemp("next") / "distobs")
    about = yaml.safe_load((chart / "Chart.yaml").read_text())
    (chart / "Chart.yaml").write_text(json.dumps(about | {"version": "99.0.0+next", "appVersion": "99.0.0"}))
    return chart


def names(objects):
    return sorted(each["metadata"]["name"] for each in objects)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["bare", "equipped"])
@pytest.mark.slow
@pytest.mark.xdist_group("test_chart_cluster")  # it asks for its shared cluster by name
def test_each_use_installs_upgrades_and_uninstalls(request, kind, use, next_version):
    (values, count), has_crds = USES[use], kind == "equipped"
    release = Release(request.getfixturevalue(kind), values)
    pods, (secret,) = release.pods(count), release.objects("secrets")
    made = {plural: len(release.objects(plural)) for plural in KINDS.split()}
    if use == "monitor":
        assert (made["podmonitors"], made["prometheusrules"]) == (has_crds, has_crds)
        assert made["configmaps"] == len(list((ROOT / "dashboards").glob("*.json"))) + (not has_crds)
        assert ("distobs/scrape" if has_crds else "prometheus.io/scrape") in release.notes
    else:
        assert (made["servicemonitors"], made["podmonitors"], made["configmaps"]) == (has_crds, 0, 0)
        ((*target, config),) = release.targets()
        assert (*target, config["metrics_path"], config.get("authorization")) == (pods[0], 26000, "/metrics", None)
        (ingress,), (policy,), (claim,) = map(
            release.objects, ["ingresses", "networkpolicies", "persistentvolumeclaims"]
        )
        backend = ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]
        (service,) = (each for each in release.objects("services") if each["metadata"]["name"] == backend["name"])
        (port,) = service["spec"]["ports"]
        assert release.behind(service) == pods[:1]
        assert (port["name"], container_port(pods[0], port["targetPort"])) == (backend["port"]["name"], 26000)
        for pod in pods:
            volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
            assert selects(policy["spec"]["podSelector"], pod["metadata"]["labels"])
            assert volumes["evidence"]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
            assert not any("projected" in volume for volume in volumes.values()), "it has an API token"
            if use == "job":
                assert volumes["shm"]["emptyDir"]["medium"] == "Memory"
                assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}
                assert "--nproc-per-node=8" in pod["spec"]["containers"][0]["command"]

    release.apply(chart=next_version, monitoring={"intervalSeconds": 5})
    (upgraded,) = release.objects("secrets")
    assert (upgraded["data"], upgraded["metadata"]["labels"]["app.kubernetes.io/version"]) == (secret["data"], "99.0.0")
    assert names(release.objects("jobs")) == sorted({p["metadata"]["labels"].get("job-name") for p in pods} - {None})
    assert all(each["metadata"]["generation"] == 1 for each in release.objects("deployments"))

    release.uninstall()
    until(lambda: not any(map(release.objects, KINDS.split())), "the release's objects to go")
    assert len(release.objects("persistentvolumeclaims")) == (use != "monitor")


def test_the_namespaces_refuse_a_pod_that_is_not_restricted(bare):
    refused = bare.kubectl("run", "plain", "--image=trainer", "-n", bare.namespace(), check=False)
    assert 'violates PodSecurity "restricted' in refused.stderr


def test_another_pod_template_replaces_the_job_even_under_the_longest_name(bare):
    values = IMAGE | {"job": JOB | {"env": [{"name": "HOME", "value": "/data"}]}, "aggregator": {"enabled": True}}
    release = Release(bare, values, name="7b." + "x" * 50)
    _, *old = release.pods(3)
    release.apply(job=values["job"] | {"nodes": 3, "args": ["other.py"]})
    until(lambda: not set(names(old)) & set(names(release.objects("pods"))), "the first Job's Pods to go")
    _, *new = release.pods(4)
    variables = [variables_of(pod, release) for pod in (*old, *new)]
    assert {each["HOME"] for each in variables} == {"/data"}
    run_ids = [each["DISTOBS_RUN_ID"] for each in variables]
    assert run_ids == [run_ids[0]] * 2 + [run_ids[-1]] * 3
    assert run_ids[0] != run_ids[-1]


def test_an_existing_secret_reaches_the_pods_and_the_monitor(equipped):
    values = {"aggregator": {"enabled": True}, "auth": "token", "token": {"existingSecret": "mine", "key": "a.b"}}
    release = Release(equipped, IMAGE | values)
    assert not release.objects("secrets")
    equipped.kubectl("create", "secret", "generic", "mine", "--from-literal=a.b=sesame", "-n", release.namespace)
    (pod,) = release.pods(1)
    assert variables_of(pod, release)["DISTOBS_TOKEN"] == "sesame"
    ((*target, config),) = release.targets()
    assert (*target, config["authorization"]) == (pod, 26000, {"credentials": "sesame"})


def pod_templates(document):
    if isinstance(document, dict) and "containers" in document.get("spec", {}):
        return [document]
    parts = document.values() if isinstance(document, dict) else document if isinstance(document, list) else []
    return [template for part in parts for template in pod_templates(part)]


def test_the_examples_suit_their_crds_and_the_default_monitor(equipped):
    (monitor,) = Release(equipped, {}).objects("podmonitors")
    assert monitor["spec"]["namespaceSelector"] == {"any": True}
    apply = ("apply", "--server-side", "--dry-run=server", "--validate=strict", "-f", "-")
    for name in ("jobset", "pytorchjob", "trainjob"):
        text = (ROOT / "examples" / f"{name}.yaml").read_text()
        equipped.kubectl(*apply, given=text)
        assert "containerProt" in equipped.kubectl(*apply, given=text.replace("Port", "Prot"), check=False).stderr
        templates = pod_templates(list(yaml.safe_load_all(text)))
        assert templates
        for template in templates:
            assert selects(monitor["spec"]["selector"], template["metadata"]["labels"])
            assert container_port(template, monitor["spec"]["podMetricsEndpoints"][0]["port"]) == 26000


@pytest.fixture
def network(tmp_path):
    with PodNetwork(tmp_path) as network:
        yield network


@pytest.fixture
def code(tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(SCRIPT))
    shutil.copy(ROOT / "tests" / "faults" / "toy.py", folder)
    return folder


def training(cluster, nodes=2, **values):
    code = {"volumes": [{"name": "code", "emptyDir": {}}], "volumeMounts": [{"name": "code", "mountPath": "/code"}]}
    job = JOB | code | {"nodes": nodes, "workingDir": "/code", "args": ["train.py", *AWKWARD]}
    return Release(cluster, IMAGE | {"job": job, "env": [{"name": "OMP_NUM_THREADS", "value": "1"}]} | values)


def scrape_configs(release, network):
    configs = []
    for pod, port, config in release.targets():
        target = {"targets": [f"{network.address(pod)}:{port}"], "labels": {"path": (path := config["metrics_path"])}}
        configs.append(config | {"job_name": pod["metadata"]["name"] + path, "static_configs": [target]})
    return configs


def trained(code, nodes):
    def said():
        assert all(node.process.poll() is None for node in nodes)
        return len(paths := list(code.glob("trained.*.reached"))) == len(nodes) and paths

    return [json.loads(path.read_text()) for path in until(said, "the ranks to train")]


def assert_scraped_once(query, run_id, path):
    labels = f'{{run_id="{run_id}", path="{path}"}}'
    query(f"count(distobs_steps_total{labels} == 3) >= 2")
    assert sorted(each["metric"]["rank"] for each in query(f"distobs_steps_total{labels}")) == ["0", "1"]
    assert len(query(f"distobs_world_size{labels} == 2")) == 1
    assert "metrics" in {each["metric"]["endpoint"] for each in query(f"distobs_fetch_duration_seconds_count{labels}")}


def assert_probes_pass(pod, network, **options):
    for probe in ("readinessProbe", "livenessProbe"):
        ask = pod["spec"]["containers"][0][probe]["httpGet"]
        address = f"{network.address(pod)}:{container_port(pod, ask['port'])}"
        assert http(f"{ask['scheme'].lower()}://{address}{ask['path']}", **options).ok


def start_test_hook(release, network):
    manifest = release.cluster.helm("get", "hooks", release.name, "-n", release.namespace).stdout
    created = release.cluster.kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", given=manifest)
    return network.start(json.loads(created.stdout), release)


def test_the_pods_train_are_scraped_with_the_token_and_end_with_the_verdict(equipped, network, code, tmp_path):
    release = training(equipped, auth="token", port=9400)
    pods, (run_id,) = release.pods(2), names(release.objects("jobs"))
    nodes = [network.start(pod, release, code=code) for pod in pods]
    configs = scrape_configs(release, network)
    release.apply(podMonitor={"enabled": True})
    configs += scrape_configs(release, network)
    assert [config["metrics_path"] for config in configs] == ["/metrics", "/node/metrics", "/node/metrics"]
    assert release.objects("pods") == pods
    with network.inside(), prometheus(tmp_path, configs) as query:
        for said in trained(code, nodes):
            assert (said["arguments"], said["user"], said["may_write"]) == (AWKWARD, 65532, [False, True])
        assert_scraped_once(query, run_id, "/metrics")
        assert_scraped_once(query, run_id, "/node/metrics")
        assert http(f"http://{network.address(pods[1])}:9400/node/metrics").status_code == 401
        (code / "raise1").touch()
        (code / "end.gate").touch()
        assert [node.wait() for node in nodes] == [1, 1]
        assert query('last_over_time(distobs_finding{kind="rank_died", rank="1"}[5m])')
    for node in nodes:
        assert node.message.startswith(f"distobs: run {run_id} failed")
        assert "CRITICAL  Rank 1 raised KeyError: 'labels'" in node.message
        assert "distobs: warning" not in node.log
    assert list((nodes[0].folder / "evidence" / "incidents" / run_id).glob("incident-*.zip"))


def test_the_aggregator_outlives_the_pods_and_passes_the_test_hook(bare, network, code, tmp_path):
    release = training(bare, aggregator={"enabled": True})
    pods, (run_id,) = release.pods(3), names(release.objects("jobs"))
    server, *nodes = (network.start(pod, release, code=code) for pod in pods)
    configs = scrape_configs(release, network)
    with network.inside(), prometheus(tmp_path, configs) as query:
        trained(code, nodes)
        assert_scraped_once(query, run_id, "/metrics")
        (code / "end.gate").touch()
        assert [node.wait() for node in nodes] == [0, 0]
        assert query(f'distobs_job_state{{run_id="{run_id}", state="finished"}} == 1')
        assert_probes_pass(pods[0], network)
    assert all(node.message.startswith(f"distobs: run {run_id} finished") for node in nodes)
    assert not any("distobs: warning" in each.log for each in (server, *nodes))

    test = start_test_hook(release, network)
    assert test.wait() == 0
    assert f"Run {run_id} is healthy" in test.log


def add_certificate(release, name, host, folder):
    """A Secret as cert-manager makes it."""
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split()
    ca, ca_key, cert, key = (folder / file for file in ("ca.crt", "ca.key", "tls.crt", "tls.key"))
    run("openssl", *new, "-subj", "/CN=authority", "-keyout", ca_key, "-out", ca)
    signed = ("-CA", ca, "-CAkey", ca_key, "-addext", f"subjectAltName=DNS:{host}")
    run("openssl", *new, "-subj", "/CN=job", *signed, "-keyout", key, "-out", cert)
    files = (f"--from-file={path}" for path in (ca, cert, key))
    release.cluster.kubectl("create", "secret", "generic", name, *files, "-n", release.namespace)


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_with_a_certificate_agents_monitors_probes_and_the_test_hook_speak_tls(equipped, network, code, tmp_path):
    tls = {"existingSecret": "mine", "caKey": "ca.crt", "serverName": "train.example"}
    release = training(equipped, nodes=1, aggregator={"enabled": True}, tls=tls)
    add_certificate(release, "mine", "train.example", tmp_path)
    pods = release.pods(2)
    server, node = (network.start(pod, release, code=code) for pod in pods)
    configs = scrape_configs(release, network)
    release.apply(podMonitor={"enabled": True})
    configs += scrape_configs(release, network)
    assert [config["scheme"] for config in configs] == ["https"] * 3
    with network.inside(), prometheus(tmp_path, configs) as query:
        trained(code, [node])
        query("count(distobs_steps_total == 3) == 2 and count(up == 1) == 3")  # through the aggregator, and directly
        assert_probes_pass(pods[0], network, verify=False)  # as the kubelet asks
    test = start_test_hook(release, network)
    assert test.wait() == 0
    assert not any("distobs: warning" in each.log for each in (server, node))
    release.apply(tls=tls | {"serverName": "other.example"})
    test = start_test_hook(release, network)
    assert (test.wait(), "Hostname mismatch" in test.log) == (1, True)
