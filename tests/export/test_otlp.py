"""Real jobs that export through a real OTLP receiver."""

import base64
import json
import os
import signal
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
from google.protobuf import json_format

from support.jobs import Job, torchrun, two_nodes
from support.ports import free_port
from support.servers import otlp
from support.servers.otlp_bridge import prometheus_name
from support.servers.prometheus import prometheus

STEPS = 12
TRAINS = f"""
import random, distobs, gc
random.seed(0); torch.manual_seed(0)
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
tokens = distobs.counter("tokens")
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones({2 * STEPS}, 4), batch_size=2), 1):
    with distobs.span("iteration"):
        with distobs.span("<loss>"):
            loss = model(batch).sum()
        loss.backward()
        dist.all_reduce(torch.ones(10))
        tokens.inc(7)
        if step == 5:
            gc.collect()
        optimizer.step()
reached("trained", draw=random.random(), loaded=[name for name in sys.modules if name.startswith(("opentel", "grpc"))])
gate()
"""
CALLER = "00-" + "ab" * 16 + "-" + "cd" * 8 + "-01"


@pytest.fixture(scope="module", params=["grpc", "http/protobuf"])
def run(request, tmp_path_factory):
    """Four equally seeded ranks: on one node over gRPC, on two over HTTP."""
    folder, port = tmp_path_factory.mktemp("otlp"), free_port()
    commands = [torchrun(4)] if request.param == "grpc" else [two_nodes(node, port, ranks=2) for node in (0, 1)]
    with otlp.receiver(folder, request.param) as (sink, env):
        env |= {"OTEL_TRACES_SAMPLER": "always_on", "OTEL_METRIC_EXPORT_INTERVAL": "1000"}
        env |= {"OTEL_SERVICE_NAME": "trainer", "OTEL_RESOURCE_ATTRIBUTES": "team=a%20b"}
        env |= dict.fromkeys(("http_proxy", "grpc_proxy"), f"http://127.0.0.1:{free_port()}")
        jobs = [Job(folder / "job", TRAINS, commands[0], **env)]
        jobs += [Job(folder / "job", TRAINS, command, **env) for command in commands[1:]]
        try:
            job = jobs[0]
            said = job.reached("trained", 4)
            job.until(lambda: len([span for span in sink.spans if span.name == "step"]) >= STEPS, "the roots")
            job.get("/stacks", headers={"traceparent": CALLER})
            job.get("/ranks/3/handler/fr_trace_json")
            scrape = [{"job_name": "distobs", "static_configs": [{"targets": [f"127.0.0.1:{job.port}"]}]}]
            with prometheus(folder, scrape) as query:
                names = (
                    "distobs_step_duration_seconds_bucket",
                    'distobs_fetch_duration_seconds_bucket{endpoint="stacks"}',
                )
                exemplars = [query(name, "query_exemplars") for name in names]
            files = {form: job.get(f"/timeline?steps=4&format={form}").json() for form in ("otlp", "perfetto")}
            files["rank"] = job.get("/ranks/2/timeline").json()
            files["html"] = job.get("/timeline", headers={"Accept": "text/html"}).text
            refusals = {name: job.get(f"/timeline?{name}=0x") for name in ("steps", "format", "ranks")}
            metrics = job.metrics()
            for each in jobs:
                each.finish()
            job.until(
                lambda: any(
                    otlp.plain(p.attributes).get("state") == "finished" and p.as_double for _, _, p in sink.points
                )
            )
            yield SimpleNamespace(
                sink=sink, said=said, exemplars=exemplars, metrics=metrics, files=files, refusals=refusals, jobs=jobs
            )
        finally:
            for each in jobs:
                each.close()


def step_spans(spans):
    traces = {span.trace for span in spans if span.name == "step"}
    return [span for span in spans if span.trace in traces]


def test_each_step_is_one_trace_with_every_rank(run):
    spans = step_spans(run.sink.spans)
    otlp.assert_well_formed(spans)
    roots = {span.id: span.attributes["distobs.step"] for span in spans if span.name == "step"}
    assert sorted(roots.values()) == list(range(1, STEPS + 1))
    under_roots = Counter((roots[span.parent], span.name) for span in spans if span.parent in roots)
    assert under_roots == {(step, f"rank {rank}"): 1 for step in range(1, STEPS + 1) for rank in range(4)}
    assert len({span.name for span in spans if not span.parent}) == STEPS
    assert not any(span.error for span in spans)
    assert not [line for job in run.jobs for line in job.warnings()]


def test_phases_collectives_and_own_spans_nest(run):
    children = defaultdict(list)
    for span in sorted(run.sink.spans, key=lambda span: span.start):
        children[span.parent].append(span)

    def shape(span):
        # On a crowded machine, the step before may leave its `with` block a millisecond after it has ended.
        shown = [child for child in children[span.id] if child.name != "gc"]
        return [(child.name, shape(child)) for child in shown if children[child.id] or child.name != "iteration"]

    ranks = [span for span in run.sink.spans if span.name == "rank 3" and span.attributes.get("distobs.step") == 5]
    inside = [("<loss>", [("forward", [])]), ("backward", [("all_reduce", [])]), ("all_reduce", []), ("optimizer", [])]
    assert [shape(span) for span in ranks] == [[("input", []), ("iteration", inside)]]
    own = [span for span in run.sink.spans if span.trace == ranks[0].trace and span.resource.get("distobs.rank") == 3]
    reductions = [span.attributes for span in own if span.name == "all_reduce"]
    assert [(each["distobs.bytes"], each["distobs.group"], each.get("distobs.via")) for each in reductions] == [
        (20, "0", "DDP"),
        (40, "0", None),
    ]
    assert all(each["distobs.wait.seconds"] > 0 and each["code.file.path"].endswith("train.py") for each in reductions)
    assert {"distobs.gc.generation": 2} in [span.attributes for span in own if span.name == "gc"]
    assert {(span.resource["service.name"], span.resource["team"]) for span in own} == {("trainer", "a b")}


def test_ranks_load_no_sdk_and_keep_their_random_state(run):
    import random

    assert [(said["draw"], said["loaded"]) for said in run.said] == [(random.Random(0).random(), [])] * 4


def test_a_debug_request_continues_the_callers_trace(run):
    spans = [span for span in run.sink.spans if span.trace == "ab" * 16]
    otlp.assert_well_formed(spans, foreign_parents=["cd" * 8])
    names = {span.id: span.name for span in spans} | {"cd" * 8: "caller"}
    edges = Counter((names[span.parent], span.name) for span in spans)
    expected = {("caller", "GET /stacks"): 1, ("GET /stacks", "fan-out"): 1, ("fan-out", "node"): len(run.jobs)}
    assert edges == expected | {("node", f"rank {rank}"): 1 for rank in range(4)}
    request = next(span.attributes for span in spans if span.name == "GET /stacks")
    assert (request["url.scheme"], request["url.path"], request["http.response.status_code"]) == (
        "http",
        "/stacks",
        200,
    )
    otlp.assert_well_formed(run.sink.spans, foreign_parents=["cd" * 8])
    assert "GET /metrics" not in {span.name for span in run.sink.spans}


def test_exemplars_in_prometheus_lead_to_exported_spans(run):
    exported = {(span.trace, span.id): span for span in run.sink.spans}
    for found, name in zip(run.exemplars, ("rank", "fan-out"), strict=True):
        for exemplar in (exemplar for series in found for exemplar in series["exemplars"]):
            span = exported[exemplar["labels"]["trace_id"], exemplar["labels"]["span_id"]]
            assert span.name.startswith(name)
            assert float(exemplar["value"]) == pytest.approx((span.end - span.start) / 1e9)
    over_otlp = [
        e for _, metric, point in run.sink.points if metric.name == "distobs.step_duration" for e in point.exemplars
    ]
    assert over_otlp and all((each.trace_id.hex(), each.span_id.hex()) in exported for each in over_otlp)


# Series that may come and go between two exports.
PASSING = ("distobs_finding", "distobs_job_rank_state", "distobs_job_waited_for_ratio")


def test_metrics_map_to_the_scraped_ones_and_each_has_one_sender(run):
    latest, senders, seen = {}, defaultdict(set), Counter()
    for resource, metric, point in sorted(run.sink.points, key=lambda each: each[2].time_unix_nano):
        name, labels = prometheus_name(metric), otlp.plain(point.attributes)
        key = (f"{name}_count" if metric.HasField("histogram") else name, frozenset(labels.items()))
        latest[key] = point.count if metric.HasField("histogram") else point.as_double
        seen[key, point.time_unix_nano] += 1
        if name not in ("distobs_rank_up", *PASSING):  # the aggregator says these of a rank
            senders[key].add(resource["service.instance.id"])
            assert str(resource.get("distobs.rank")) == labels.get("rank", "None")
    assert set(seen.values()) == {1} == set(map(len, senders.values()))
    scraped = {
        (s.name, frozenset(s.labels.items())): s.value
        for s in run.metrics.samples
        if not s.name.endswith(("_bucket", "_sum")) and s.name not in PASSING
    }
    assert scraped.keys() <= latest.keys()
    settled = (
        "steps_total",
        "collectives_total",
        "collective_bytes_total",
        "tokens_total",
        "step_duration_seconds_count",
    )
    counters = {key: value for key, value in scraped.items() if key[0].endswith(settled)}
    assert len(counters) >= 20 and counters == {key: latest[key] for key in counters}


def from_otlp_json(document):
    """OTLP's JSON has its ids in hex, where protobuf's has base64."""

    def recode(node):
        return {k: base64.b64encode(bytes.fromhex(v)).decode() if k.endswith("Id") else v for k, v in node.items()}

    parsed = json.loads(json.dumps(document), object_hook=recode)
    return otlp.spans_of(json_format.ParseDict(parsed, otlp.ExportTraceServiceRequest()))


def test_the_timeline_gives_the_same_spans_as_otlp_json(run):
    spans = from_otlp_json(run.files["otlp"])
    otlp.assert_well_formed(spans)
    roots = {span.attributes["distobs.step"]: span.trace for span in spans if span.name == "step"}
    assert list(roots) == list(range(STEPS - 3, STEPS + 2))  # and the one in progress
    ended = {(span.trace, span.id, span.name) for span in spans if span.trace != roots[STEPS + 1]}
    assert ended == {(span.trace, span.id, span.name) for span in run.sink.spans if span.trace in roots.values()}
    assert {span.resource.get("distobs.rank") for span in from_otlp_json(run.files["rank"])} == {None, 2}
    assert "&lt;loss&gt;" in run.files["html"] and "<loss>" not in run.files["html"]
    assert all(reply.status_code == 400 and name in reply.text for name, reply in run.refusals.items())


def test_the_perfetto_file_has_a_process_for_each_rank(run):
    events = run.files["perfetto"]["traceEvents"]
    assert [e["args"]["name"].split()[:2] for e in events if e["name"] == "process_name"] == [
        ["rank", str(n)] for n in range(4)
    ]
    assert Counter(e["name"] for e in events)["optimizer"] == 4 * 4


HANGS = """
import distobs
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step = 0
def train(pause=0.01):
    global step
    step += 1
    time.sleep(pause)
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
for _ in range(400):
    train()
train(0.6 * dist.get_rank())
for _ in range(99):
    train()
with distobs.span("stuck here"):
    if dist.get_rank() == 1:
        reached("stopping")
        os.kill(os.getpid(), 19)
    train()
"""


def test_by_default_few_steps_are_sent_but_a_slow_one_and_one_that_never_ends_are(launch, tmp_path):
    with otlp.receiver(tmp_path, "http/protobuf") as (sink, env):
        job = launch(HANGS, torchrun(2), **env)
        stopped = job.reached("stopping")[0]["pid"]
        record = job.until(lambda: next((r for r in sink.logs if r.severity_text == "CRITICAL"), None), "the finding")
        job.until(lambda: any(span.id == record.span_id.hex() for span in sink.spans), "its trace")
        job.get("/wait_counters")
        failed = job.until(lambda: [span for span in sink.spans if span.name == "fan-out" and span.error])
        os.kill(stopped, signal.SIGKILL)
        job.wait()
        spans = sink.spans
    otlp.assert_well_formed(spans)
    roots = {span.attributes["distobs.step"]: span for span in spans if span.name == "step"}
    assert {1, 2, 3, 401, 499, 500, 501} <= roots.keys() and len(roots) < 30
    assert roots[401].attributes["distobs.reason"] == "slow"
    assert [step for step, root in roots.items() if root.error] == [501]
    assert record.trace_id.hex() == roots[501].trace
    assert (
        otlp.plain(record.attributes).items()
        >= {"distobs.finding.cause": "stopped", "distobs.finding.ranks": "1"}.items()
    )
    unended = {
        (span.resource.get("distobs.rank"), span.name)
        for span in spans
        if span.trace == roots[501].trace and span.error
    }
    assert unended == {
        (None, "step 501, not ended, culprit: rank 1"),
        (None, "step"),
        (1, "rank 1"),
        (1, "stuck here"),
        *((1, span.name) for span in spans if span.attributes.get("distobs.finding.kind") == "rank_stuck"),
    }
    hung = {span.name: span for span in spans if span.trace == roots[501].trace}
    assert [hung[f"rank {rank}"].attributes["distobs.role"] for rank in (0, 1)] == ["waiting", "culprit"]
    assert hung["all_reduce"].start < hung["all_reduce"].end == hung["rank 0"].end
    assert [name for name in hung if name.startswith("culprit")]
    assert {"step 1", "step 401, slow"} <= {span.name for span in spans if not span.parent}
    assert [span.name for span in spans if span.trace == failed[0].trace and span.error and span.name != "fan-out"] == [
        "rank 1"
    ]
