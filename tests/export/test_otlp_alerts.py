"""A real job that nothing scrapes: its OTLP export goes through a bridge into a real Prometheus with the rules."""

from support.dashboards import FOLDER
from support.jobs import torchrun
from support.servers import otlp_bridge
from support.servers.otlp import Sink
from support.servers.prometheus import prometheus

SCRIPT = """
    rank = toy.join()
    model, optimizer = toy.ddp()
    step = 0
    while True:
        toy.train_step(model, optimizer, (torch.ones(2, 16), torch.ones(2, 1)))
        step += 1
        if step == 5 and rank == 1:
            gate("recover")
        if step == 6:
            reached("recovered")
        time.sleep(0.1)
"""


def test_a_hang_raises_its_alert_and_its_end_clears_it_without_waiting_for_the_next_export(launch, tmp_path):
    with Sink() as sink, prometheus(tmp_path, [], rules=FOLDER / "rules") as query:
        env = {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{sink.url}/v1/metrics", "DISTOBS_HANG_AFTER": "3"}
        env |= {"OTEL_METRIC_EXPORT_INTERVAL": "3600000", "OTEL_RESOURCE_ATTRIBUTES": "k8s.namespace.name=ml"}
        job = launch(SCRIPT, torchrun(2), DISTOBS_RUN_ID="pushed", DISTOBS_STRAGGLER_SHARE="1", **env)
        written = 0

        def ask(expression):
            nonlocal written
            points = sink.points[written:]
            written += len(points)
            otlp_bridge.write(query.address, points)
            return [each["metric"] for each in query(expression, wait=False) or ()]

        query("vector(1)")
        (alert,) = job.until(lambda: ask('ALERTS{severity="critical"}'), "the alert")
        assert alert.items() >= {"alertname": "DistobsJobHung", "run_id": "pushed", "namespace": "ml"}.items()
        assert [(each["kind"], each["rank"]) for each in ask("distobs_finding")] == [("rank_stuck", "1")]
        job.open_gate("recover")
        job.until(lambda: ask('distobs_job_status{status="healthy"} == 1'), "the recovery")
        assert not ask("distobs_finding")
        job.until(lambda: not ask("ALERTS"), "the alert's end")
        groups = query("", "rules")["groups"]
        assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}
