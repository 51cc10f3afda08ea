"""The report as a file and as a page of the live job."""

import json
import re

import pytest

from distobs.aggregator import roles
from distobs.runs import store
from distobs.runs.comparison import compare
from distobs.runs.reporting import report_of
from distobs.web.views.report_page import report_page
from distobs.web.views.run_plots import plots_of
from support.fleet import Fleet
from support.jobs import PATIENT, http, torchrun
from support.run_records import eventful, record
from support.servers.browser import assert_fits_a_phone, visit

MARKUP = '"><img src=x onerror=alert(1)>'
SCRIPT = """
    toy.join()
    model, optimizer = toy.ddp()
    for batch in toy.batches(20000):
        toy.train_step(model, optimizer, batch)
        if os.path.exists("end.gate"):
            break
"""


def plots(made):
    return plots_of(made, report_of(made, 0).wall_seconds)


def test_plots_break_at_a_restart_and_mark_it_and_the_findings():
    history = plots(eventful())
    pace, throughput, loss = history.plots
    assert [band.kind for band in history.pauses + history.findings] == ["startup", "restart", "warning", "critical"]
    assert [path.count("M") for path in (pace.areas[0].path, throughput.line, loss.line)] == [2, 2, 2]
    restart = history.pauses[1]
    for tip in pace.tips:
        assert tip.left + tip.width <= restart.left + 0.01 or tip.left >= restart.left + restart.width - 0.01
    assert (pace.unit, throughput.unit, [area.part for area in pace.areas][-1]) == ("ms", "tokens/s", "compute")


def test_one_long_stall_does_not_flatten_the_pace():
    made = record(points=100)
    made.history[50].seconds["stalled"] = 600.0
    pace = plots(made).plots[0]
    assert (pace.ticks[-1].text, pace.remark) == ("400", "The slowest, at 60 s a step, is cut off.")


def test_what_was_not_seen_has_no_plot():
    made = record()
    for point in made.history:
        point.loss = point.samples = point.tokens = None
    assert [plot.unit for plot in plots(made).plots] == ["ms", "steps/s"]
    made = record(points=0)
    assert "No step ended." in report_page(made, report_of(made, 0))


def test_the_file_stands_alone_fits_a_phone_and_keeps_names_as_text(tmp_path, browser):
    plain = store.write(eventful("NAME"), tmp_path).read_text()
    hostile = re.sub(r"NAME|gpu-1|train\.py|Rank 9|decode|2\.13\.0|NCCL_DEBUG", json.dumps(MARKUP)[1:-1], plain)
    made = store.parse(hostile.encode(), "it")
    report = report_of(made, 0)
    path = tmp_path / "report.html"
    path.write_text(report_page(made, report, compare(report, report_of(record(MARKUP, points=60), 0))))
    with visit(browser, path.as_uri(), viewport={"width": 360, "height": 700}) as tab:
        assert MARKUP in tab.inner_text("#against") and MARKUP in tab.inner_text("#bottleneck-input")
        assert [tab.locator(each).count() for each in (".plot svg", ".plot .pin", "img, script")] == [3, 2, 0]
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        for link in tab.eval_on_selector_all("a", "links => links.map(link => link.getAttribute('href'))"):
            assert tab.locator(link).count() == 1


def test_the_tables_of_a_comparison_can_be_read_on_a_phone(tmp_path, browser):
    made = record("llama-7b-finetune-0412", points=60, input=0.3)
    made.versions["torch"] = "2.14.0.dev20260901+cu128"
    report = report_of(made, 0)
    earlier = report_of(record("llama-7b-finetune-0411", points=60), 0)
    (path := tmp_path / "report.html").write_text(report_page(made, report, compare(report, earlier)))
    with visit(browser, path.as_uri()) as tab:
        assert tab.locator("#against table").count() == 2
        assert_fits_a_phone(tab)


def test_an_agent_that_is_not_the_aggregator_says_where_to_look():
    with Fleet(2) as fleet:
        assert http(f"{fleet.url}/report").status_code == 200
        assert http(f"{fleet.url}/api/v1/report", headers={"Host": "elsewhere.example"}).status_code == 401
        fleet.job.role, fleet.service.aggregator_url = roles.NODE, "http://node-0:26000"
        assert '<a href="http://node-0:26000/report">' in http(f"{fleet.url}/report").text
        reply = http(f"{fleet.url}/api/v1/report")
    assert (reply.status_code, "ask http://node-0:26000" in reply.text) == (404, True)


def test_a_real_job_has_its_report_while_it_runs_and_after(launch, browser):
    job = launch(SCRIPT, torchrun(1), DISTOBS_RUN_ID="reported-live", **PATIENT)
    job.until(lambda: len(job.get("/api/v1/report").json()["history"]) >= 2)
    with visit(browser, job.url) as tab:
        tab.click("nav >> text=Report")
        assert "running for" in tab.inner_text("#lead") and tab.locator(".plot svg").count() == 3
    assert "<script" not in job.get("/report?format=file").text
    for target in ("reported-live", job.url):
        live = json.loads(job.cli("report", target, "--json").stdout)
        assert (live["state"], live["steps"] > 0) == ("running", True)
    assert live.keys() == job.get("/report?format=json").json().keys()
    assert re.search(r"\nreported-live +running", job.cli("runs").stdout)
    job.finish()
    job.until(lambda: not job.agents())
    ended = json.loads(job.cli("report", "reported-live", "--json").stdout)
    assert (ended["state"], ended["steps"] >= live["steps"]) == ("finished", True)
    assert sum(ended["seconds"].values()) == pytest.approx(ended["wall_seconds"])
    doctor = job.cli("doctor", "reported-live")
    assert (doctor.returncode, doctor.stdout.endswith("distobs report reported-live\n")) == (0, True)
