"""The dashboards' files, and the job series behind them at a size that only simulated ranks can have."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

from distobs.model.catalogue import RANK_STATES
from distobs.web import registry
from support.dashboards import BOARDS, FOLDER, PANELS
from support.docs.reference import ALL_METRICS
from support.fleet import Fleet
from support.jobs import Metrics, http, need, until

PANEL_SCHEMAS = {kind: kind.replace("-", "") for kind in ("stat", "table", "timeseries", "state-timeline", "heatmap")}
GRAFANA_VARIABLES = set("__range __interval __rate_interval __all __value __field __data __url_time_range".split())
each_board = pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)


@pytest.fixture(scope="module")
def schemas():
    shared = os.environ.get("TEST_SHARED_DATA")
    if not shared or not (folder := Path(shared, "grafana-schemas")).is_dir():
        pytest.skip("Grafana's schemas are not at hand (TEST_SHARED_DATA)")
    found = {path.name.partition(".")[0]: json.loads(path.read_text()) for path in folder.glob("*.json")}
    # These two may hold any value, such as a field's name or a unit. The schemas' generator wrote that as "object".
    for definition, field in (("MatcherConfig", "options"), ("DynamicConfigValue", "value")):
        found["dashboard"]["definitions"][definition]["properties"][field] = {}
    return found


def values_of(key, node):
    """Wherever the key occurs, also as the id of an override."""
    if isinstance(node, dict):
        yield from [node[key]] if key in node else [node["value"]] if node.get("id") == key else []
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from values_of(key, child)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="grafana-foundation-sdk needs Python 3.11")
def test_the_committed_files_are_the_generated_ones_and_drift_is_noticed(tmp_path):
    for path in FOLDER.glob("*.json"):
        shutil.copy(path, tmp_path)
    check = [sys.executable, FOLDER / "generate.py", "--check", "--folder", tmp_path]
    checked = subprocess.run(check, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    (tmp_path / "distobs-job.json").rename(tmp_path / "mine.json")
    (tmp_path / "distobs-fleet.json").write_text("{}")
    checked = subprocess.run(check, capture_output=True, text=True)
    assert checked.returncode == 1
    assert checked.stdout.split().count("distobs-fleet.json") == 1 and len(checked.stdout.splitlines()) == 3


def test_uids_stay_as_published():
    assert [board["uid"] for board in BOARDS.values()] == [
        f"distobs-{name}" for name in ("compile", "fleet-goodput", "fleet", "goodput", "itself", "job", "ranks")
    ]


@each_board
def test_it_validates_against_grafanas_schemas(board, schemas):
    def validate(document, schema, definition):
        wanted = {"definitions": schemas[schema]["definitions"], "$ref": f"#/definitions/{definition}"}
        assert not [error.message[-300:] for error in jsonschema.Draft7Validator(wanted).iter_errors(document)]

    validate(board, "dashboard", "Dashboard")
    for panel in (panel for panel in board["panels"] if panel["type"] != "row"):
        schema = PANEL_SCHEMAS[panel["type"]]
        validate(panel["options"], schema, "Options")
        if "custom" in panel["fieldConfig"]["defaults"]:
            validate(panel["fieldConfig"]["defaults"]["custom"], schema, "FieldConfig")
        for target in panel["targets"]:
            validate(target, "prometheus", "Dataquery")
    assert set(values_of("unit", board)) <= {unit.get("const") for unit in schemas["units"]["definitions"].values()}


@each_board
def test_panels_are_of_known_types_explain_themselves_and_do_not_overlap(board):
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert len(set(cells)) == len(cells) and max(cells)[0] < 24
    panels = [panel for panel in board["panels"] if panel["type"] != "row"]
    assert len({panel["title"] for panel in panels}) == len(panels)
    for panel in panels:
        assert panel["type"] in PANEL_SCHEMAS
        assert panel["description"] and panel["targets"] and panel["fieldConfig"]["defaults"]["unit"]


@each_board
def test_variables_are_declared_and_there_is_one_data_source(board):
    declared = {variable["name"] for variable in board["templating"]["list"]}
    assert declared - {"datasource", "job", "address"} in (
        {"namespaces", "runs"},
        {"namespace", "run", "rank", "pages"},
    )
    used = re.findall(r"\$\{?([a-z_]+)", json.dumps(board).replace("In it, ${run}", ""))
    assert set(used) <= declared | GRAFANA_VARIABLES
    assert {source["uid"] for source in values_of("datasource", board)} == {"${datasource}"}


@each_board
def test_queries_use_the_catalogues_metrics_and_labels_and_no_recording_rule(board):
    labels = {
        metric.name + part: {
            "job",
            "namespace",
            "run_id",
            *metric.labels,
            *(["rank"] if metric.scope == "rank" else []),
        }
        for metric in ALL_METRICS
        for part in (("_bucket", "_count", "_sum") if metric.buckets else ("",))
    }
    for expression in (*values_of("expr", board), *values_of("query", board)):
        assert set(re.findall(r"distobs[\w:]+", expression)) <= labels.keys()
        for name, matchers in re.findall(r"([\w:]+)\{(.*?)\}", expression):
            assert {"job"} <= set(re.findall(r"(\w+)=", matchers)) <= labels[name]
        assert all(name.endswith(("_total", "_bucket")) for name in re.findall(r"(?:rate|increase)\((\w+)", expression))


def test_the_fleet_and_the_job_read_no_series_of_every_rank():
    per_rank = "|".join(metric.name for metric in ALL_METRICS if metric.scope != "job")
    for name, panel in PANELS.items():
        for expression in values_of("expr", panel) if name.startswith(("fleet", "job/", "goodput/")) else ():
            assert all('rank="0"' in found for found in re.findall(rf"(?:{per_rank})\w*\{{.*?\}}", expression)), name


@each_board
def test_links_lead_to_dashboards_and_pages_that_exist(board):
    others = board["links"][0]
    assert others["type"] == "dashboards" and all(each["tags"] == others["tags"] for each in BOARDS.values())
    urls = {link["url"].partition("?")[0] for links in values_of("links", board) for link in links}
    urls -= {"", "${__value.raw:raw}"}  # the other dashboards, and the address in `distobs_job_info`
    assert urls
    for url in urls:
        if url.startswith("/d/"):
            assert url.removeprefix("/d/") in {each["uid"] for each in BOARDS.values()}
        else:
            assert re.sub(r"\$\{.*\}", "{rank}", url.removeprefix("${pages:raw}")) in {
                path for endpoint in registry.endpoints() for path in endpoint.paths
            }


def test_the_configuration_for_people_without_kubernetes_is_consistent():
    checked = subprocess.run([need("promtool"), "check", "config", FOLDER / "prometheus.yaml"], capture_output=True)
    assert checked.returncode == 0 and checked.stdout.count(b"rules found") == 2, checked
    scraping, sources, providers = (
        yaml.safe_load((FOLDER / f"{name}.yaml").read_text())
        for name in ("prometheus", "provisioning/datasources/distobs", "provisioning/dashboards/distobs")
    )
    assert sources["datasources"][0]["jsonData"]["timeInterval"] == scraping["global"]["scrape_interval"]
    assert providers["providers"][0]["type"] == "file"


def job_series(fleet):
    return Metrics(http(f"{fleet.url}/metrics?level=job").text)


def test_job_series_of_4096_simulated_ranks_are_few_and_single_out_the_right_ones():
    with Fleet(4096, slow=3000) as fleet:
        metrics = job_series(fleet)
        assert len(metrics.samples) < 500
        states = metrics.by("rank", "job_rank_state")
        assert {rank: RANK_STATES[int(code)] for rank, code in states.items()} == {
            "3000": "named",
            **dict.fromkeys(map(str, range(31)), "running"),
        }
        waited_for = metrics.by("rank", "job_waited_for_ratio")
        assert waited_for.keys() == states.keys()  # noise brings no rank into the list
        assert waited_for.pop("3000") == pytest.approx(0.29, abs=0.005) and max(waited_for.values()) < 0.02
        counts = metrics.by("state", "job_ranks")
        assert (counts["named"], counts["running"], sum(counts.values())) == (1, 4095, 4096)
        assert metrics.value("job_phase_ratio", phase="backward") == pytest.approx(0.35)
        assert metrics.value("job_samples_total") == 4096 * 16 * 90


def test_a_simulated_silent_node_is_shown_as_such_and_does_not_lower_the_samples():
    with Fleet(64) as fleet:
        fleet.silent.add("gpu-0007")

        def scrape():
            fleet.job.roster.holder(56).link = SimpleNamespace(address="127.0.0.1", is_remote=True, closed=True)
            metrics = job_series(fleet)
            return metrics.value("job_ranks", state="silent") == 8 and metrics

        metrics = until(scrape)
        assert RANK_STATES[int(metrics.value("job_rank_state", rank=63))] == "silent"
        assert metrics.value("job_samples_total") == 64 * 16 * 90


def test_simulated_ranks_whose_collectives_are_not_watched_are_not_waited_for():
    with Fleet(4, slow=2) as fleet:
        fleet.job.roster.holder(2).digest.ranks[2].blind = ["collectives"]
        metrics = job_series(fleet)
        assert metrics.by("rank", "job_waited_for_ratio").keys() == {"0", "1", "3"}
        assert metrics.value("job_wait_ratio", stat="min") > 0.3


def test_a_simulated_rank_whose_loss_is_nan_is_the_maximum():
    with Fleet(4) as fleet:
        fleet.job.roster.holder(1).digest.ranks[1].loss = "nan"
        metrics = job_series(fleet)
        assert {stat: math.isnan(value) for stat, value in metrics.by("stat", "job_loss").items()} == {
            "min": False,
            "median": False,
            "max": True,
        }
        assert metrics.value("job_max_rank", metric="loss") == 1
