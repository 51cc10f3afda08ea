"""The overview in Chromium, on one real job that trains, hangs, crashes and goes away. The tests follow that order."""

import zipfile

import msgspec
import pytest

from distobs.model.overview import Overview
from support.jobs import NO_STRAGGLERS, Job, torchrun
from support.servers.browser import visit
from support.servers.proxy import proxy

MARKUP = "<img src=x onerror=alert(1)>"
STUCK = f'gate("crash")  # {MARKUP}'
SCRIPT = f"""
    import runpy, threading
    rank = toy.join()
    threading.Thread(target=threading.Event().wait, name={MARKUP!r}, daemon=True).start()
    model, optimizer = toy.ddp()
    for batch in toy.batches(20000):
        toy.train_step(model, optimizer, batch)
        enough = torch.tensor(float(os.path.exists("hang.gate")))
        dist.all_reduce(enough)
        if enough:
            break
    if rank == 1:
        runpy.run_path(os.path.abspath({MARKUP + ".py"!r}), {{"gate": gate, "text": {MARKUP!r}}})
    dist.barrier()
"""
NOT_ANSWERED = ("Failed to load resource",)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    variables = NO_STRAGGLERS | {"DISTOBS_LINGER": "600", "HUB_TOKEN": "not-for-pages", "NOTE": MARKUP}
    folder = tmp_path_factory.mktemp("overview")
    (folder / f"{MARKUP}.py").write_text(f"{STUCK}\nraise ValueError(text)\n")
    job = Job(folder, SCRIPT, torchrun(3), **variables)
    try:
        job.until(lambda: len(overview(job).recent) >= 3 and overview(job).diagnosis.status == "healthy")
        yield job
    finally:
        job.close()


def overview(job):
    return msgspec.json.decode(job.get("/api/v1/overview").content, type=Overview)


def test_a_healthy_job_shows_its_pace_and_no_alarm(job, browser):
    shown = job.until(lambda: not (found := overview(job)).caveats and found)
    assert [node.ranks for node in shown.nodes] == [[(0, 3, 1)]]
    assert sum(shown.phase_shares.values()) == pytest.approx(1)
    assert shown.recent[-1].step_seconds >= 0.04  # a batch sleeps that long
    assert shown.recent[0].samples_per_second * shown.recent[0].step_seconds == pytest.approx(3 * 8)
    with visit(browser, job.url) as tab:
        tab.wait_for_selector("h1 >> text=Nothing is wrong")
        assert (tab.locator("#pace svg").count(), tab.locator("#map a").count()) == (3, 3)
        job.until(lambda: tab.inner_text(".notices") == "")


def test_pages_work_without_a_script_and_fit_a_phone(job, browser):
    with visit(browser, job.url, java_script_enabled=False, viewport={"width": 360, "height": 700}) as tab:
        tab.click("text=Memory >> nth=0")
        assert "MiB" in tab.inner_text("#map")
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        tab.click("#map a >> nth=2")
        assert tab.inner_text("h1").startswith("Rank 2")
        assert tab.evaluate("document.documentElement.scrollWidth") == 360


def test_light_and_dark_follow_the_system(job, browser):
    with visit(browser, job.url) as tab:
        reds = []
        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            reds.append(int(tab.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]))
        assert reds[0] > 200 > 50 > reds[1]


@pytest.mark.parametrize("how", [{"keeps_host": True}, {"prefix": "/team/run-7"}], ids=["forwarded", "prefix"])
def test_pages_work_on_another_port_and_under_a_prefix(job, browser, how):
    token = job.state()["control_token"]
    with proxy(job.port, **how) as url, visit(browser, f"{url}?token={token}", url, expected=["status of 400"]) as tab:
        assert tab.url == url
        with tab.expect_response(lambda reply: reply.url == f"{url}?figure=input" and reply.ok):
            tab.click(".choice >> text=Input wait")
        tab.click("#map a >> nth=1")
        assert tab.url == f"{url}ranks/1/"
        links = tab.locator("a").evaluate_all("links => links.map(link => link.href)")
        assert all(link.startswith(url) for link in links)
        # Let in, and then refused for its empty body.
        assert tab.evaluate("fetch('../../api/v1/knobs', {method: 'POST'}).then(reply => reply.status)") == 400


def test_a_finding_arrives_without_taking_focus_scroll_details_or_the_figure(job, browser):
    with visit(browser, job.url, viewport={"width": 900, "height": 400}) as tab:
        tab.focus(".choice >> text=Memory")
        tab.keyboard.press("Enter")
        tab.wait_for_selector(".choice [aria-current] >> text=Memory")
        tab.click("#rank-table")
        tab.focus("#map a >> nth=0")
        tab.keyboard.press("ArrowRight")
        place = tab.locator("#map").bounding_box()["y"]
        job.open_gate("hang")
        tab.wait_for_selector("#finding-rank_stuck-1")
        assert tab.title().startswith("Warning")
        assert tab.evaluate("document.activeElement.pathname") == "/ranks/1/"
        assert tab.locator("#ranks details").get_attribute("open") is not None
        assert tab.inner_text(".choice [aria-current]") == "Memory"
        assert tab.locator("#map").bounding_box()["y"] == pytest.approx(place, abs=30)


def test_a_finding_leads_to_its_rank_and_line_and_markup_stays_text(job, browser):
    job.open_gate("hang")
    job.finding("rank_stuck")
    job.until(lambda: [node.states for node in overview(job).nodes] == ["w!w"])
    with visit(browser, job.url) as tab:
        assert not tab.locator("img").count()
        tab.click(f".finding .frames a:has-text('{MARKUP}.py:1')")
        assert tab.inner_text("h1").startswith("Rank 1")
        assert STUCK in tab.locator("#stack .pointed code").all_text_contents()
        assert MARKUP in tab.locator("#stack summary").all_inner_texts()
        assert "all_reduce" in tab.inner_text("#collectives tr >> nth=1")
        assert f"NOTE{MARKUP}" in tab.text_content("#environment")
        assert "not-for-pages" not in tab.content()
        assert not tab.locator("img").count()
        tab.click("text=Rank 2 →")
        assert tab.inner_text("#collectives td >> nth=0") == "barrier waiting"
    assert "Rank 1" in job.get("/ranks/1/?timeout=0.001").text


def test_open_pages_say_that_the_job_has_ended_and_offer_its_incident(job, browser):
    job.metrics()  # the agent now stays for one more scrape
    with visit(browser, f"{job.url}/knobs", job.url) as still, visit(browser, job.url) as tab:
        job.open_gate("hang")
        job.open_gate("crash")
        for each in (tab, still):
            each.wait_for_selector("#caveats >> text=The job failed")
            each.wait_for_selector("#standing .critical")
        assert MARKUP in tab.inner_text(".finding h2")
        with tab.expect_download() as download:
            tab.click("#incidents .saved >> text=Download")
        assert "findings.json" in zipfile.ZipFile(download.value.path()).namelist()
        tab.click("text=All saved")
        tab.click(".saved a >> nth=0")
        assert f"ValueError: {MARKUP}" in tab.inner_text("#rank-1")
        assert not tab.locator("img").count()
        tab.goto(f"{job.url}/ranks/1/")
        assert tab.inner_text("h1").startswith("Rank 1: raised ValueError")
        assert not tab.locator("img").count()
    assert "The job failed" in job.get("/stacks").text
    for name in ("incident-999.zip", "..%2Ftrain.py"):
        assert job.get(f"/incidents/{name}").status_code == 404


def test_open_pages_that_know_of_the_end_keep_to_it_when_the_agent_is_killed(job, browser):
    with (
        proxy(job.port, "/behind") as url,
        visit(browser, f"{url}knobs", url, expected=NOT_ANSWERED) as still,
        visit(browser, job.url, expected=NOT_ANSWERED) as tab,
    ):
        verdict = tab.inner_text("h1")
        job.kill()
        for each in (tab, still):
            each.wait_for_selector("#connection >> text=The job failed. distobs last answered")
        assert tab.inner_text("h1") == verdict
