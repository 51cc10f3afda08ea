"""What holds for every metric: which start at 0, which can be left out, and what they are called over OTLP."""

import math
import re
from pathlib import Path

import pytest

from distobs.aggregator.metrics import federation
from distobs.diagnosis.rules import all_kinds
from distobs.dumper.metrics import ERROR_REASONS
from distobs.export.otlp_messages import encode
from distobs.export.points import ended, points
from distobs.export.prometheus import Samples, join
from distobs.model.catalogue import EXTRA, FETCH_ENDPOINTS, FETCH_FAILURE_REASONS, PREFIX
from distobs.model.findings import Finding
from distobs.model.scale import ScalePolicy
from distobs.protocol.requests import REQUESTS
from distobs.service import base
from support.dashboards import FOLDER
from support.docs.reference import ALL_METRICS
from support.fleet import Fleet
from support.jobs import Metrics, http, until
from support.servers.otlp import ExportMetricsServiceRequest, plain
from support.servers.otlp_bridge import prometheus_name

SOURCE = Path(__file__).parents[2] / "distobs"
# The counters and histograms that a job lacks until something happens, by the reason. Every other starts at 0.
NOT_AT_ZERO = {
    "a 0 would be a guess, as distobs cannot see it in every script": """
        forward_passes_total samples_total trained_samples_total tokens_total step_phase_seconds_total
        steps_total step_duration_seconds job_samples_total job_trained_samples_total job_tokens_total""",
    "its labels come from the script or from torch": """
        collectives_total collective_bytes_total collective_wait_seconds_total torch_waits_total
        torch_wait_seconds_total gpu_xid_errors_total compile_graph_breaks_total compile_failures_total
        compile_cache_total compile_insights_total torch_signposts_total torch_trace_records_total torch_exports_total
        torch_export_seconds_total torch_export_events_total torchscript_calls_total""",
    "it needs a GPU": """
        device_timed_steps_total device_phase_seconds_total gpu_ecc_errors_total gpu_remapped_rows_total
        gpu_nvlink_errors_total cuda_allocation_retries_total cuda_out_of_memory_total""",
    "it starts at 0 once the job uses the feature": """
        otlp_exported_total otlp_dropped_total trace_steps_lost_total user_updates_dropped_total
        compile_phase_seconds_total compile_triton_builds_total""",
    "it rises with each step or dump": """
        dumper_forward_passes_total dumper_file_size_bytes dumper_write_duration_seconds""",
}
DUMPS_ONCE = """
    from distobs import dumper
    import distobs
    distobs.start()
    dumper.configure(enable=True, dir="dumps", exp_name="run", enable_output_console=False)
    dumper.dump("one", torch.ones(1))
    dumper.flush()
    reached("dumped")
    gate("step")
    net = toy.network()
    toy.train_step(net, torch.optim.SGD(net.parameters()), (torch.ones(2, 16), torch.ones(2, 1)))
    gate()
"""


def families(metrics):
    return {re.sub(r"_(bucket|count|sum)$", "", sample.name) for sample in metrics.samples}


def test_every_counter_is_there_before_the_first_step_or_has_a_reason_not_to_be(launch):
    job = launch(DUMPS_ONCE)
    job.reached("dumped")
    metrics = job.metrics(lambda metrics: metrics.find("job_seconds_total"))
    counters = {metric.name for metric in ALL_METRICS if metric.kind != "gauge"}
    excused = {PREFIX + name for names in NOT_AT_ZERO.values() for name in names.split()}
    assert excused <= counters
    assert counters - excused - families(metrics) == set()
    assert metrics.by("reason", "dumper_errors_total") == dict.fromkeys(ERROR_REASONS, 0)
    assert metrics.by("outcome", "knob_changes_total") == {"applied": 0, "missed": 0}
    assert metrics.value("recompiles_total") == metrics.value("dump_size_bytes_count", kind="incident") == 0
    assert not metrics.find("samples_total") and not metrics.find("last_step_age_seconds")


def test_extras_can_be_left_out_and_a_source_that_is_off_has_no_zeros(launch):
    job = launch(DUMPS_ONCE, DISTOBS_EXTRA_METRICS="false", DISTOBS_DISABLE="compile")
    job.open_gate("step")
    metrics = job.metrics(lambda metrics: metrics.value("job_steps", stat="min") == 1)
    assert metrics.value("steps_total") == 1 and metrics.find("dumper_dumps_total")
    assert not families(metrics) & EXTRA
    assert not [name for name in families(metrics) if "compile" in name]
    assert "wait_counters" not in metrics.by("collector", "collector_success")


def test_the_extras_are_just_what_no_dashboard_or_rule_reads():
    text = "".join(path.read_text() for path in (*FOLDER.glob("*.json"), *FOLDER.glob("rules/*")))
    read = {re.sub(r"_(bucket|count|sum)$", "", name) for name in re.findall(r"(?<!:)distobs_\w+", text)}
    assert {metric.name for metric in ALL_METRICS} - read == EXTRA


def test_the_first_lost_second_and_failed_fetch_raise_series_that_were_at_zero():
    def scrape():
        return Metrics(http(f"{fleet.url}/metrics?level=job").text)

    with Fleet(4) as fleet:
        before = scrape()
        fleet.run(fleet.job.fan_out.handler("pyspy_dump", [99], 1))
        after = until(scrape)
    labels = {"endpoint": "pyspy_dump", "reason": "missing"}
    assert [each.value("fetch_failures_total", **labels) for each in (before, after)] == [0, 1]
    causes = {cause.name or name for name, kind in all_kinds().items() for cause in kind.causes}
    assert before.by("cause", "lost_seconds_total") == dict.fromkeys(causes, 0)
    assert before.value("fetch_duration_seconds_count", endpoint="details") == 0


def test_the_jobs_own_series_fit_the_sample_limit_that_the_manual_advises():
    with Fleet(64) as fleet:
        for endpoint in (*(f"handler_{at}" for at in range(100)), *FETCH_ENDPOINTS):
            fleet.run(fleet.job.fan_out.handler(endpoint, [999], 1))
        of_all = {"severity": "warning", "summary": "", "ranks": list(range(64))}
        fleet.job.verdict.findings = [Finding(kind=kind, **of_all) for kind in sorted(all_kinds())[:8]]
        metrics = Metrics(http(f"{fleet.url}/metrics?level=job").text)
    assert len(metrics.find("finding")) == 8 * 32 and len(metrics.samples) < 1500


def test_the_lists_of_labels_have_all_that_the_source_uses():
    def used(pattern, folder=""):
        return {found for path in (SOURCE / folder).rglob("*.py") for found in re.findall(pattern, path.read_text())}

    handlers = used(r'(?:CallHandler\(|fan_out\.handler\(|(?:fetch_documents|show_texts)\(request, )"(\w+)"')
    slots = {name.lower() for name in used(r"read_slots\([\w.]+, slots\.(\w+)")}
    assert handlers and slots and (REQUESTS.keys() - {"handler", "slot"}) | handlers | slots <= set(FETCH_ENDPOINTS)
    assert used(r'(?:Answer\.failure|LinkError)\("(\w+)"') - {"absent"} == set(FETCH_FAILURE_REASONS)
    assert used(r'(?:fail_with\(|\breason = )"(\w+)"', "dumper") == set(ERROR_REASONS)


def over_otlp(found):
    request = ExportMetricsServiceRequest.FromString(encode("metrics", {}, [({}, point) for point in found]))
    return request.resource_metrics[0].scope_metrics[0].metrics


def test_the_standard_mapping_gives_every_name_back():
    samples = Samples("run")
    for metric in ALL_METRICS:
        samples.add_own(metric.name, metric.kind, metric.help, {}, metric.buckets, [0] * (len(metric.buckets) + 2))
    assert list(map(prometheus_name, over_otlp(points(samples, 1, 2, {})))) == [each.name for each in ALL_METRICS]


def test_a_finding_that_has_gone_is_ended_in_a_message_of_its_own_and_may_come_back():
    def export(now, *ranks):
        samples = Samples("run")
        for rank in ranks:
            samples.add("finding", 1, rank=rank)
        return list(points(samples, 0, now, {}))

    first, second = export(1, "0", "1", "2"), export(2, "2")
    sent = over_otlp([*second, *ended(first, second, 2), *export(3, "0")])
    seen = [[(plain(p.attributes)["rank"], p.time_unix_nano, p.flags) for p in each.gauge.data_points] for each in sent]
    assert seen == [[("2", 2, 0)], [("0", 2, 1)], [("1", 2, 1)], [("0", 3, 0)]]


def test_a_verdict_that_stays_the_same_is_no_reason_to_export():
    with Fleet(4, slow=2) as slow, Fleet(4) as well:
        facts = federation.alerting_facts(slow.job)
        slow.run(slow.service.watch.look())
        assert facts == federation.alerting_facts(slow.job) != federation.alerting_facts(well.job)


@pytest.mark.parametrize(("grace", "expected"), [(0.0, 3), (3600.0, 1)], ids=["small job", "large job"])
def test_a_flapping_verdict_is_exported_less_often_in_a_large_job(monkeypatch, grace, expected):
    exported = []
    with Fleet(4) as fleet:
        monkeypatch.setattr(base, "policy_for", lambda _: ScalePolicy(grace_seconds=grace))
        monkeypatch.setattr(base.exporter, "sends", lambda signal: signal == "metrics")
        monkeypatch.setattr(federation, "export_job_series", exported.append)
        fleet.service._metrics_due_at = math.inf
        for status in ("warning", "healthy", "warning", "warning"):
            fleet.job.verdict.status = status
            fleet.run(fleet.service._export_metrics_if_due())
    assert len(exported) == expected


def test_a_histogram_with_a_negative_bucket_has_its_count_and_sum_where_the_format_allows_them():
    samples = Samples("run")
    samples.add_own("reward", "histogram", "", {}, (-1.0, 1.0), [2, 1, 0, -3.5])
    classic, openmetrics = (join(samples.render(form), form) for form in (False, True))
    assert b'reward_count{run_id="run"} 3' in classic and b'reward_sum{run_id="run"} -3.5' in classic
    assert b"reward_bucket" in openmetrics and b"_sum" not in openmetrics and b"_count" not in openmetrics
    assert [(point.counts, point.value) for point in points(samples, 1, 2, {})] == [([2, 1, 0], None)]
