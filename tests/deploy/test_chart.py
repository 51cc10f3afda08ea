"""What Helm makes of the chart without a cluster, and the termination message."""

import json
import os
import re
import shlex
import tarfile

import pytest
import yaml

import distobs
from distobs import config
from distobs.service.output.termination_log import TerminationLog
from support.servers.cluster import CHART, IMAGE, IMAGES, ROOT, run

JOB = IMAGES | {"job": {"enabled": True, "args": ["train.py"]}}
AGGREGATOR = IMAGE | {"aggregator": {"enabled": True}}
ON, OFF = {"enabled": True}, {"enabled": False}
CRDS = [
    f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "ServiceMonitor", "PrometheusRule")
]
DOCS_URL = "{{ $externalLabels.distobs_docs_url }}"
SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def template(values, *options, chart=CHART, name="train", check=True):
    return run("helm", "template", name, chart, "-f", "-", *options, given=json.dumps(values), check=check)


def render(values, *options, **keywords):
    return [each for each in yaml.safe_load_all(template(values, *options, **keywords).stdout) if each]


def of_kind(kind, objects):
    return [each for each in objects if each["kind"] == kind]


def rule_groups():
    paths = (ROOT / "dashboards" / "rules" / f"{name}.yaml" for name in ("recording", "alerts"))
    return [group for path in paths for group in yaml.safe_load(path.read_text())["groups"]]


@pytest.mark.parametrize("values", [{}, JOB, AGGREGATOR], ids=["monitor", "job", "aggregator"])
def test_each_use_lints_and_needs_no_rbac(values):
    run("helm", "lint", "--strict", CHART, "-f", "-", given=json.dumps(values))
    assert not [each for each in render(values, *CRDS) if re.search("Role|ServiceAccount", each["kind"])]


def test_the_readmes_install_commands_make_what_it_says(monkeypatch):
    monkeypatch.chdir(ROOT)
    readme = (CHART / "README.md").read_text().replace("\\\n", "")
    # `template` takes the arguments of `install`, and needs no cluster.
    monitor, train = (
        [each for each in yaml.safe_load_all(run("helm", "template", *shlex.split(arguments), *CRDS).stdout) if each]
        for arguments in re.findall(r"^helm install (.*)", readme, re.MULTILINE)
    )
    assert {each["kind"] for each in monitor} == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    for selected in of_kind("PodMonitor", monitor) + of_kind("PrometheusRule", monitor):
        assert selected["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    (job,) = of_kind("Job", train)
    pod = job["spec"]["template"]["spec"]
    (trainer,) = pod["containers"]
    assert (job["spec"]["completions"], trainer["resources"]["limits"]) == (2, {"nvidia.com/gpu": 8})
    assert trainer["image"] == "your-training-image:latest"
    assert pod["initContainers"][0]["image"].startswith("your-registry/distobs:")
    assert [*trainer["command"], *trainer.get("args", [])][-1] == "train.py"


def test_the_package_holds_the_projects_dashboards_and_rules(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    package = tmp_path / f"distobs-{distobs.__version__}.tgz"
    boards = {path.name: path.read_text() for path in (ROOT / "dashboards").glob("*.json")}
    with tarfile.open(package) as archive:
        packed = {name.partition("/dashboards/")[2] for name in archive.getnames()} - {""}
    assert packed == {*boards, "rules/alerts.yaml", "rules/recording.yaml"}
    objects = render({}, *CRDS, chart=package)
    maps = of_kind("ConfigMap", objects)
    assert {name: text for each in maps for name, text in each["data"].items()} == boards
    assert {each["metadata"]["labels"]["grafana_dashboard"] for each in maps} == {"1"}
    assert [each["spec"]["groups"] for each in of_kind("PrometheusRule", objects)] == [rule_groups()]


def test_without_the_crd_the_rules_are_a_file_for_prometheus_with_the_runbooks_address(tmp_path):
    (rules,) = render({"rules": {"docsUrl": "https://docs.example/it's/a&b"}, "dashboards": OFF})
    (tmp_path / "rules.yaml").write_text(text := rules["data"]["distobs.yaml"])
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    original = json.dumps(rule_groups())
    assert DOCS_URL in original
    assert yaml.safe_load(text)["groups"] == json.loads(original.replace(DOCS_URL, "https://docs.example/it's/a&b/"))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"jobb": ON}, "jobb"),
        ({"job": {"nodez": 2}}, "nodez"),
        ({"settings": {"hang_afte": 2}}, "hang_afte"),
        ({"settings": {"hang_after": "soon"}}, "hang_after"),
        ({"job": {"args": ["train.py", 0.0001]}}, "want string"),
        ({"job": JOB["job"]}, "image.repository"),
        ({"aggregator": ON, "image": {"repository": "trainer"}}, "image.tag"),
        (JOB | {"distobsImage": {"repository": "distobs"}}, "distobsImage.tag"),
        (JOB | {"image": {}}, "your training image"),
        (JOB | {"scrapeAnnotations": ON, "monitoring": {"sampleLimit": 5}}, "sample_limit"),
        (IMAGE | {"job": ON}, "job.args"),
        (JOB | {"podMonitor": ON, "serviceMonitor": ON}, "twice"),
        (JOB | {"podMonitor": ON, "scrapeAnnotations": ON}, "twice"),
        (IMAGE | {"job": JOB["job"] | {"podLabels": {"distobs/scrape": "true"}}}, "twice"),
        (AGGREGATOR | {"podMonitor": ON}, "twice"),
        (JOB | {"port": 29500}, "must differ"),
        (JOB | {"ingress": ON}, "ingress.host"),
        (JOB | {"storage": {"size": "1Gi", "existingClaim": "mine"}}, "not both"),
        ({"serviceMonitor": ON}, "has no Pods"),
        ({"tls": {"caKey": "ca.crt"}}, "tls.existingSecret"),
    ],
)
def test_bad_values_are_refused_with_the_reason(values, reason):
    done = template(values, *CRDS, check=False)
    assert done.returncode != 0
    assert reason in done.stderr


@pytest.mark.parametrize(
    ("values", "options", "ways"),
    [
        ({}, CRDS, ["ServiceMonitor"]),
        ({"serviceMonitor": OFF}, CRDS, ["PodMonitor"]),
        ({"scrapeAnnotations": ON}, CRDS, ["Service"]),
        ({}, [], ["Service"]),
        ({"scrapeAnnotations": OFF}, [], []),
    ],
)
def test_a_job_is_scraped_in_one_way_and_the_way_does_not_restart_it(values, options, ways):
    objects = render(JOB | values, *options)
    assert [each["kind"] for each in objects if "Monitor" in each["kind"] or "prometheus.io" in str(each)] == ways
    assert of_kind("Job", objects) == of_kind("Job", render(JOB))


def test_long_release_names_stay_apart():
    first, second = ({each["metadata"]["name"] for each in render(JOB, name="x" * 52 + end)} for end in "ab")
    assert not first & second
    assert max(map(len, first)) <= 63 - len("-99999")


def test_settings_and_otlp_reach_the_job_as_distobs_reads_them():
    settings = {
        "hang_after": 10_000_000,
        "straggler_share": 0.5,
        "registry": True,
        "run_id": "1e3",
        "keep_dumps": 2_000_000,
    }
    values = {"settings": settings, "otlp": {"endpoint": "http://collector:4317", "protocol": "grpc"}}
    (job,) = of_kind("Job", render(JOB | values))
    variables = {
        each["name"]: each.get("value", "") for each in job["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    assert settings.items() <= vars(config.load(variables)).items()
    assert not config.misspellings(variables)
    assert variables["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://collector:4317"
    assert (variables["OTEL_EXPORTER_OTLP_PROTOCOL"], variables["OTEL_METRICS_EXPORTER"]) == ("grpc", "none")


def pod_of(values, kind="Job"):
    (found,) = of_kind(kind, render(values))
    return found["spec"]["template"]["spec"]


def texts_of(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def test_released_values_give_the_released_job_so_that_an_upgrade_does_not_end_it():
    values = IMAGE | {"job": JOB["job"] | {"backoffLimit": 2}, "otlp": {"endpoint": "http://c:4318"}}
    (job,) = of_kind("Job", render(values | {"ingress": ON | {"host": "a.example"}}))
    assert job["metadata"]["name"] == "train-distobs-473a84"  # its end is a hash of the Pods' template


def test_the_users_pythonpath_goes_to_the_container_that_keeps_it():
    job = JOB["job"] | {"envFrom": [{"configMapRef": {"name": "paths"}}]}
    pod = pod_of(JOB | {"job": job, "env": [{"name": "PYTHONPATH", "value": "/mine"}]})
    (copier, keeper), (trainer,) = pod["initContainers"], pod["containers"]
    assert [each["image"] for each in (copier, keeper, trainer)] == ["distobs:0.1", "trainer:1.0", "trainer:1.0"]
    assert (texts_of(keeper)["PYTHONPATH"], keeper["envFrom"]) == ("/mine", job["envFrom"])
    assert (texts_of(trainer)["PYTHONPATH"], trainer["command"][0]) == ("/distobs", "torchrun")


@pytest.mark.parametrize(
    "values", [{"settings": {"abort_after": 0}}, {"env": [{"name": "DISTOBS_ABORT_AFTER", "value": "5m"}]}]
)
def test_a_job_that_may_be_aborted_runs_under_the_wrapper(values):
    (trainer,) = pod_of(JOB | values)["containers"]
    assert trainer["command"][:4] == ["/distobs/bin/distobs", "run", "--", "torchrun"]
    assert "PYTHONPATH" not in texts_of(trainer)


def test_init_containers_ask_for_no_device_and_keep_the_pods_class_of_service():
    limits = {"cpu": 4, "memory": "8Gi"}
    pod = pod_of(JOB | {"job": JOB["job"] | {"gpus": 8, "resources": {"limits": limits | {"rdma/hca": 1}}}})
    assert [each["resources"] for each in pod["initContainers"]] == [{"limits": limits}] * 2


def test_links_lead_to_the_ingress_unless_a_setting_says_otherwise():
    values = JOB | AGGREGATOR | {"ingress": ON | {"host": "a.example"}}
    for kind in ("Job", "Deployment"):
        for more, url in (({}, "http://a.example"), ({"settings": {"public_url": "https://b/c"}}, "https://b/c")):
            assert texts_of(pod_of(values | more, kind)["containers"][0])["DISTOBS_PUBLIC_URL"] == url


def test_without_an_authority_the_certificate_itself_is_trusted():
    tls = {"tls": {"existingSecret": "mine"}}
    (monitor,) = of_kind("PodMonitor", render(tls, *CRDS))
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert (endpoint["scheme"], endpoint["tlsConfig"]["ca"]) == (
        "https",
        {"secret": {"name": "mine", "key": "tls.crt"}},
    )
    objects = render(JOB | tls)
    assert of_kind("Service", objects)[0]["metadata"]["annotations"]["prometheus.io/scheme"] == "https"
    pod = of_kind("Job", objects)[0]["spec"]["template"]["spec"]
    settings = config.load({each["name"]: each.get("value", "") for each in pod["containers"][0]["env"]})
    assert (settings.scheme, settings.tls_ca) == ("https", None)
    (secret,) = (volume["secret"] for volume in pod["volumes"] if "secret" in volume)
    assert [item["key"] for item in secret["items"]] == ["tls.crt", "tls.key"]


def test_the_schema_knows_every_setting():
    elsewhere = {"port", "bind", "dir", "token", "auth", "aggregator", "webhook", "termination_log"}
    elsewhere |= {"tls_cert", "tls_key", "tls_ca", "attempt"}
    assert set(SCHEMA["properties"]["settings"]["properties"]) == set(config.FIELDS) - elsewhere


def test_the_table_the_schema_and_the_defaults_agree():
    defaults = {}
    for name, value in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        if value and (keys := SCHEMA["properties"][name].get("properties")):
            assert set(keys) == set(value)
            defaults |= {f"{name}.{key}": value[key] for key in keys}
        else:
            defaults[name] = value
    table = (CHART / "README.md").read_text().partition("## Values")[2]
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", table, re.MULTILINE))
    assert set(rows) == set(defaults)
    assert all(shown in (f"`{json.dumps(defaults[key])}`", "see `values.yaml`") for key, shown in rows.items())


def test_variables_that_kubernetes_sets_for_a_service_are_no_settings():
    environ = {"DISTOBS_PROT": "1"}
    for service in ("DISTOBS", "DISTOBS_AGGREGATOR"):
        environ |= {f"{service}_{name}": "tcp://10.96.0.9:80" for name in ("PORT", "PORT_80_TCP")}
        environ |= {f"{service}_{name}": "80" for name in ("SERVICE_PORT", "SERVICE_PORT_WEB", "PORT_80_TCP_PORT")}
        environ |= {f"{service}_{name}": "10.96.0.9" for name in ("SERVICE_HOST", "PORT_80_TCP_ADDR")}
    assert config.load(environ) == config.Settings()
    assert [warning.split()[0] for warning in config.misspellings(environ)] == ["DISTOBS_PROT"]


def test_a_long_termination_message_keeps_its_start_and_replaces_an_earlier_runs(tmp_path):
    (path := tmp_path / "message").write_text("x" * 5000)
    TerminationLog(str(path)).write("verdict " + "€" * 5000)
    assert re.fullmatch(r"verdict €+\.\.\.\n", path.read_text())
    assert 4090 < path.stat().st_size <= 4096


def test_the_commands_own_termination_message_stays(tmp_path):
    log = TerminationLog(str(path := tmp_path / "message"))
    path.write_text('{"accuracy": 0.9}')
    log.write("verdict")
    assert path.read_text() == '{"accuracy": 0.9}'


def test_a_termination_log_that_cannot_be_written_is_one_warning(launch, tmp_path):
    os.mkfifo(unread := tmp_path / "pipe")
    job = launch("nn.Linear(1, 1)(torch.ones(1))", DISTOBS_TERMINATION_LOG=str(unread))
    assert job.wait() == 0
    (warning,) = job.warnings()
    assert "DISTOBS_TERMINATION_LOG cannot be written" in warning
