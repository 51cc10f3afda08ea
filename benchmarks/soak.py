"""A real two-node job, scraped and with its pages polled: nothing may grow or be found. Needs root, for namespaces.

python benchmarks/soak.py [MINUTES]
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import harness  # noqa: F401  (puts the tests' support on the path)
import psutil

from support import ordeals
from support.servers.hosts import Network

# Early is the second sixth of the run, when caches have filled; late is the last sixth.
PARTS, SAMPLES_PER_PART = 6, 10
# What may come on top of the early median: allocators move by a few MB, and requests in flight hold descriptors.
SLACK = {"MB": 5, "descriptors": 3, "threads": 2, "series": 0, "files": 0, "MB in files": 0.1}
MEMORY_SHARE = 0.03  # or this, if it is more: each flight-recorder dump moves a rank's memory up or down by 10 MB
# A profile loads libraries into a rank and slows it, so it is not what a dashboard polls.
PAGES = [path for path in ordeals.EVERY_PAGE if path != "/profile"]


def sample(jobs, processes, series):
    figures = {}
    for name, process in processes.items():
        memory = process.memory_info()  # without mapped files, whose eviction would hide a leak
        figures[name, "MB"] = (memory.rss - memory.shared) / 1e6
        figures[name, "descriptors"] = process.num_fds()
        figures[name, "threads"] = process.num_threads()
    for name, job, path in zip(("aggregator", "agent"), jobs, ("/metrics", "/node/metrics"), strict=True):
        scraped = job.metrics(path=path).samples
        figures[name, "series"] = len(scraped)
        series.update(f"{each.name} {each.labels}" for each in scraped)
        files = [*job.host.path("/dev/shm").rglob("*"), *Path(job.env["DISTOBS_DIR"]).rglob("*")]
        figures[name, "files"], figures[name, "MB in files"] = len(files), 0
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                figures[name, "MB in files"] += file.stat().st_size / 1e6
    return figures


def measure(minutes=30.0):
    with tempfile.TemporaryDirectory() as folder, Network(folder) as network:
        first, second = jobs = [network.launch(node, ordeals.TRAIN, ordeals.static(node)) for node in (0, 1)]
        ordeals.watched(first)
        pids = {f"rank {rank['rank']}": rank["pid"] for rank in first.get("/api/v1/ranks").json()["ranks"]}
        pids |= {"aggregator": min(first.agents()), "agent": min(second.agents())}
        processes, samples = {name: psutil.Process(pid) for name, pid in pids.items()}, []
        with (
            ordeals.polling(jobs, ["/metrics", "/node/metrics"], clients=1, pause=1) as (_, scrape_errors),
            ordeals.polling(jobs, PAGES, clients=1, pause=0.5) as (answered, page_errors),
        ):
            began, series = time.monotonic(), set()
            for count in range(1, PARTS * SAMPLES_PER_PART + 1):
                time.sleep(max(0, began + 60 * minutes * count / PARTS / SAMPLES_PER_PART - time.monotonic()))
                known = set(series)
                samples.append(sample(jobs, processes, series))
                for new in sorted(series - known) if count > SAMPLES_PER_PART else ():
                    print(f"New series: {new}", flush=True)
        for job in jobs:
            job.finish()
        steps = first.reached("done")[0]["steps"]
        print(f"{minutes:g} minutes, {steps} steps, {len(answered)} of {len(PAGES)} pages answered")
        for name, unit in sorted(samples[0]):
            early, late = (
                statistics.median(each[name, unit] for each in part)
                for part in (samples[SAMPLES_PER_PART : 2 * SAMPLES_PER_PART], samples[-SAMPLES_PER_PART:])
            )
            flat = late <= early + max(SLACK[unit], MEMORY_SHARE * early if unit == "MB" else 0)
            print(f"{name:12}{unit:12} early {early:8.1f}  late {late:8.1f}  {'flat' if flat else 'GROWS'}", flush=True)
            yield flat
        marks = ("distobs: WARNING", "distobs: CRITICAL", "distobs: warning")
        troubles = [line for job in jobs for line in job.log.splitlines() if line.startswith(marks)]
        troubles += [f"{path}: {text}" for path, text in scrape_errors + page_errors]
        print(f"Findings, warnings and server errors: {len(troubles)}", *troubles, sep="\n", flush=True)
        yield not troubles


if __name__ == "__main__":
    sys.exit(not all(list(measure(*map(float, sys.argv[1:])))))
