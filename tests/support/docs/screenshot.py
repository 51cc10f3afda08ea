"""Writes docs/overview.png: the overview of a real job of four ranks, one of which runs out of data early."""

import socket
import tempfile
from pathlib import Path

from support.jobs import Job, torchrun
from support.servers.browser import chromium, visit

TARGET = Path(__file__).resolve().parents[3] / "docs" / "overview.png"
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


def main():
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        job = Job(folder, SCRIPT, torchrun(4), DISTOBS_RUN_ID="brave-otter")
        try:
            job.finding("collective_mismatch")
            job.until(lambda: job.get("/api/v1/overview").json()["step_age"] > 5)
            with visit(browser, job.url, viewport={"width": WIDTH, "height": 900}) as tab:
                tab.route("**/*", lambda route: None)  # a refresh would put the machine's name back
                tab.locator("h3", has_text=socket.gethostname()).evaluate("title => title.textContent = 'node-0'")
                ranks = tab.locator("#ranks").bounding_box()
                tab.screenshot(
                    path=TARGET, clip={"x": 0, "y": 0, "width": WIDTH, "height": ranks["y"] + ranks["height"] + 10}
                )
        finally:
            job.close()


if __name__ == "__main__":
    main()
