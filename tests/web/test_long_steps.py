"""What the pages say in the middle of a long step, and of a stopped rank that hosts the job's store."""

import os
import signal

import msgspec
import pytest

from distobs.aggregator.overview import overview
from distobs.model.findings import Diagnosis
from distobs.model.snapshot import RankState, Snapshot
from distobs.web.pages.profile import shortfall
from distobs.web.registry import PAGES
from distobs.web.views import rank_view
from distobs.web.views.rank_map import rank_map
from support.jobs import PATIENT, Job
from support.ports import free_port
from support.servers.browser import assert_fits_a_phone, visit

RUN_ID = 'a "b"; ../é'
# It takes no step while the file `hold` is there. Without torchrun, the store is in rank 0's process.
SCRIPT = """
    import distobs
    toy.join()
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(toy.batches(20000)):
        distobs.knob("log_every", 100)
        distobs.knob("checkpoints.folder", "/mnt/shared/checkpoints/run-17")
        toy.train_step(model, optimizer, batch)
        if step >= 3 and os.path.exists("hold"):
            reached("held")
            while os.path.exists("hold"):
                time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long_steps")
    (folder / "hold").touch()
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = Job(folder, SCRIPT, DISTOBS_RUN_ID=RUN_ID, DUMPER_DIR=str(folder / "dumps"), **alone, **PATIENT)
    try:
        job.pid = job.reached("held")[0]["pid"]
        job.verdict()
        yield job
    finally:
        job.close()


def shown(**fields):
    """The rank's letter, as in `distobs top`, its tile, and the heading of its page."""
    state = RankState(0, uptime=1000.0, **{"steps": 9} | fields)
    snapshot = Snapshot("run", 1, ranks={0: state})
    glance = overview(Diagnosis(run_id="run", world_size=1, status="healthy"), snapshot)
    look = rank_map(glance, snapshot).cell(0).look
    return glance.nodes[0].states, rank_view.on_tile(state, look), rank_view.activity(state)


@pytest.mark.parametrize("pace", [0.1, 4.0, 30.0, 300.0])
@pytest.mark.parametrize("phase", ["other", "input", "forward", "wait"])
def test_a_tile_holds_still_through_a_healthy_step(pace, phase):
    for share in (0.0, 0.5, 0.99, 1.2):
        letter, tile, heading = shown(step_seconds=pace, idle=share * pace, phase=phase)
        assert (letter, tile, "no step" in heading) == (".", "running", False)


def test_a_tile_says_when_a_step_is_overdue_or_none_has_ended():
    assert shown(step_seconds=4.0, idle=12.0)[:2] == (".", "no step or collective for 12 s")
    assert shown(step_seconds=300.0, idle=600.0, phase="wait")[:2] == ("w", "waiting in a collective for 10 min")
    assert shown(steps=0, idle=200.0)[:2] == (".", "running; no step has ended yet")


@pytest.mark.parametrize(
    ("ended", "pace", "note"),
    [
        (8, 0.1, ""),
        (0, 4.0, "It caught no step: none ended in this time. A step takes about 4.0 s, so try 8 seconds."),
        (1, 4.0, "It caught no whole step. A step takes about 4.0 s, so try 8 seconds."),
        (1, 300.0, "It caught no whole step. A step takes about 5 min, and a profile 60 s at the most."),
    ],
)
def test_a_profile_says_if_it_was_too_short_for_a_step(ended, pace, note):
    before = RankState(0, steps=5, step_seconds=pace)
    assert shortfall(b'"cpu_op"', 1.0, before, msgspec.structs.replace(before, steps=5 + ended)) == note


def test_a_profile_says_nothing_of_steps_that_are_not_counted():
    blind = RankState(0, blind=["steps"])
    assert shortfall(b'"cpu_op"', 1.0, blind, blind) == shortfall(b'"cpu_op"', 1.0, None, None) == ""


def test_a_real_profile_of_a_rank_that_stands_still_says_so(job):
    assert "It caught no step: the rank called none of torch" in job.get("/profile?duration=0.1").text


def test_knobs_show_a_change_as_pending_and_then_its_value_without_a_reload(job, browser):
    url = f"{job.url}/knobs?ranks=0"
    with visit(browser, f"{url}&token={job.state()['control_token']}", job.url) as tab:
        row = tab.locator("#knobs tr", has_text="log_every")
        row.locator("[name=value]").fill("7")
        with tab.expect_navigation():
            tab.keyboard.press("Enter")
        assert tab.url == url
        assert row.locator("td code").all_inner_texts() == ["log_every", "100", "7"]
        assert "pending 7 from step " in row.inner_text()
        assert_fits_a_phone(tab)
        other = tab.locator("#knobs tr", has_text="checkpoints.folder").locator("[name=value]")
        other.fill("half typed")
        (job.folder / "hold").unlink()
        tab.wait_for_selector("#changes >> text=applied")
        assert row.locator("td code").all_inner_texts() == ["log_every", "7"]
        assert other.input_value() == "half typed"


def test_a_real_profile_of_many_steps_has_no_note(job):
    (job.folder / "hold").unlink(missing_ok=True)
    job.until(lambda: job.get("/profile?duration=0.5&format=json").json()["ranks"]["0"]["note"] == "")


def test_the_dumpers_tables_fit_a_phone_and_its_forms_and_links_keep_the_chosen_ranks(job, browser):
    (job.folder / "hold").unlink(missing_ok=True)
    with visit(browser, f"{job.url}/dumper?ranks=0&token={job.state()['control_token']}", job.url) as tab:
        tab.click("button >> text=Capture")
        tab.wait_for_selector("td >> text=done")
        for target in ("td a", "button >> text=Filter"):
            with tab.expect_navigation():
                tab.click(target)
            assert "ranks=0" in tab.url
        assert tab.locator("details table").count() == 1
        assert_fits_a_phone(tab)


def test_downloads_are_named_after_the_run_whatever_its_id(job):
    job.get("/profile?duration=0.1")
    names = {
        "/report?format=file": "report.html",
        "/timeline?format=perfetto": "timeline.trace.json",
        "/api/v1/incident": "incident.zip",
        "/ranks/0/profile.json": "rank0.pt.trace.json",
    }
    for path, name in names.items():
        header = job.get(path).headers["Content-Disposition"]
        assert header == f'attachment; filename="a__b___..__-4f69833f-{name}"'


def test_no_page_takes_a_stopped_ranks_silence_for_an_answer(job):
    job.get("/profile?duration=0.1")
    os.kill(job.pid, signal.SIGSTOP)
    job.until(lambda: job.get("/api/v1/overview").json()["nodes"][0]["states"] in "s!")
    for name in PAGES.keys() - {
        "flame",
        "tcpstore",
        "stacks",
        "collectives",
        "compile",
        "knobs",
        "dumper",
        "pyspy_dump",
    }:
        page = job.get(f"/{name}").text
        assert "the rank&#39;s process is stopped" in page or "This source is absent" in page, name
        assert not any(claim in page for claim in ("No operation", "Nothing is broken", "taken just now")), name
    assert "without native frames" in job.get("/pyspy_dump?native=1").text
    assert "need not be slow" in job.get("/flame?duration=1").text
    assert "what it holds is not known" in job.get("/fr_trace").text
    assert "Traces from earlier profiles" in job.get("/profile").text
    assert job.get("/ranks/0/profile.json").json()["traceEvents"]
    store = job.until(lambda: "rank 0 is stopped" in (page := job.get("/tcpstore?timeout=1").text) and page)
    assert "The store does not answer" in store
    assert not any(claim in store for claim in ("its node gave", "no keys", "PARTIAL DATA"))
