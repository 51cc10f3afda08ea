"""Runs whose Pods were replaced, and the links to their pages, asked of a real Prometheus with made-up series."""

import pytest
from deploy.test_dashboards_goodput import past_hour
from pytest import approx

from distobs.model.catalogue import MAX_LISTED_RANKS, STATUSES
from distobs.protocol.wire import JOB_STATES
from support.dashboards import PANELS
from support.servers.prometheus import SERVERS


def pod(name, first, last, ending, stamped=True, steps=0):
    """It reports from second `first` to `last`, and its last report has the state `ending`."""

    def scrape(now):
        if not first <= now <= last:
            return {}
        state = ending if now == last else "running"
        status = "critical" if state == "failed" else "healthy"
        series = {("job_state", f',state="{each}"'): int(each == state) for each in JOB_STATES}
        series |= {("job_status", f',status="{each}"'): int(each == status) for each in STATUSES}
        series |= {
            ("world_size", ""): 8,
            ("failed_ranks", ""): 8 * (state == "failed"),
            ("job_steps", ',stat="min"'): steps,
            ("job_info", f',url="http://{name}:26000"'): 1,
            ("job_wait_ratio", ',stat="median"'): 0.3,
            ("job_waited_for_ratio", ',rank="1"'): 0.003,
            ("steps_total", ',rank="0"'): steps,
            ("gpu_xid_errors_total", ',rank="0",xid="79"'): 1,
            ("gpu_info", f',rank="0",gpu="0",uuid="{name}"'): 1,
            ("rank_info", f',rank="0",rank_host="{name}"'): 1,
        }
        if name == "a":  # in a large job, a rank has this series only while it stands out
            series["job_waited_for_ratio", ',rank="0"'] = 0.5
        if stamped:
            series["job_report_timestamp_seconds", ""] = now
        if state == "failed":
            series["finding", ',kind="rank_died",cause="signal",severity="critical",rank="0"'] = 1
        return series

    return scrape


TARGETS = [
    ("recovered", "a", pod("a", 0, 600, "failed", steps=900)),
    ("recovered", "b", pod("b", 900, 1500, "finished", steps=50)),
    ("under an earlier release", "a", pod("a", 0, 600, "failed", stamped=False)),
    ("under an earlier release", "b", pod("b", 900, 1500, "finished", stamped=False)),
    ("relapsed", "b", pod("b", 0, 600, "finished")),
    ("relapsed", "a", pod("a", 900, 1500, "failed")),
    ("vanished", "a", pod("a", 0, 600, "failed")),
    ("vanished", "b", pod("b", 900, 1500, "running")),
    # Over OTLP all Pods of a run write the same series, and what the first has sent is not marked stale.
    ("pushed", "job", pod("a", 0, 3450, "failed")),
    ("pushed", "job", pod("b", 3510, 3600, "running")),
]


@pytest.fixture(scope="module", params=SERVERS)
def viewer(tmp_path_factory, request):
    with past_hour(tmp_path_factory.mktemp("replaced"), TARGETS, server=request.param) as viewer:
        yield viewer


def test_the_fleet_shows_each_run_as_its_last_pod_left_it(viewer):
    rows = viewer().rows("fleet/Runs")
    assert {row["Run"]: (row["State"], row["Status"], row["Failed ranks"], row["Pages"]) for row in rows} == {
        "recovered": ("finished", "healthy", 0, "http://b:26000"),
        "under an earlier release": ("finished", "healthy", 0, "http://b:26000"),
        "relapsed": ("failed", "critical", 8, "http://a:26000"),
        "vanished": ("no report", "unknown", 0, "http://b:26000"),
        "pushed": ("running", "healthy", 0, "http://b:26000"),
    }


@pytest.mark.parametrize("interval", ["15s", "1d"], ids=["an hour on screen", "years on screen"])
def test_a_run_that_failed_and_then_succeeded_has_succeeded(viewer, interval):
    seen = viewer(run="recovered", __interval=interval)
    titles = ("State", "Verdict", "Failed ranks", "Step")
    assert [seen.figure(f"job/{title}") for title in titles] == ["finished", "healthy", 0, 50]
    assert seen.pages() == ["http://b:26000"]


@pytest.mark.parametrize("run", ["recovered", "pushed"])
def test_a_replaced_pods_finding_is_past_and_its_rank_has_the_new_host(viewer, run):
    seen = viewer(run=run)
    assert [row["When"] for row in seen.rows("job/Findings")] == ["earlier"]
    assert [(row["Host"], row["UUID"]) for row in seen.rows("ranks/GPUs with errors")] == [("b", "b")]


def test_a_straggler_that_has_recovered_is_still_the_most_waited_for(viewer):
    assert viewer(run="recovered").rows("ranks/Most waited for") == [
        {"Rank": "0", "Host": "b", "Waited for": approx(0.25, abs=0.01), "Steps": 50},
        {"Rank": "1", "Waited for": approx(0.003)},
    ]


@pytest.mark.parametrize(
    ("typed", "url"),
    [("http://localhost:8080/", "http://localhost:8080"), ("https://${run}.example", "https://recovered.example")],
)
def test_a_typed_address_replaces_the_announced_one(viewer, typed, url):
    seen = viewer(run="recovered", runs="recovered", address=typed)
    assert seen.pages() == [row["Pages"] for row in seen.rows("fleet/Runs")] == [url]


def test_time_lines_have_all_their_rows_on_one_page():
    pages = {name: each["options"]["perPage"] for name, each in PANELS.items() if each["type"] == "state-timeline"}
    assert pages == {"job/Rank states": MAX_LISTED_RANKS, "fleet/Status over time": 30}
    assert all(f"topk({rows}," in PANELS[name]["targets"][0]["expr"] for name, rows in pages.items())
