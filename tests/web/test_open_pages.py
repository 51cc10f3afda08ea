"""What a page that is open learns when its job ends, and the agent with it."""

import pytest
from msgspec.structs import replace

from distobs.aggregator.overview import rank_letters
from distobs.diagnosis import diagnose
from distobs.model.snapshot import Ending, Error, RankState, Snapshot
from distobs.web import client_limits
from distobs.web.routes import open_pages
from support.fleet import Fleet
from support.jobs import PATIENT, http, until
from support.servers.browser import visit

NOT_ANSWERED = ("Failed to load resource",)
LAST = "api/v1/status/last"


def held(fleet):
    return fleet.service.server._clients._serving["open pages"]


async def end(fleet, ending, ranks, cancelled=False):
    """As an agent does: the last verdict, and at once the end of the server."""
    for digest in fleet._digests:
        digest.ranks = [replace(state, ending=ending) if state.rank in ranks else state for state in digest.ranks]
        digest.cancelled = cancelled
    fleet._report()
    await fleet.service.watch.look(final=True)
    await fleet.service.server.stop()


@pytest.mark.parametrize(
    ("ending", "ranks", "said", "badge"),
    [
        (Ending(code=1, error=Error("KeyError")), [0, 1], "The job failed.", "critical"),
        (Ending(signal="SIGTERM"), [0, 1], "The job was cancelled.", "cancelled"),
        (Ending(code=1, error=Error("KeyError")), [0], "The job failed, and the end of rank 1 was not", "critical"),
    ],
    ids=["failed", "cancelled", "another node lives"],
)
def test_the_overview_learns_how_the_job_ended(browser, tmp_path, ending, ranks, said, badge):
    with Fleet(2, folder=tmp_path) as fleet, visit(browser, fleet.url, expected=NOT_ANSWERED) as tab:
        until(lambda: held(fleet))
        fleet.run(end(fleet, ending, ranks, cancelled=badge == "cancelled"))
        tab.wait_for_selector(f"#connection >> text={said}")
        assert tab.inner_text("#standing .badge") == badge
        assert not tab.locator(".tile-r, .tile-x").count()


@pytest.mark.parametrize(
    ("ending", "letter"),
    [
        (Ending(code=1, error=Error("KeyError")), "x"),
        (Ending(signal="SIGSEGV"), "x"),
        (Ending(signal="SIGTERM"), "e"),
        (Ending(signal="SIGKILL"), "e"),
        (Ending(code=1), "e"),
        (Ending(code=1, error=Error("KeyboardInterrupt")), "e"),
        (Ending(code=1, error=Error("RuntimeError", "Connection closed by peer")), "e"),
    ],
)
def test_a_cancellation_does_not_hide_a_rank_that_crashed(ending, letter):
    snapshot = Snapshot("run", 1, cancelled=True, ranks={0: RankState(0, uptime=9.0, ending=ending)})
    assert rank_letters(diagnose(snapshot), snapshot) == {0: letter}


def test_more_tabs_than_a_browser_has_connections_all_learn_of_a_real_jobs_end(launch, browser):
    job = launch("import distobs; distobs.start(); gate()", **PATIENT)
    job.verdict()
    with visit(browser, job.url, expected=NOT_ANSWERED) as overview:
        tabs = [overview.context.new_page() for _ in range(7)]
        for tab in tabs[:-1]:
            tab.goto(f"{job.url}/ranks/0/")
        with tabs[-1].expect_request(f"**/{LAST}"):
            tabs[-1].goto(f"{job.url}/incidents")
        with overview.context.expect_event("request", lambda request: request.url.endswith(LAST)):
            tabs.pop().goto("about:blank")  # the tab that asked for all hands that on
        overview.wait_for_event("response")  # by now that request has arrived too
        job.finish()
        assert not job.agents()
        for tab in (overview, *tabs):
            tab.wait_for_selector("#connection >> text=The job finished.")
        assert overview.inner_text("#map a span") == "exited with status 0"
        assert tabs[0].inner_text("h1") == "Rank 0: ended"


def test_a_server_that_goes_without_a_word_is_a_lost_connection_and_no_end(browser, monkeypatch):
    with Fleet(2) as fleet, visit(browser, fleet.url, expected=NOT_ANSWERED) as tab:
        monkeypatch.setattr(fleet.service.server, "tell_open_pages", lambda: None)
        fleet.run(fleet.service.server.stop())
        tab.wait_for_selector("#connection >> text=The connection is lost")
        assert tab.inner_text("h1") == "Nothing is wrong"


def test_a_held_request_is_let_go_in_time_and_has_a_quota_of_its_own(monkeypatch):
    monkeypatch.setattr(open_pages, "HOLD_SECONDS", 0.01)
    with Fleet(2) as fleet:
        assert http(f"{fleet.url}/{LAST}").status_code == 204
        monkeypatch.setitem(client_limits.MAX_AT_ONCE, "open pages", 0)
        assert [http(f"{fleet.url}/{path}").status_code for path in (LAST, "api/v1/status")] == [429, 200]


def test_links_to_other_groups_leave_the_header_in_one_row(browser, monkeypatch):
    with Fleet(2) as fleet:
        links = [(name, fleet.url) for name in ("Critic", "ReferencePolicy", "RolloutWorker")]
        monkeypatch.setattr(type(fleet.service), "sibling_links", links)
        with visit(browser, fleet.url, viewport={"width": 1100, "height": 700}) as tab:
            brand, pause, siblings = (tab.locator(each).bounding_box() for each in (".brand", "#pause", "#siblings"))
            assert pause["y"] < brand["y"] + brand["height"] <= siblings["y"]
