"""The aggregator under simulated ranks: scale.py [RANKS], where RANKS is a multiple of 1,024 (default 16,384)."""

import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from harness import report
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from simulator.job import SimulatedJob

from distobs.model.scale import policy_for

BASE_RANKS = 1024
SCRAPE_SECONDS = 15.0
DEADLINE_SECONDS = 10.0  # Prometheus's default timeout, and that of the pages
PAGES = ("/", "/metrics", "/metrics?level=job", "/node/metrics", "/sd", "/stacks", "/api/v1/diagnosis")


def _request_ms(job, path, rounds, is_whole):
    """The aggregator's least CPU time during one request: the others have a full refresh of the ranks in them."""
    spent = []
    for _ in range(rounds):
        # As for a real client, every node has reported since the last request.
        time.sleep(policy_for(job.world_size).report_seconds)
        before = job.cpu_seconds()
        body = job.get(path)
        if is_whole(body):
            spent.append(1000 * (job.cpu_seconds() - before))
            whole = body
    assert spent, job.log
    if len(spent) < rounds:
        print(f"{rounds - len(spent)} of {rounds} replies to {path} lacked ranks")
    return min(spent), whole.decode()


def _own_ms(work, rounds=3):
    spent = []
    for _ in range(rounds):
        before = time.process_time()
        work()
        spent.append(1000 * (time.process_time() - before))
    return min(spent)


def _cores(job, began, used, seconds):
    """Since `began`, when it had `used` that much. The roll-ups are scraped meanwhile."""
    while (left := began + seconds - time.monotonic()) > 0:
        job.get("/metrics?level=job")
        time.sleep(min(left, SCRAPE_SECONDS))
    return (job.cpu_seconds() - used) / (time.monotonic() - began)


def _costs(job, rounds):
    job.tell("prepare")
    cores = _cores(job, time.monotonic(), job.cpu_seconds(), max(10, 2 * policy_for(job.world_size).refresh_seconds))
    scrape, text = _request_ms(
        job, "/metrics", rounds, lambda body: body.count(b"\ndistobs_steps_total{") == job.world_size
    )
    stacks, _ = _request_ms(job, "/stacks", rounds, lambda body: b"PARTIAL" not in body)
    assert "WARNING" not in job.log, job.log
    return SimpleNamespace(cores=cores, scrape=scrape, stacks=stacks, text=text, megabytes=job.peak_bytes() / 1e6)


def _beside_peers(job, costs):
    from torch.distributed.debug._frontend import fetch_aiohttp

    def merge():
        generate_latest(SimpleNamespace(collect=lambda: text_string_to_metric_families(costs.text)))

    def fetch():
        assert all("script.py" in reply.text for reply in fetch_aiohttp(urls, timeout=60))

    urls = [f"http://127.0.0.1:{port}/handler/dump_traceback" for ports in job.tell("listen") for port in ports]
    yield report("Scrape's CPU / prometheus_client's merge", costs.scrape, _own_ms(merge), "ms", 1 / 30)
    yield report("/stacks' CPU / torch's fetch_aiohttp", costs.stacks, _own_ms(fetch), "ms", 1 / 5)


def _slowest_reply(job):
    """Asked the moment that the nodes fall silent, and again once the aggregator knows."""

    def seconds(path):
        began = time.monotonic()
        job.get(path)
        return time.monotonic() - began

    job.tell("silence", 10)
    with ThreadPoolExecutor(len(PAGES)) as pool:
        slowest = max(pool.map(seconds, PAGES))
        job.finding("node_unreachable")
        slowest = max(slowest, *pool.map(seconds, PAGES))
    job.tell("silence", 0)
    job.become_healthy()
    return slowest


def _stuck_rank(job):
    culprit = job.world_size // 2 + 11
    began, used = job.stall(culprit), job.cpu_seconds()
    assert job.finding("rank_stuck")["ranks"] == [culprit], job.log
    yield report("One stuck rank is named / the limit", time.monotonic() - began, 10, "s", 1)
    yield report("CPU in the stall's first 20 s / one core", _cores(job, began, used, 20), 1, "", 0.5)
    assert len(job.finding("rank_stuck")["waiting_ranks"]) == job.world_size - 1


def scale(world_size=16_384):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{BASE_RANKS:,} simulated ranks on {BASE_RANKS // 8} nodes:")
    with SimulatedJob(BASE_RANKS) as job:
        base = _costs(job, rounds=9)
        yield from _beside_peers(job, base)
    print(f"{world_size:,} simulated ranks on {world_size // 8:,} nodes:")
    with SimulatedJob(world_size) as job:
        large, factor = _costs(job, rounds=5), world_size // BASE_RANKS
        yield report("CPU while training / one core", large.cores, 1, "", 0.5)
        for name, figure, unit in (
            ("CPU", "cores", ""), ("Scrape's CPU", "scrape", "ms"), ("/stacks' CPU", "stacks", "ms"),
            ("Memory", "megabytes", "MB"),
        ):  # fmt: skip
            yield report(
                f"{name} / that at {BASE_RANKS:,}", getattr(large, figure), getattr(base, figure), unit, factor
            )
        yield report("Slowest reply, a tenth silent / its deadline", _slowest_reply(job), DEADLINE_SECONDS, "s", 1)
        yield from _stuck_rank(job)
        series = sum(not line.startswith(b"#") for line in job.get("/metrics?level=job").splitlines())
        yield report("Series of the roll-ups / the limit", series, 500, "", 1)
        yield report("Peak memory / the limit", job.peak_bytes() / 1e6, 1000, "MB", 1)


if __name__ == "__main__":
    sys.exit(not all([*scale(*map(int, sys.argv[1:2]))]))
