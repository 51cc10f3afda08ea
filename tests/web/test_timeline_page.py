"""The timeline in Chromium, on one real DDP job that has a slow step, fills its rings and hangs, in that order."""

import pytest

from distobs.protocol import layout
from support.jobs import NO_STRAGGLERS, Job, torchrun
from support.servers.browser import visit

SLOW_STEP = 60
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True}
SCRIPT = f"""
    import distobs
    rank = toy.join()
    layers = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    count = [0]
    def train(pause=0.05, spans=0):
        count[0] += 1
        with distobs.span("<load>"):
            time.sleep(pause)
        for _ in range(spans):
            with distobs.span("filler"):
                pass
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    for step in range(1, {SLOW_STEP} + 20):
        train(2.0 if (step, rank) == ({SLOW_STEP}, 1) else 0.05)
    while True:
        train()
        seen = torch.tensor(float(os.path.exists("seen.gate")))
        dist.all_reduce(seen)
        if seen:
            break
    for _ in range(20):
        train(0.0, {layout.RING_EVENTS} // 20)
    def stick(gradient):
        reached("stuck", step=count[0])
        gate("never")
    if rank == 1:  # between two buckets
        layers[0].weight.register_hook(stick)
    train()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("timeline"), SCRIPT, torchrun(2), **NO_STRAGGLERS)
    try:
        yield job
    finally:
        job.close()


def width(tab, selector):
    return tab.locator(selector).first.bounding_box()["width"]


def test_a_tap_on_a_peak_opens_its_step_beside_a_typical_one(job, browser):
    def peaks():
        recent = job.get("/api/v1/overview").json()["recent"]
        return len(recent) > 2 and [point["slowest_seconds"] for point in recent if point["slowest_step"] == SLOW_STEP]

    assert job.until(peaks, "the peak")[0] >= 2.0
    with visit(browser, job.url, **PHONE) as tab:
        tab.tap(f"#peak-{SLOW_STEP}")
        slow = f"#step-{SLOW_STEP}"
        typical = ".chart > div:has-text('A typical step')"
        tab.wait_for_selector(f"{slow} [data-rank='1'] .badge >> text=late")
        assert "all_reduce" in tab.inner_text(f"{slow} [data-rank='0'] .bars")
        assert width(tab, f"{slow} .bars .step") > 2 * width(tab, f"{typical} .bars .step")
        assert tab.inner_text(f"{slow} .ticks") == tab.inner_text(f"{typical} .ticks")
        assert "backward" in tab.inner_text(".key")
        assert tab.inner_text("#difference td >> nth=0") == "<load>"
        tab.tap(f"{slow} [data-rank='0'] summary")
        assert "all_reduce train.py:" in tab.inner_text(f"{slow} [data-rank='0'] table")
        assert tab.evaluate("document.documentElement.scrollWidth") == 360


def hang(job):
    job.open_gate("seen")
    step = job.reached("stuck")[0]["step"]
    job.until(lambda: step in [each["step"] for each in job.get("/api/v1/diagnosis").json()["findings"]])
    return step


def test_a_finding_opens_the_hung_step_with_the_wait_and_the_culprit(job, browser):
    step = hang(job)
    with visit(browser, job.url) as tab:
        tab.click(f".finding a:text-is('step {step}')")
        victim, culprit = (f"#step-{step} [data-rank='{rank}']" for rank in (0, 1))
        assert [tab.inner_text(f"{row} .who small") for row in (victim, culprit)] == ["waiting", "culprit"]
        assert "all_reduce" in tab.inner_text(f"{victim} .bars")
        assert tab.inner_text(f"{culprit} .bars .stop").startswith("culprit: ")
        assert "A typical step" in tab.inner_text(".chart")
    events = job.get("/timeline?format=perfetto&steps=1").json()["traceEvents"]
    names = [event["args"]["name"].split(" on ")[0] for event in events if event["name"] == "process_name"]
    assert names == ["rank 0 (waiting)", "rank 1 (culprit)"]
    lasting = [event for event in events if event["name"] == "all_reduce" and "distobs.ended" in event["args"]]
    assert [(event["pid"], event["dur"] > 0) for event in lasting] == [(1, True)]


def test_the_list_opens_a_slow_step_that_the_rings_have_lost(job, browser):
    hang(job)
    with visit(browser, f"{job.url}/timeline?step=2", job.url) as tab:
        tab.click(f"#slowest-steps a:text-is('step {SLOW_STEP}')")
        tab.wait_for_selector(f"#step-{SLOW_STEP} [data-rank='1'] .badge >> text=late")
        assert tab.locator(".chart .row").count() == 4
    assert [job.get(f"/timeline?{bad}").status_code for bad in ("step=0", "step=x", "step=1&steps=1")] == [400] * 3
