"""Writes docs/pictures/, from real jobs: one whose rank 2 runs out of data early, and the tutorial's two."""

import contextlib
import socket
import tempfile
from pathlib import Path

from support.docs import tutorial
from support.jobs import TESTS, Job, torchrun
from support.servers.browser import chromium, visit

PICTURES = TESTS.parent / "docs" / "pictures"
WIDTH = 1100
SCRIPT = """
    rank = toy.join()
    model, _ = toy.ddp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
    for inputs, targets in toy.batches(499 if rank == 2 else 500):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    dist.barrier()
"""
_RENAME = r"""([host, folder]) => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode;
        text.data = text.data.replaceAll(folder, "examples").replace(new RegExp(`\\b${host}\\b`, "g"), "node-0");
    }
}"""


def picture(browser, job, url, name, down_to, within=None):
    """The page from its top to the end of one element, without this machine's name and paths."""
    with visit(browser, url, within, viewport={"width": WIDTH, "height": 2000}) as tab:
        tab.route("**/*", lambda route: None)  # a refresh would put them back
        tab.evaluate(_RENAME, [socket.gethostname(), str(job.folder)])
        last = tab.locator(down_to).first.bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + 10}
        tab.screenshot(path=PICTURES / f"{name}.png", clip=clip)


def picture_hang(browser, job, name):
    job.finding("collective_mismatch")
    job.until(lambda: job.get("/api/v1/overview").json()["step_age"] > 5)
    picture(browser, job, job.url, name, "#ranks")


def picture_slow_run(browser, job):
    job.metrics(lambda metrics: (metrics.value("steps_total", rank=0) or 0) > 60)
    picture(browser, job, f"{job.url}/timeline?step=50", "tutorial-timeline", "section.chart", job.url)
    job.wait()
    page = job.folder / "slow.html"
    job.cli("report", "slow", "--html", page)
    picture(browser, job, page.as_uri(), "tutorial-report", "#bottleneck-input")


def main():
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        folder = Path(scratch)
        with contextlib.closing(Job(folder / "short", SCRIPT, torchrun(4), DISTOBS_RUN_ID="brave-otter")) as job:
            picture_hang(browser, job, "overview")
        with contextlib.closing(tutorial.follow(Job, folder / "hang", "hang")) as job:
            picture_hang(browser, job, "tutorial-hang")
        with contextlib.closing(tutorial.follow(Job, folder / "slow", "slow")) as job:
            picture_slow_run(browser, job)


if __name__ == "__main__":
    main()
