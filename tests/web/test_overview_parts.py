"""The overview on simulated ranks, for scale; its figures; and the incident file, from recorded bundles."""

import re
from pathlib import Path

import msgspec
import pytest

from distobs.aggregator.incidents import bundle
from distobs.aggregator.progress import Progress
from distobs.diagnosis import diagnose
from distobs.model.findings import Diagnosis, Finding, Place
from distobs.model.snapshot import Call, Frame, Op, RankDetail, RankState, Snapshot, Stacks, Thread
from distobs.web.views.incident_page import incident_page
from support.fleet import Fleet
from support.jobs import http
from support.servers.browser import assert_fits_a_phone, visit

BUNDLES = Path(__file__).parents[1] / "bundles"
MARKUP = '"><img src=x onerror=alert(1)>'


@pytest.mark.parametrize(("ranks", "per_node"), [(4096, 4), (4096, 1), (5000, 5000)])
def test_the_overview_of_simulated_ranks_stays_under_500_kb_and_shows_the_culprit(ranks, per_node):
    with Fleet(ranks, per_node, slow=1234, host="{}" + "x" * 250) as fleet:
        for figure, look in (("state", "n"), ("waited_for", "l5 m")):
            page = http(f"{fleet.url}/?figure={figure}").text
            assert len(page.encode()) < 500_000
            assert len(re.findall(f'<a [^>]*class="{look}" title="[^"]*rank 1234', page)) == 1


def test_a_map_of_simulated_ranks_is_one_tab_stop_and_shows_a_silent_node(browser):
    with Fleet(1024, slow=9, host=MARKUP + "{}") as fleet, visit(browser, fleet.url) as tab:
        tab.focus("#map a >> nth=0")
        visited = []
        for key in ("ArrowRight", "ArrowDown", "End", "Home", "Tab"):
            tab.keyboard.press(key)
            visited.append(tab.evaluate("document.activeElement.pathname || document.activeElement.id"))
        assert visited == ["/ranks/1/", "/ranks/5/", "/ranks/1023/", "/ranks/0/", "rank-table"]
        tab.fill("input[name=ranks]", "8-15")
        fleet.silent.add(MARKUP + "2")
        tab.wait_for_selector("#caveats .stale:has-text('(ranks 16-23)')")
        assert not tab.locator("img").count()
        with tab.expect_navigation():
            tab.keyboard.press("Enter")  # what was typed has outlived the refreshes
        assert tab.locator("#map a").count() == 8


def test_a_paused_overview_holds_its_content_but_not_its_badge_until_it_is_resumed(browser):
    with Fleet(2) as fleet, visit(browser, fleet.url) as tab:
        tab.click("button >> text=Pause")
        tab.wait_for_selector("#connection >> text=Paused")
        finding = Finding(kind="rank_stuck", severity="warning", ranks=[1], summary="Rank 1 is stuck.")
        fleet.job.verdict = msgspec.structs.replace(fleet.job.verdict, status="warning", findings=[finding])
        tab.wait_for_selector("#standing .warning")
        assert not tab.locator(".finding").count()
        tab.click("button >> text=Resume")
        tab.wait_for_selector(".finding >> text=Rank 1 is stuck.")
        assert (tab.inner_text("#connection"), tab.inner_text("#pause")) == ("", "Pause")


def test_a_rank_that_cannot_be_asked_has_a_page_and_a_bad_figure_is_a_400():
    with Fleet(2) as fleet:
        assert "Nothing new could be had from this rank" in http(f"{fleet.url}/ranks/1/").text
        assert "bad argument 'figure'" in http(f"{fleet.url}/?figure=beauty").text


def test_progress_counts_whole_steps_by_the_ranks_own_clocks():
    progress = Progress()
    for now, steps, ended, attempt in [(1, 1, 0, 0), (2, 1, 0, 0), (9, 3, 8, 0), (20, 3, 8, 0), (30, 90, 1, 1)]:
        ranks = {
            rank: RankState(
                rank, uptime=now + 100 * rank, step_age=now - ended, steps=steps, samples=10 * steps, loss=loss
            )
            for rank, loss in enumerate(["1.0", "nan"])
        }
        progress.note(Snapshot("run", 2, attempt, ranks=ranks), now)
    assert [(p.step, p.step_seconds, p.samples_per_second, p.loss) for p in progress.recent()] == [(3, 4, 5, "nan")]


def test_every_recorded_incident_becomes_a_file_whose_links_stay_inside_it():
    for path in sorted(BUNDLES.glob("*.zip")):
        snapshot = bundle.read(path).snapshot
        diagnosis = diagnose(snapshot)
        page = incident_page(diagnosis, snapshot, path.name)
        targets = {f"#{name}" for name in re.findall(r' id="([^"]*)"', page)}
        assert set(re.findall(r'(?:href|src|action)="([^"]*)"', page)) <= {"data:,", *targets}, path.name
        assert "<script" not in page
        assert all(f":{place.line}</a>" in page for each in diagnosis.findings for place in each.where), path.name


def test_a_saved_incident_fits_a_phone(browser, tmp_path):
    snapshot = bundle.read(BUNDLES / "send_before_recv.zip").snapshot
    (path := tmp_path / "incident.html").write_text(incident_page(diagnose(snapshot), snapshot, "it"), encoding="utf-8")
    with visit(browser, path.as_uri()) as tab:
        assert tab.locator("table").count() > 1
        assert_fits_a_phone(tab)


def test_backticks_are_code_in_advice_and_text_in_what_the_user_wrote():
    advice = f"Resume it with `kill -CONT PID`, or `{MARKUP}`, or ` \u202e."
    finding = Finding(kind="rank_stuck", severity="warning", ranks=[1], summary="KeyError: `lr`", advice=advice)
    page = incident_page(Diagnosis(run_id="run", world_size=2, status="warning", findings=[finding]), None, "it")
    assert "with <code>kill -CONT PID</code>, or <code>&#34;&gt;&lt;img" in page
    assert ("or ` \\u202e." in page, "KeyError: `lr`" in page, "<img" in page) == (True, True, False)


@pytest.mark.parametrize("evidence", ["stacks", "operations", None])
def test_an_incident_without_figures_shows_no_zeros_and_keeps_markup_as_text(browser, tmp_path, evidence):
    frames = (Frame(f"/src/{MARKUP}\udc80\u202e.py", 7, MARKUP, MARKUP),)
    detail = RankDetail(stacks=Stacks([Thread(MARKUP, frames)]))
    if evidence == "operations":
        detail = RankDetail({1: Call("all_reduce", MARKUP, frames=frames)}, [Op(1, 5, 0)])
    snapshot = evidence and Snapshot(MARKUP, 3, ranks={n: RankState(n) for n in (0, 1)}, details={1: detail})
    where = [Place(1, frames[0].file, 7, MARKUP, MARKUP)]
    finding = Finding(kind="rank_stuck", severity="warning", ranks=[1], summary=MARKUP, evidence=[MARKUP], where=where)
    diagnosis = Diagnosis(run_id=MARKUP, world_size=3, status="warning", findings=[finding], unseen_ranks=[2])
    (path := tmp_path / "incident.html").write_text(incident_page(diagnosis, snapshot, MARKUP), encoding="utf-8")
    with visit(browser, path.as_uri()) as tab:
        text = tab.text_content("body")
        assert not tab.locator("img").count()
        assert r"\udc80\u202e.py:7" in text
        assert not re.search(r"running|Step|Memory|Loss|Age|process 0|\b0(\.0)? ?(ms|s|B|%)(?!\w)", text)
        if evidence:
            assert "no report" in tab.inner_text("#map")
            tab.click(".finding .frames a")
            assert tab.inner_text(":target h2").startswith("Rank 1")
