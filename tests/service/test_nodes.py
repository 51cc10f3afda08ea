"""Jobs of several nodes, each a torchrun of its own."""

import json
import os
import signal
import subprocess
import uuid

import pytest

from support.jobs import Metrics, need, two_nodes
from support.ports import free_port

SCRIPT = """
    rank = toy.join()
    model, optimizer = toy.ddp()
    for batch in toy.batches(3):
        toy.train_step(model, optimizer, batch)
    reached("trained")
    gate()
    if os.path.exists(f"raise{rank}"):
        raise KeyError("labels")
    dist.barrier()
"""
NO_PROXY_HERE = {"HTTP_PROXY": "http://127.0.0.1:1", "http_proxy": "http://127.0.0.1:1", "DISTOBS_STALL_AFTER": "600"}


@pytest.fixture
def nodes(launch, tmp_path):
    def start(ranks=1, **env):
        port = free_port()
        started = [
            launch(SCRIPT, two_nodes(node, port, ranks), folder=tmp_path, **NO_PROXY_HERE | env) for node in (0, 1)
        ]
        started[0].reached("trained", 2 * ranks)
        return started

    return start


def series(metrics):
    return sorted(
        (sample.name, sorted(sample.labels.items())) for sample in metrics.samples if "fetch" not in sample.name
    )


def test_the_aggregator_federates_both_nodes(nodes):
    first, second = nodes(ranks=2)
    first.metrics(
        lambda metrics: metrics.per_rank("steps_total") == [3] * 4 and metrics.value("job_steps", stat="min") == 3
    )
    assert second.metrics(path="/node/metrics").by("rank", "rank_up") == {"2": 1, "3": 1}

    def nodes_add_up():
        together = Metrics(first.get("/node/metrics").text + second.get("/node/metrics").text)
        return series(together) == series(first.metrics())

    first.until(nodes_add_up)
    of_job = Metrics("".join(job.get("/node/metrics?level=job").text for job in (first, second)))
    assert of_job.value("world_size") == 4 and not of_job.find("steps_total")
    assert [entry["targets"] for entry in first.get("/sd").json()] == [
        [f"127.0.0.1:{job.port}"] for job in (first, second)
    ]
    for job in (first, second):
        assert job.get("/ranks/3/stacks?format=json").json()["groups"][0]["ranks"] == [3]
    assert first.get("/fr_trace?format=json").json()["responded"] == 4
    assert first.get("/tcpstore?format=json").json()["keys"]["distobs/aggregator"] == "***"
    first.verdict()
    assert first.cli("doctor").returncode == 0
    for job in (first, second):
        job.finish()
        assert "finished after" in job.log
        assert not job.warnings()


def test_a_silent_node_is_down_within_the_scrape_timeout_and_comes_back(nodes):
    first, second = nodes(DISTOBS_ABORT_AFTER="0", DISTOBS_HANG_AFTER="600")
    first.metrics(lambda metrics: metrics.per_rank("rank_up") == [1, 1])
    (agent,) = second.agents()
    os.kill(agent, signal.SIGSTOP)
    reply = first.get("/metrics", headers={"X-Prometheus-Scrape-Timeout-Seconds": "0.5"})
    assert Metrics(reply.text).per_rank("rank_up") == [1, 0]
    finding = first.finding("node_unreachable")
    assert (finding["ranks"], finding["severity"]) == ([1], "warning")
    assert "PARTIAL DATA: 1/2 workers responded" in first.get("/stacks").text
    assert first.metrics().value("failed_ranks") == 1
    os.kill(agent, signal.SIGCONT)
    first.logged("distobs: cleared")
    assert first.metrics().per_rank("rank_up") == [1, 1]
    first.finish()


def test_a_death_on_another_node_is_named_on_both(nodes, tmp_path):
    first, second = nodes()
    first.metrics(lambda metrics: metrics.per_rank("rank_up") == [1, 1])
    (tmp_path / "raise1").touch()
    first.open_gate()
    for job in (first, second):
        assert job.wait() != 0
        assert "CRITICAL  Rank 1 raised KeyError: 'labels'" in job.log
        assert "Rank 0 raised" not in job.log


def test_when_rank_0s_node_is_lost_the_other_saves_its_own_evidence(nodes, tmp_path):
    first, second = nodes()
    first.metrics(lambda metrics: metrics.per_rank("rank_up") == [1, 1])
    first.kill()
    second.logged("lost the aggregator")
    second.open_gate()
    assert second.wait() != 0
    (finding,) = json.loads(second.cli("doctor", "--json", tmp_path / "out").stdout)["findings"]
    assert (finding["kind"], finding["ranks"], finding["severity"]) == ("node_unreachable", [0], "critical")


def test_an_unwatched_node_that_others_wait_for_is_missing(launch, tmp_path):
    port, source = free_port(), "gate('never') if os.environ['RANK'] == '1' else toy.join()"
    first, _ = (
        launch(source, two_nodes(n, port), folder=tmp_path, watched=not n, DISTOBS_STALL_AFTER="1") for n in (0, 1)
    )
    finding = first.finding("rank_missing")
    assert (finding["ranks"], finding["waiting_ranks"]) == ([1], [0])
    assert first.metrics().per_rank("rank_up") == [1, 0]


def test_serve_keeps_the_verdict_after_the_job_is_gone(launch, nodes, tmp_path):
    server = launch("", ["distobs", "serve"], watched=False, DISTOBS_TOKEN="shared-token")
    jobs = nodes(DISTOBS_TOKEN="shared-token", DISTOBS_AGGREGATOR=server.url)
    server.metrics(lambda metrics: metrics.per_rank("steps_total") == [3, 3])
    (tmp_path / "raise0").touch()
    jobs[0].open_gate()
    assert all(job.wait() for job in jobs)
    assert server.finding("rank_died")["ranks"] == [0]
    assert server.metrics().per_rank("rank_up") == [0, 0]
    assert server.cli("doctor", server.url).returncode == 1


@pytest.fixture
def namespaces():
    """Two hosts of our own, joined by a cable."""
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    ip, names = need("ip"), [f"distobs{uuid.uuid4().hex[:8]}" for _ in range(2)]
    try:
        for name in names:
            subprocess.run([ip, "netns", "add", name], check=True)
        subprocess.run(
            [ip, "-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", names[1]], check=True
        )
        for host, name in enumerate(names, 1):
            for command in (f"addr add 10.99.0.{host}/24 dev eth0", "link set eth0 up", "link set lo up"):
                subprocess.run([ip, "-n", name, *command.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name])


def test_nodes_find_each_other_across_a_network_with_default_addresses(namespaces, launch, tmp_path):
    env = {"DISTOBS_BIND": None, "DISTOBS_PORT": None, "GLOO_SOCKET_IFNAME": "eth0"}
    jobs = [
        launch(SCRIPT, two_nodes(node, 29500, address="10.99.0.1"), folder=tmp_path, prefix=inside, **env)
        for node, inside in enumerate(namespaces)
    ]
    jobs[0].reached("trained", 2)

    def from_second_node(path):
        client = f"from support.jobs import http; reply = http('http://10.99.0.1:26000{path}'); print('#', reply.status_code); print(reply.text)"
        return subprocess.run(
            [*namespaces[1], "python", "-c", client], env=jobs[1].env, capture_output=True, text=True
        ).stdout

    jobs[0].until(lambda: Metrics(from_second_node("/metrics")).per_rank("steps_total") == [3, 3])
    assert from_second_node("/stacks").startswith("# 401")
    assert "10.99.0.2:26000" in from_second_node("/sd")
    for job in jobs:
        job.finish()
