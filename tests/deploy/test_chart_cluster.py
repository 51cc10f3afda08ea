"""The chart on a real API server. tests/pods runs its Pods."""

import json
import shutil

import pytest
import yaml

from support.jobs import until
from support.servers.cluster import (
    CHART,
    IMAGE,
    IMAGES,
    ROOT,
    Release,
    container_port,
    control_plane,
    crd_folder,
    pod_templates,
    selects,
)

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
    "job": (IMAGES | EXTRAS | {"job": JOB | {"gpus": 8}}, 2),
    "aggregator": ({"distobsImage": IMAGES["distobsImage"]} | EXTRAS | {"aggregator": {"enabled": True}}, 1),
}
KINDS = "pods jobs deployments services secrets configmaps ingresses networkpolicies podmonitors servicemonitors prometheusrules"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("bare")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def equipped(tmp_path_factory):
    crd_folder()
    with control_plane(tmp_path_factory.mktemp("equipped")) as cluster:
        cluster.add_crds(
            "monitoring.*", "jobset.*", "kubeflow.*", "*_trainjobs.*", "*_trainingruntimes.*", "*_rayjobs.*"
        )
        yield cluster


@pytest.fixture(scope="module")
def next_version(tmp_path_factory):
    chart = shutil.copytree(CHART, tmp_path_factory.mktemp("next") / "distobs")
    about = yaml.safe_load((chart / "Chart.yaml").read_text())
    (chart / "Chart.yaml").write_text(json.dumps(about | {"version": "99.0.0+next", "appVersion": "99.0.0"}))
    return chart


def names(objects):
    return sorted(each["metadata"]["name"] for each in objects)


def variables_of(pod, release):
    """Those that are text or come from a Secret."""
    variables = {}
    for entry in pod["spec"]["containers"][0]["env"]:
        reference = entry.get("valueFrom", {}).get("secretKeyRef")
        variables[entry["name"]] = release.secret(reference) if reference else entry.get("value")
    return variables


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


@pytest.mark.parametrize("images", [IMAGES, IMAGE], ids=["injected", "in the image"])
def test_neither_an_ingress_nor_another_backoff_limit_ends_a_running_job(bare, images):
    release = Release(bare, images | {"job": JOB})
    pods = release.pods(2)
    release.apply(ingress=EXTRAS["ingress"], job=JOB | {"backoffLimit": 4})
    (job,) = release.objects("jobs")
    assert (job["spec"]["backoffLimit"], names(release.objects("pods"))) == (4, names(pods))
    release.apply(job=JOB | {"backoffLimit": 4, "args": ["other.py"]})
    until(lambda: not set(names(pods)) & set(names(release.objects("pods"))), "the first Job's Pods to go")
    pod, _ = release.pods(2)
    assert variables_of(pod, release)["DISTOBS_PUBLIC_URL"] == "https://train.example"
    assert pod["metadata"]["annotations"]["batch.kubernetes.io/job-index-failure-count"] == "0"
    release.apply(ingress={"enabled": False})
    assert pod in release.objects("pods")


def test_an_existing_secret_reaches_the_pods_and_the_monitor(equipped):
    values = {"aggregator": {"enabled": True}, "auth": "token", "token": {"existingSecret": "mine", "key": "a.b"}}
    release = Release(equipped, IMAGE | values)
    assert not release.objects("secrets")
    equipped.kubectl("create", "secret", "generic", "mine", "--from-literal=a.b=sesame", "-n", release.namespace)
    (pod,) = release.pods(1)
    assert variables_of(pod, release)["DISTOBS_TOKEN"] == "sesame"
    ((*target, config),) = release.targets()
    assert (*target, config["authorization"]) == (pod, 26000, {"credentials": "sesame"})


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


def test_the_examples_pods_meet_the_restricted_level(bare):
    namespace = bare.namespace()
    templates = [each for path in (ROOT / "examples").glob("*.yaml") for each in pod_templates(documents(path.stem))]
    assert len(templates) == 7
    for template in templates:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "example"}, "spec": template["spec"]}
        bare.kubectl(
            "create", "--dry-run=server", "--warnings-as-errors", "-n", namespace, "-f", "-", given=json.dumps(pod)
        )


def documents(name):
    return list(yaml.safe_load_all((ROOT / "examples" / f"{name}.yaml").read_text()))


def test_the_rayjob_suits_its_crd(equipped):
    if not list(crd_folder().glob("ray.io_rayjobs.*")):
        pytest.skip("KubeRay's CRD is not at hand (TEST_SHARED_DATA)")
    path = "/apis/ray.io/v1/namespaces/default/rayjobs?dryRun=All&fieldValidation=Strict"
    (rayjob,) = documents("rayjob")
    assert (reply := equipped.api(path, "POST", json=rayjob)).ok, reply.text
    misspelt = json.loads(json.dumps(rayjob).replace("containerPort", "containerProt"))
    assert "containerProt" in equipped.api(path, "POST", json=misspelt).text
