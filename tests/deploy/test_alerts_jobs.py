"""Real jobs, through a real Prometheus with the shipped rules and a real Alertmanager, to a webhook."""

import contextlib
import json
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from support.jobs import PYTHON, Job, http, need, torchrun, until
from support.ports import free_port

DASHBOARDS = Path(__file__).parents[2] / "dashboards"
SCRIPT = """
rank = toy.join() if "RANK" in os.environ else 0
model, optimizer = toy.ddp() if "RANK" in os.environ else (net := toy.network(), torch.optim.SGD(net.parameters()))
run, step = os.environ["DISTOBS_RUN_ID"], 0
while step < 5 if run == "hang" else not os.path.exists("end.gate") or run == "crash":
    toy.train_step(model, optimizer, (torch.ones(2, 16), torch.ones(2, 1)))
    if run == "crash" and rank == 1 and os.path.exists("end.gate"):
        raise ValueError("a bad batch")
    step += 1
    time.sleep(0.1)
if run == "hang":
    if rank == 1:
        gate("barrier")
    dist.barrier()
    gate()
"""


@contextlib.contextmanager
def server(folder, name, program, config, *flags):
    (folder / f"{name}.yml").write_text(config)
    address = f"127.0.0.1:{free_port()}"
    command = [program, f"--config.file={name}.yml", f"--web.listen-address={address}", *flags]
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stderr=log)

    def is_ready():
        assert process.poll() is None, (folder / f"{name}.log").read_text()
        with contextlib.suppress(requests.ConnectionError):
            return http(f"http://{address}/-/ready").ok

    try:
        until(is_ready, name)
        yield address
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def monitoring(folder):
    """Evaluations are rarer than scrapes, so that a job's last scrape can fall between two."""
    posts, targets = [], []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(204)
            self.end_headers()

    with contextlib.ExitStack() as stack:
        receiver = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Receiver))
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        stack.callback(receiver.shutdown)
        example = (DASHBOARDS / "alertmanager.yml").read_text()
        example = example.replace("localhost:5001", f"127.0.0.1:{receiver.server_port}")
        program = shutil.which("alertmanager") or need("prometheus-alertmanager")
        flags = ("--cluster.listen-address=", "--storage.path=alerts")
        manager = stack.enter_context(server(folder, "alertmanager", program, example, *flags))
        ports = {run: free_port() for run in ("hang", "crash", "clean", "cancelled", "killed")}
        for run, port in ports.items():
            path = "/metrics" if run in ("hang", "clean") else "/node/metrics"
            labels = {"namespace": "ml", "pod": f"{run}-0", "__metrics_path__": path}
            targets.append({"targets": [f"127.0.0.1:{port}"], "labels": labels})
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "3s"},
            "rule_files": [str(DASHBOARDS / "rules" / "*.yaml")],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [manager]}]}]},
            "scrape_configs": [{"job_name": "training", "static_configs": targets}],
        }
        flags = ("--storage.tsdb.path=data",)
        address = stack.enter_context(server(folder, "prometheus", need("prometheus"), json.dumps(config), *flags))

        def api(path, **params):
            return http(f"http://{address}/api/v1/{path}", params=params).json()["data"]

        def query(expression):
            return api("query", query=expression)["result"]

        def start(run, command, **env):
            settings = {"DISTOBS_RUN_ID": run, "DISTOBS_PORT": str(ports[run]), "DISTOBS_LINGER": "30"}
            job = Job(folder / run, SCRIPT, command, **settings, **env)
            stack.callback(job.close)
            job.until(lambda: query(f'distobs_job_steps{{run_id="{run}"}} > 0'), "a scrape")
            return job

        yield SimpleNamespace(api=api, query=query, start=start, posts=posts)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """One job hangs, and four others end in their different ways while its alert is under way."""
    with monitoring(tmp_path_factory.mktemp("alerts")) as world:
        world.start("hang", torchrun(3), DISTOBS_HANG_AFTER="4")
        world.start("clean", PYTHON).finish()
        cancelled = world.start("cancelled", torchrun(2))
        cancelled.process.send_signal(signal.SIGTERM)
        assert cancelled.wait()
        crashed = world.start("crash", torchrun(2))
        crashed.open_gate()
        assert crashed.wait()
        world.start("killed", PYTHON).kill()
        # By then the rules have also seen that the three jobs before it are gone.
        until(lambda: raised(world, "killed"), "the killed job's alert")
        until(lambda: any(body["groupLabels"]["run_id"] == "hang" for _, body in world.posts), "the webhook")
        yield world


def raised(world, run):
    """What is pending now, and what has ever fired."""
    found = world.query(
        f'ALERTS{{run_id="{run}"}} or last_over_time(ALERTS{{run_id="{run}", alertstate="firing"}}[1h])'
    )
    return {each["metric"]["alertname"] for each in found}


def test_a_hang_pages_once_and_names_the_rank(world):
    [(receiver, body)] = [post for post in world.posts if post[1]["groupLabels"]["run_id"] == "hang"]
    [alert] = body["alerts"]
    assert (receiver, alert["status"]) == ("/page", "firing")
    labels = {"alertname": "DistobsJobHung", "fault": "hang", "severity": "critical", "namespace": "ml"}
    assert alert["labels"] == labels | {"run_id": "hang"}
    assert alert["annotations"] == {
        "summary": "Run hang is hung, or its ranks are out of step.",
        "description": "Rank 1: rank_stuck (blocked).",
        "runbook_url": "docs/alerts.md#distobsjobhung",
    }
    assert raised(world, "hang") == {"DistobsJobHung"}


@pytest.mark.parametrize(("run", "state"), [("clean", "finished"), ("cancelled", "cancelled")])
def test_a_job_that_finishes_or_is_cancelled_raises_nothing(world, run, state):
    assert not world.query(f'distobs_job_state{{run_id="{run}"}}')
    assert world.query(f'run:distobs_job_state:scraped_at{{run_id="{run}", state="{state}"}}')
    assert not raised(world, run)


def test_a_crash_is_named_after_its_exporter_has_gone(world):
    assert not world.query('distobs_job_state{run_id="crash"}')
    [alert] = [alert for alert in world.api("alerts")["alerts"] if alert["labels"]["run_id"] == "crash"]
    assert alert["annotations"]["description"] == "Rank 1: rank_died (exception)."
    assert raised(world, "crash") == {"DistobsRankDied"}


def test_a_job_that_is_killed_with_its_agent_has_vanished(world):
    assert raised(world, "killed") == {"DistobsJobVanished"}


def test_no_rule_has_failed(world):
    rules = [rule for group in world.api("rules")["groups"] for rule in group["rules"]]
    assert {(rule["health"], rule.get("lastError")) for rule in rules} == {("ok", None)}
