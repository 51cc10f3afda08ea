"""The dashboards' queries, asked of Prometheus 2 and 3, which both scraped a real job both ways.

The job has three ranks on two nodes. Rank 2 is slow, then compiles, then stops itself; at last the job is killed.
There is no GPU: those panels read a made-up run, `gpu-fixture`. Another, `failed-fixture`, is seen to end.
"""

import contextlib
import math
import re
import statistics
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from distobs.export.prometheus import CLASSIC, Samples, join
from support.dashboards import BOARDS, PANELS, Viewer, filled
from support.docs.reference import ALL_METRICS
from support.grafana import grafana
from support.jobs import Job, two_nodes
from support.ports import free_port
from support.servers import otlp_bridge
from support.servers.otlp import Sink
from support.servers.prometheus import SERVERS, prometheus

SCRIPT = """
    import contextlib, signal, distobs
    from distobs import dumper
    rank = toy.join()
    model, optimizer = toy.ddp()
    dumper.configure(enable=True, dir="dumps", exp_name="run", enable_output_console=False, max_memory="64KiB")
    distobs.gauge("mine").set("no number")
    ends, enough = [], torch.zeros(1)
    for batch in toy.batches(20_000):
        time.sleep(0.2 if rank == 2 else 0)
        loss = toy.train_step(model, optimizer, batch)
        ends.append(time.time())
        dumper.dump("loss", loss)
        dumper.step()
        dist.broadcast(enough.fill_(os.path.exists("enough.gate")), src=0)
        if enough:
            break
    if rank == 2:
        def broken(x):
            torch._dynamo.graph_break()
            return x + 1
        torch._dynamo.config.recompile_limit = 3
        doubled = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
        for length in range(2, 6):
            doubled(torch.ones(length))
        torch.compile(broken, backend="eager")(torch.ones(2))
        with contextlib.suppress(Exception):
            torch.compile(lambda x: x - 1, backend=lambda *_: 1 / 0)(torch.ones(2))
        torch.compile(lambda x: x.view(2, 1), backend="inductor")(torch.ones(2))
        for _ in range(8):
            dumper.dump("larger_than_the_queue", torch.ones(1 << 18))
        dumper.flush()
        dumper.configure(max_disk="1KiB")
        dumper.dump("over_the_quota", torch.ones(1 << 18))
        dumper.dump("raises", lambda: 1 / 0)
    dumper.flush()
    reached("done", ends=ends, loss=loss.item(), dumper=dumper.status())
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()
"""
RUN, WAYS, FIXTURE_RANKS = "a run", ("aggregator", "agents"), 256
TWICE = "(aggregator|agents)"
SETTLED_SECONDS = 5  # further back, a passing finding may have met only one way's scrape
GPU_PANELS = [name for name in PANELS if name.startswith("ranks/GPU")]
# The job has no tokens, and no device with a known peak. test_dashboards_goodput.py has made-up runs that do.
UNKNOWN_SERIES = re.compile("job_tokens_total|job_mfu_ratio")
UNKNOWN_PANELS = [name for name in PANELS if re.search("goodput/.*(Tokens|MFU)", name)]
# Read from a clock at each scrape, and the two ways are scraped at different moments.
MOMENTARY = re.compile(
    r"rate\(|age_seconds|collector_duration|otlp_|(lost|job)_seconds|memory_bytes|overhead|fetch_failures|sum_over"
)


def failed_fixture():
    samples = Samples("failed-fixture")
    samples.add("world_size", 8)
    for name, label, values in (
        ("job_state", "state", ("running", "failed")),
        ("job_status", "status", ("healthy", "critical")),
    ):
        for holds, value in enumerate(values):
            samples.add(name, holds, **{label: value})
    for rank in "35":
        samples.add("finding", 1, kind="rank_died", cause="signal", severity="critical", rank=rank)
    return samples.render(False)


def add(samples, name, value, **labels):
    """Any metric of a rank, whether the agent or a source declares it."""
    (metric,) = (each for each in ALL_METRICS if each.name == f"distobs_{name}")
    samples.add_own(metric.name, metric.kind, metric.help, labels, (), [value])


class Fixture(BaseHTTPRequestHandler):
    """Made-up figures. The highest ones move from rank to rank, which a plain topk would turn into many lines."""

    def do_GET(self):
        samples, now = Samples("gpu-fixture"), time.monotonic()
        for rank in range(FIXTURE_RANKS):
            own, wave = samples.of(rank), 1 + math.sin(now + rank) / 10
            for name in ("cuda_allocated_bytes", "cuda_reserved_bytes", "gpu_memory_used_bytes", "gpu_power_watts"):
                add(own, name, 500 * wave)
            add(own, "gpu_temperature_celsius", 95 if rank == 200 else 60 * wave)
            add(own, "gpu_utilization_ratio", 0.1 if rank == 200 else 0.9 * wave)
            add(own, "gpu_sm_clock_hertz", 3e8 if rank == 200 else 1.6e9 * wave)
            add(own, "gpu_clock_limited", rank == 200, reason="hw_thermal")
            add(own, "rank_info", 1, rank_host=f"node-{rank // 8}", local_rank=str(rank % 8), torch="", python="")
            add(own, "gpu_info", 1, gpu=str(rank % 8), uuid=f"GPU-{rank}")
            add(own, "gpu_ecc_errors_total", 2 if rank == 9 else 0, kind="uncorrected")
            add(own, "gpu_ecc_errors_total", 5, kind="corrected")
            add(own, "gpu_remapped_rows_total", rank == 9, kind="uncorrected")
            add(own, "gpu_nvlink_errors_total", 0, kind="down")
            if rank == 200:
                add(own, "gpu_xid_errors_total", 1, xid="79")
            add(own, "cuda_allocation_retries_total", 2)
            add(own, "cuda_out_of_memory_total", rank == 7)
            add(own, "device_timed_steps_total", now / 2)
            add(own, "device_phase_seconds_total", now / 2 * 0.3, phase="forward")
        self.send_response(200)
        self.send_header("Content-Type", CLASSIC)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(join(samples.render(False) + ([] if self.server.has_ended else failed_fixture()), False))

    def log_message(self, *_):
        pass


def scrape_configs(job, fixture_port):
    configs = [
        {"job_name": "aggregator", "static_configs": [{"targets": [f"127.0.0.1:{job.port}"]}]},
        {"job_name": "agents", "http_sd_configs": [{"url": f"{job.url}/sd", "refresh_interval": "1s"}]},
        {"job_name": "fixture", "static_configs": [{"targets": [f"127.0.0.1:{fixture_port}"]}]},
    ]
    return [config | {"scrape_interval": "2s", "scrape_timeout": "2s"} for config in configs]


def both_ways(*conditions):
    """Each holds of both ways of scraping, and each target's last scrape worked."""
    counted = (f"count(count by (job) ({condition})) == 2" for condition in conditions)
    return " and ".join([*counted, "sum(up) == 4", "count(distobs_rank_up == 1) == 6"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The one job, as each server saw it."""
    folder, port, began = tmp_path_factory.mktemp("dashboards"), free_port(), int(time.time())
    with contextlib.ExitStack() as stack:
        sink, jobs = stack.enter_context(Sink()), []
        fixture = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Fixture))
        fixture.has_ended = False
        threading.Thread(target=fixture.serve_forever, daemon=True).start()
        stack.callback(fixture.shutdown)
        env = {"DISTOBS_RUN_ID": RUN, "OTEL_EXPORTER_OTLP_ENDPOINT": sink.url, "OTEL_TRACES_SAMPLER": "always_on"}
        env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
        env["OTEL_METRIC_EXPORT_INTERVAL"] = "2000"
        for node, ranks in enumerate((2, 1)):
            jobs.append(Job(folder / "job", SCRIPT, two_nodes(node, port, ranks), **env))
            stack.callback(jobs[-1].close)
        job = jobs[0]
        configs = scrape_configs(job, fixture.server_port)
        queries = {
            name: stack.enter_context(prometheus(tmp_path_factory.mktemp(name), configs, name)) for name in SERVERS
        }

        def when(condition):
            return {name: query(condition)[0]["value"][0] for name, query in queries.items()}

        def moment(*conditions):
            """A time at which they held. Later scrapes do not change it, but for one that was under way."""
            return {name: math.floor(at * 1000) / 1000 for name, at in when(both_ways(*conditions)).items()}

        job.finding("straggler")
        slow = moment(
            'distobs_finding{kind="straggler"}',
            "distobs_lost_seconds_total > 0",
            'distobs_probe_overhead_ratio{rank="2"}',
            'count_over_time(distobs_job_trained_samples_total[8s]) >= 3 and on (job) count_over_time(distobs_steps_total{rank="2"}[8s]) >= 3',
        )
        when('distobs_world_size{run_id="failed-fixture"}')
        fixture.has_ended, sink.status = True, 400
        when('distobs_otlp_dropped_total{reason="not_accepted"} > 0')
        sink.status = 200
        job.open_gate("enough")
        said = job.reached("done", 3)
        job.until(lambda: job.get("/api/v1/diagnosis").json()["status"] == "critical")
        job.get("/ranks/2/handler/ping", headers={"X-Distobs-Timeout": "0.5"})
        stuck = moment(
            f'min_over_time(distobs_job_status{{status="critical"}}[{SETTLED_SECONDS}s]) == 1',
            'distobs_finding{cause="stopped"}',
            'distobs_fetch_failures_total{endpoint="ping"} > 0',
            "distobs_dump_size_bytes_count > 0",
            "rate(distobs_compile_seconds_total[8s])",
            'distobs_job_ranks{state="waiting"} == 2',
        )
        bundles = [path.stat().st_size for path in job.folder.glob("out/*/*.zip")]
        for each in jobs:
            each.kill()
        gone = when("absent(distobs_world_size)")

        def viewer(query, end, seconds=None, **variables):
            return Viewer(
                query, end - (seconds or math.ceil(end - began)), end, **{"run": RUN, "job": TWICE, **variables}
            )

        yield {
            name: SimpleNamespace(
                began=began,
                job=job,
                sink=sink,
                said=said,
                bundles=bundles,
                query=query,
                viewer=partial(viewer, query),
                slow=slow[name],
                stuck=stuck[name],
                gone=gone[name],
            )
            for name, query in queries.items()
        }


@pytest.fixture(params=SERVERS)
def run(runs, request):
    return runs[request.param]


def labels_of(answer):
    return sorted(sorted(series["metric"].items()) for series in answer)


@pytest.mark.parametrize("name", [name for name in PANELS if name not in GPU_PANELS + UNKNOWN_PANELS])
def test_every_query_returns_data_and_the_same_whichever_way_the_job_is_scraped(run, name):
    for target in (each for each in PANELS[name]["targets"] if not UNKNOWN_SERIES.search(each["expr"])):
        answers = [run.viewer(run.stuck, job=way).answer(target) for way in (*WAYS, TWICE)]
        for answer in answers:
            values = [value for series in answer for _, value in series.get("values") or [series["value"]]]
            assert any(math.isfinite(float(value)) for value in values), target["expr"]
        if not MOMENTARY.search(target["expr"]):
            now = [
                run.viewer(run.stuck, SETTLED_SECONDS, job=way).ask(target["expr"], "query") for way in (*WAYS, TWICE)
            ]
            assert now[0] and sorted(map(str, now[0])) == sorted(map(str, now[1])) == sorted(map(str, now[2]))
        else:
            assert labels_of(answers[0]) == labels_of(answers[1]) == labels_of(answers[2])
    if PANELS[name]["type"] == "table":
        assert run.viewer(run.stuck).rows(name)
    elif PANELS[name]["type"] != "stat":
        assert run.viewer(run.stuck).lines(name)


@pytest.mark.parametrize("name", [name for name in GPU_PANELS if PANELS[name]["type"] != "table"])
def test_gpu_panels_draw_few_lines_of_the_fixture_and_none_of_a_job_without_gpus(run, name):
    assert 1 <= len(run.viewer(run.stuck, job=".+", run="gpu-fixture").lines(name)) <= 10
    assert not run.viewer(run.stuck).lines(name)


def test_gpu_panels_single_out_the_odd_rank_of_the_fixture(run):
    seen = run.viewer(run.stuck, job=".+", run="gpu-fixture")
    assert seen.latest("ranks/GPU temperature")["rank 200"] == 95
    assert seen.latest("ranks/GPU utilization")["rank 200"] == 0.1
    assert seen.latest("ranks/GPU clock")["rank 200"] == 3e8
    assert seen.latest("ranks/GPU clock limits") == {"hw_thermal": 1}
    assert seen.latest("ranks/GPU Xid events") == {"79": 1}
    faulty = {
        (row["Host"], row["GPU"], row.get("Xids"), row["Uncorrectable ECC"])
        for row in seen.rows("ranks/GPUs with errors")
    }
    assert faulty == {("node-1", "1", None, 2), ("node-25", "0", 1, 0)}
    assert not run.viewer(run.stuck).rows("ranks/GPUs with errors")
    assert seen.latest("ranks/GPU time per step") == {"forward": pytest.approx(0.3)}
    assert seen.latest("ranks/GPU allocation troubles") == {"retries": 2 * FIXTURE_RANKS, "out of memory": 1}
    assert run.viewer(run.stuck, job=".+", run="gpu-fixture", rank="(3|4)").lines("ranks/GPU power").keys() == {
        "rank 3",
        "rank 4",
    }


each_way = pytest.mark.parametrize("way", [*WAYS, TWICE], ids=[*WAYS, "twice"])


@each_way
def test_pace_is_that_which_the_script_measured(run, way):
    seen, ends = run.viewer(run.slow, job=way), [end for end in run.said[0]["ends"] if 0 < run.slow - end < 8]
    step = (ends[-1] - ends[0]) / (len(ends) - 1)
    assert seen.latest("job/Step time")["median"] == pytest.approx(step, rel=0.35)
    assert seen.latest("job/Samples per second")["samples/s"] == pytest.approx(3 * 8 / step, rel=0.35)
    operations, data = seen.latest("ranks/Operations"), seen.latest("ranks/Data")
    assert operations["all_reduce"] == pytest.approx(1 / step, rel=0.35)
    assert data["all_reduce"] / operations["all_reduce"] == pytest.approx(4 * (16 * 32 + 32 + 32 + 1), rel=0.05)


@each_way
def test_the_straggler_is_the_one_waited_for(run, way):
    seen = run.viewer(run.slow, job=way)
    assert (seen.figure("job/Verdict"), seen.figure("fleet/Warning"), seen.figure("fleet/Critical")) == (
        "warning",
        1,
        0,
    )
    waited_for = seen.latest("ranks/Waited for")
    assert waited_for.pop("rank 2") > 2 * max(waited_for.values())
    assert max(seen.rows("ranks/Most waited for"), key=lambda row: row["Waited for"])["Rank"] == "2"
    phases = seen.latest("job/Time by phase")
    assert sum(phases.values()) == pytest.approx(1, abs=0.1 if way == TWICE else 1e-6)
    assert max(phases, key=phases.get) == "wait"
    assert seen.latest("job/Rank states") == {"rank 0": "running", "rank 1": "running", "rank 2": "named"}
    assert seen.figure("job/Lost time") == seen.latest("job/Lost time by cause")["compute"] > 0


@each_way
def test_the_stopped_rank_is_named_and_the_counts_are_the_scripts(run, way):
    seen, steps = run.viewer(run.stuck, job=way), len(run.said[0]["ends"])
    assert [seen.figure(f"job/{title}") for title in ("Verdict", "State", "Ranks", "Step")] == [
        "critical",
        "running",
        3,
        steps,
    ]
    findings = seen.rows("job/Findings")
    assert [row for row in findings if row["When"] == "now"] == [
        {"Severity": "critical", "Kind": "rank_stuck", "Cause": "stopped", "Rank": "2", "When": "now"}
    ]
    assert {"Severity": "warning", "Kind": "straggler", "Cause": "compute", "Rank": "2", "When": "earlier"} in findings
    assert seen.latest("job/Rank states") == {"rank 0": "waiting", "rank 1": "waiting", "rank 2": "named"}
    losses = [said["loss"] for said in run.said]
    assert seen.latest("job/Loss") == pytest.approx({"loss": statistics.fmean(losses)})
    (row,) = seen.rows("fleet/Runs")
    assert (
        row.items()
        >= {
            "Run": RUN,
            "Status": "critical",
            "Ranks": 3,
            "Failed ranks": 0,
            "Step": steps,
            "Pages": run.job.url,
        }.items()
    )
    assert seen.latest("compile/Recompilations by rank")["rank 2"] == 2
    assert (seen.figure("compile/Recompile limit hits"), seen.figure("compile/Failed compilations")) == (1, 1)
    assert seen.latest("compile/Bytes written") == {"written": sum(said["dumper"]["bytes"] for said in run.said)}
    assert sum(seen.latest("compile/Records written").values()) == 3 * steps + 8
    assert seen.latest("itself/Dumps written") == {"incident": sum(run.bundles)}
    assert seen.latest("itself/Dropped telemetry")["traces: not_accepted"] > 0
    assert seen.latest("itself/Dropped telemetry")["updates of the script's metrics"] == 3
    assert seen.figure("itself/Agents connected") == 2


@each_way
def test_goodput_accounts_for_the_jobs_time_and_shows_no_tokens_or_mfu(run, way):
    seen, ends = run.viewer(run.stuck, job=way), run.said[0]["ends"]
    wall = seen.figure("goodput/Wall time")
    assert ends[-1] - ends[0] < wall < run.stuck - run.began + 2
    spent = {row["Category"]: row["Duration"] for row in seen.rows("goodput/Where the time went")}
    assert sum(spent.values()) == pytest.approx(wall) and spent["startup"] > 0 and spent["stalled"] > 0
    assert seen.figure("goodput/Goodput") == pytest.approx(spent["training"] / wall)
    assert seen.figure("fleet-goodput/Goodput") == pytest.approx(spent["training"] / wall)
    assert seen.figure("fleet-goodput/Rank-hours") == pytest.approx(3 * wall / 3600)
    assert not [name for name in UNKNOWN_PANELS if seen.answer(PANELS[name]["targets"][0])]


@pytest.mark.parametrize("server", SERVERS)
def test_with_otlp_alone_every_query_returns_data_and_the_culprit(runs, server, tmp_path):
    run = runs[server]
    with prometheus(tmp_path, [], server) as query:
        query("vector(1)")
        otlp_bridge.write(query.address, run.sink.points)
        seen = Viewer(query, run.began, run.stuck, run=RUN)
        for name in PANELS.keys() - {*GPU_PANELS, *UNKNOWN_PANELS}:
            for target in (each for each in PANELS[name]["targets"] if not UNKNOWN_SERIES.search(each["expr"])):
                values = [v for series in seen.answer(target) for _, v in series.get("values") or [series["value"]]]
                assert any(math.isfinite(float(value)) for value in values), (name, target["legendFormat"])
        findings = {(row["Kind"], row["Rank"], row["When"]) for row in seen.rows("job/Findings")}
        assert findings >= {("rank_stuck", "2", "now"), ("straggler", "2", "earlier")}
        assert seen.pages() == [run.job.url] and seen.figure("job/Verdict") == "critical"
        assert max(seen.rows("ranks/Most waited for"), key=lambda row: row["Waited for"])["Rank"] == "2"


def test_a_run_that_vanished_keeps_its_figures_but_not_its_verdict(run):
    seen = run.viewer(run.gone)
    assert (seen.figure("job/Verdict"), seen.figure("job/State")) == ("unknown", "no report")
    (row,) = seen.rows("fleet/Runs")
    assert (row["Status"], row["State"], row["Step"]) == ("unknown", "no report", len(run.said[0]["ends"]))


def test_a_run_that_was_seen_to_end_keeps_its_verdict_and_one_annotation(run):
    seen = run.viewer(run.gone, job=".+", run="failed-fixture")
    assert (seen.figure("job/Verdict"), seen.figure("job/State")) == ("critical", "failed")
    assert [(row["Run"], row["Status"]) for row in seen.rows("fleet/Runs")] == [
        (RUN, "unknown"),
        ("failed-fixture", "critical"),
    ]
    (annotation,) = seen.ask(BOARDS["job"]["annotations"]["list"][0]["expr"])
    assert annotation["metric"]["rank"] == "(several)"


@each_way
def test_variables_and_annotations_find_the_run(run, way):
    seen, offered = run.viewer(run.stuck, job=way), {}
    for variable in BOARDS["job"]["templating"]["list"][1:] + BOARDS["fleet"]["templating"]["list"][2:]:
        if variable["name"] in ("address", "pages"):
            continue
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        match = {"match[]": filled(selector, **seen.variables)}
        offered[variable["name"]] = run.query("", f"label/{label}/values", wait=False, **match)
    assert offered == {
        "job": [*sorted(WAYS), "fixture"],
        "run": [RUN],
        "runs": [RUN],
        "namespace": [],
        "namespaces": [],
        "rank": ["0", "1", "2"],
    }
    assert seen.pages() == [run.job.url]
    for board in BOARDS.values():
        critical, warning = (
            {(series["metric"]["kind"], series["metric"]["rank"]) for series in seen.ask(annotation["expr"])}
            for annotation in board["annotations"]["list"]
        )
        assert critical == {("rank_stuck", "2")} and ("straggler", "2") in warning


@each_way
@pytest.mark.parametrize("name", ["job/Slow steps, with traces", "ranks/Step times"])
def test_exemplars_lead_to_exported_traces(run, way, name):
    target = PANELS[name]["targets"][0]
    found = run.viewer(run.stuck, job=way).ask(target["expr"], "query_exemplars")
    traces = {exemplar["labels"]["trace_id"] for series in found for exemplar in series["exemplars"]}
    assert target["exemplar"] and traces and traces <= {span.trace for span in run.sink.spans}


@pytest.fixture(scope="module")
def newest(runs, tmp_path_factory):
    """The run on Prometheus 3, with Grafana's libraries as `grafana`."""
    run = runs[SERVERS[-1]]
    with grafana(tmp_path_factory.mktemp("grafana"), run.query) as tab:
        yield SimpleNamespace(**vars(run), grafana=tab)


@pytest.mark.parametrize("board", BOARDS)
def test_grafana_shows_every_panel_as_the_other_tests_read_it(newest, board):
    names = [name for name in PANELS if name.startswith(f"{board}/") and name not in UNKNOWN_PANELS]
    for run, jobs, panels in (
        (RUN, WAYS, [name for name in names if name not in GPU_PANELS]),
        ("gpu-fixture", ["fixture"], [name for name in names if name in GPU_PANELS]),
    ):
        start = newest.stuck - math.ceil(newest.stuck - newest.began)
        # The fixture announces no pages.
        newest.grafana.open(board, start, newest.stuck, run=run, job=jobs, pages=newest.job.url)
        seen = newest.viewer(newest.stuck, run=run, job="|".join(jobs))
        for name in panels:
            shown = newest.grafana.panel(name)
            assert shown["fields"], f"{name} is empty"
            if PANELS[name]["type"] == "table":
                columns = {
                    each["name"] for each in shown["fields"] if any(c["value"] is not None for c in each["cells"])
                }
                assert columns == set().union(*seen.rows(name)), name
                assert len(shown["fields"][0]["cells"]) == len(seen.rows(name)), name
            elif PANELS[name]["type"] == "stat":
                ((cell,),) = (field["cells"] for field in shown["fields"])
                assert shown["figures"] == [cell["text"]] and seen.figure(name) in (cell["text"], cell["value"]), name
            else:
                assert {field["name"].strip() for field in shown["fields"]} == set(seen.lines(name)), name


@pytest.mark.parametrize("board", BOARDS)
def test_grafanas_variables_find_the_run_and_keep_it_across_refreshes(newest, board):
    first = newest.grafana.open(board, newest.began, newest.stuck, job=WAYS)
    expected = {"datasource": ["distobs-prometheus"], "job": [*sorted(WAYS), "fixture"], "address": []}
    if "fleet" in board:
        expected |= {"namespaces": [], "runs": [RUN]}
    else:
        expected |= {"run": [RUN], "namespace": [], "rank": ["0", "1", "2"], "pages": [newest.job.url]}
    assert {name: variable["options"] for name, variable in first.items()} == expected
    assert newest.grafana.refresh() == newest.grafana.refresh() == first
    assert all(link.startswith(newest.job.url) for link in newest.grafana.links().values())
    assert {"title": "rank_stuck stopped", "text": f"{RUN}, rank 2", "tags": ["rank_stuck", "critical"]} in (
        newest.grafana.annotations()
    )


def test_grafanas_links_lead_from_the_fleet_to_the_culprits_page(newest):
    tab = newest.grafana
    tab.open("fleet", newest.began, newest.stuck, job=WAYS)
    (row,) = tab.rows("fleet/Runs")
    assert (row["Status"]["text"], row["Pages"]["links"]) == ("critical", [newest.job.url])
    assert tab.follow(row["Run"]["links"][0])["run"]["value"] == RUN
    (finding,) = (each for each in tab.rows("job/Findings") if each["When"]["text"] == "now")
    assert finding["Rank"]["links"] == [f"{newest.job.url}/ranks/2"]
