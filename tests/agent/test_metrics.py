"""One real 4-rank job, whose script does not import distobs, as Prometheus sees it."""

import subprocess

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics

from distobs.model.catalogue import RANK_STATES
from support.docs.reference import ALL_METRICS
from support.jobs import Job, Metrics, need, torchrun
from support.servers.prometheus import prometheus

SCRIPT = """
    import gc
    rank = toy.join()
    model, optimizer = toy.ddp()
    for batch in toy.batches(10):
        loss = toy.train_step(model, optimizer, batch)
    dist.all_gather([torch.empty(5) for _ in range(4)], torch.ones(5))
    if rank == 0:
        dist.send(torch.ones(7, dtype=torch.int64), dst=3)
    if rank == 3:
        dist.recv(torch.ones(7, dtype=torch.int64), src=0)
    gc.collect()
    reached("trained", loss=loss.item())
    gate()
"""
RUN_ID = 'a "run" \\ <b>'


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("metrics"), SCRIPT, torchrun(4), DISTOBS_RUN_ID=RUN_ID)
    try:
        job.said = job.reached("trained", 4)
        job.metrics(lambda metrics: metrics.value("job_steps", stat="min") == 10)
        yield job
    finally:
        job.close()


def test_training_figures_are_those_of_the_script(job):
    metrics = job.metrics()
    assert metrics.per_rank("steps_total") == [10] * 4
    assert metrics.per_rank("forward_passes_total") == [10] * 4
    assert metrics.per_rank("step_duration_seconds_count") == [10] * 4
    assert metrics.per_rank("samples_total") == [80] * 4
    assert metrics.per_rank("learning_rate") == [0.01] * 4
    assert metrics.per_rank("loss") == [said["loss"] for said in job.said]


def test_phases_account_for_the_steps(job):
    metrics = job.metrics()
    phases = metrics.by("phase", "step_phase_seconds_total", rank=1)
    assert phases.keys() == {"input", "forward", "backward", "optimizer", "wait", "other"}
    assert phases["input"] >= 80 * 0.005
    assert sum(phases.values()) >= metrics.value("step_duration_seconds_sum", rank=1) * 0.999


def test_collectives_are_counted_with_their_bytes(job):
    metrics = job.metrics()
    assert metrics.per_rank("collectives_total", op="all_reduce") == [10] * 4
    assert metrics.per_rank("collective_bytes_total", op="all_reduce") == [10 * 4 * (16 * 32 + 32 + 32 + 1)] * 4
    assert metrics.by("rank", "collective_bytes_total", op="send") == {"0": 56}
    assert metrics.by("rank", "collectives_total", op="recv") == {"3": 1}
    assert {"all_reduce", "all_gather", "recv"} <= metrics.by("op", "collective_wait_seconds_total", rank=3).keys()


def test_process_figures_and_torchs_wait_counters_are_there(job):
    metrics = job.metrics(
        lambda metrics: len(metrics.find("torch_waits_total", counter="c10d.init_process_group")) == 4
    )
    assert min(metrics.per_rank("resident_memory_bytes")) > 50e6
    for name in ("cpu_seconds_total", "threads", "open_fds"):
        assert min(metrics.per_rank(name)) > 0
    assert min(metrics.per_rank("gc_pause_seconds_total", generation=2)) > 0
    assert set(metrics.by("collector", "collector_success").values()) == {1}
    assert {sample.value for sample in metrics.find("source_up")} == {1}


def test_what_cannot_be_seen_is_absent(job):
    metrics = job.metrics()
    for name in ("cuda_allocated_bytes", "gpu_utilization_ratio", "device_phase_seconds_total", "tokens_total"):
        assert not metrics.find(name)


def test_roll_ups_name_the_rank_at_the_maximum(job):
    metrics, losses = job.metrics(path="/metrics?level=job"), [said["loss"] for said in job.said]
    ordered = sorted(losses)
    assert metrics.by("stat", "job_loss") == {
        "min": ordered[0],
        "median": (ordered[1] + ordered[2]) / 2,
        "max": ordered[3],
    }
    assert metrics.value("job_max_rank", metric="loss") == losses.index(max(losses))
    assert (
        metrics.value("world_size"),
        metrics.value("failed_ranks"),
        metrics.value("job_state", state="running"),
    ) == (4, 0, 1)
    assert not metrics.find("steps_total")


def test_the_jobs_series_give_its_verdict_its_ranks_and_its_pages(job):
    metrics = job.metrics(path="/metrics?level=job")
    assert sorted(metrics.by("status", "job_status").values()) == [0, 0, 0, 1]
    assert metrics.by("url", "job_info") == {job.url: 1}
    assert metrics.value("job_samples_total") == 4 * 80
    states = [RANK_STATES[int(code)] for code in metrics.per_rank("job_rank_state")]
    assert len(states) == 4
    assert metrics.by("state", "job_ranks") == {state: states.count(state) for state in RANK_STATES}
    assert sum(metrics.by("phase", "job_phase_ratio").values()) == pytest.approx(1)


def test_every_series_is_in_the_catalogue_and_carries_the_run_id(job):
    declared = {metric.name: metric for metric in ALL_METRICS}
    for sample in job.metrics().samples:
        metric = declared.get(sample.name) or declared[sample.name.rpartition("_")[0]]
        scope = {"rank": {"rank"}, "node": {"agent"}, "job": set()}[metric.scope]
        assert sample.labels.keys() - {"le"} == {"run_id", *scope, *metric.labels}
        assert sample.labels["run_id"] == RUN_ID


def test_one_rank_can_be_scraped_alone(job):
    assert {sample.labels["rank"] for sample in job.metrics(path="/ranks/2/metrics").samples} == {"2"}


def test_promtool_accepts_the_metrics(job):
    checked = subprocess.run(
        [need("promtool"), "check", "metrics"], input=job.get("/metrics").content, capture_output=True
    )
    assert checked.returncode == 0, checked.stderr.decode()


def test_format_and_compression_are_negotiated(job):
    accept = (  # as Prometheus 3 asks where it wants native histograms
        "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited;q=0.6,"
        "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.5,"
        "text/plain;version=1.0.0;escaping=allow-utf-8;q=0.3,text/plain;version=0.0.4;q=0.2,*/*;q=0.1"
    )
    reply = job.get("/metrics", headers={"Accept": accept, "Accept-Encoding": "gzip"})
    assert reply.headers["Content-Encoding"] == "gzip"
    assert reply.headers["Content-Type"].startswith("application/openmetrics-text; version=1.0.0")
    assert reply.headers["Content-Type"].endswith("; escaping=underscores")
    assert "distobs_steps" in {family.name for family in parse_openmetrics(reply.text)}
    reply = job.get(
        "/metrics", headers={"Accept": "application/openmetrics-text;q=0.2,*/*;q=0.3", "Accept-Encoding": "gzip;q=0"}
    )
    assert "Content-Encoding" not in reply.headers
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert Metrics(reply.text).per_rank("rank_up") == [1] * 4


def test_real_prometheus_scrapes_it_directly_and_through_service_discovery(job, tmp_path):
    configs = [
        {"job_name": "whole", "static_configs": [{"targets": [f"127.0.0.1:{job.port}"]}]},
        {"job_name": "nodes", "http_sd_configs": [{"url": f"{job.url}/sd"}]},
    ]
    with prometheus(tmp_path, configs) as query:
        for name in ("whole", "nodes"):
            steps = query(f'distobs_steps_total{{job="{name}"}}')
            assert {(s["metric"]["rank"], s["metric"]["run_id"], s["value"][1]) for s in steps} == {
                (str(rank), RUN_ID, "10") for rank in range(4)
            }


def test_the_run_announces_itself_and_ends_with_a_summary(job):
    job.finish()
    assert f"distobs: watching 4 ranks at {job.url}" in job.log
    assert "10 steps" in job.log
    assert "Goodput " in job.log
    assert not job.warnings()
    assert "Server listening" not in job.log
