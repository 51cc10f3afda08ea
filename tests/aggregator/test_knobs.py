"""Knobs in real jobs: changes at an agreed step, their refusals, and the pages and commands that show them."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.jobs import Job, http, torchrun, two_nodes
from support.ports import free_port

SCRIPT = """
import distobs
from torch._utils_internal import justknobs_check, justknobs_getval_int
dist.init_process_group("gloo")
rank, step, last, stop = dist.get_rank(), 0, None, torch.zeros(1)
distobs.knob("from_file", 1), distobs.knob("from_both", 1), distobs.knob("mistyped", 1), distobs.knob("uneven", rank == 0)
justknobs_check(name="pytorch/compiler:enable_dynamo")
with open(f"seen{rank}", "w", buffering=1) as seen:
    while not stop:
        step += 1
        now = [distobs.knob("level", 0), distobs.knob("label", "plain"), justknobs_getval_int("mine/int:size")]
        if now != last:
            print(json.dumps([step, last := now]), file=seen)
        stop += os.path.exists("end.gate")
        dist.all_reduce(stop)
        distobs.step()
        if step == 50:
            reached("running")
        time.sleep(0.001)
"""
FILE = '\ufefffrom_file = 2\r\nfrom_both = 2\r\nmistyped = "two"\r\n"pytorch/compiler:enable_dynamo" = false\r\n'


class Cluster:
    """Ranks 0-1 on the aggregator's node, and 2-3 on another."""

    def __init__(self, folder):
        (folder / "knobs.toml").write_bytes(FILE.encode())
        env, port = {"DISTOBS_KNOBS": "knobs.toml", "DISTOBS_KNOB_FROM_BOTH": "3"}, free_port()
        self.nodes = [Job(folder, "import json" + SCRIPT, two_nodes(node, port, ranks=2), **env) for node in (0, 1)]
        self.job = self.nodes[0]

    def start(self):
        self.pids = [said["pid"] for said in self.job.reached("running", 4)]
        self.job.until(lambda: (lambda d: d["asked"] == d["responded"] == 4)(self.job.get("/api/v1/knobs").json()))
        self.control = {"Authorization": f"Bearer {self.job.state()['control_token']}"}

    def post(self, name, value, **more):
        body = {"name": name, "value": value, **more}
        return http(f"{self.job.url}/api/v1/knobs?timeout=60", "POST", json=body, headers=self.control, timeout=120)

    def cli(self, *arguments):
        return self.job.cli("knob", *arguments, self.job.state()["local_url"])

    def knob(self, name):
        return next(each for each in self.job.get("/api/v1/knobs").json()["knobs"] if each["name"] == name)

    def sources(self, name):
        return [(seen["value"], seen["source"], seen["ranks"]) for seen in self.knob(name)["values"]]

    def seen(self, rank):
        return [json.loads(line) for line in (self.job.folder / f"seen{rank}").read_text().split("\n")[:-1]]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("knobs"))
    try:
        cluster.start()
        yield cluster
    finally:
        for node in cluster.nodes:
            node.close()


ALL = [0, 1, 2, 3]


def test_each_knob_shows_with_its_value_and_source_and_equal_ranks_grouped(cluster):
    assert cluster.sources("from_file") == [(2, "file", ALL)]
    assert cluster.sources("from_both") == [(3, "environment", ALL)]
    assert cluster.sources("pytorch/compiler:enable_dynamo") == [(False, "file", ALL)]
    assert cluster.sources("mistyped") == [(1, "default", ALL)]
    assert cluster.sources("uneven") == [(True, "default", [0]), (False, "default", [1, 2, 3])]
    assert 'knobs.toml, line 3: knob mistyped must be a whole number, not "two"' in cluster.job.log
    listed = cluster.cli("list")
    assert listed.returncode == 1
    assert ["uneven", "false", "default", "1-3", "ranks", "differ"] in map(str.split, listed.stdout.splitlines())
    assert "uneven" in cluster.job.get("/ranks/3/knobs").text


def test_under_load_every_rank_sees_every_change_at_the_same_step(cluster):
    wishes = [(name, number) for number in range(1, 15) for name in ("level", "label", "mine/int:size")]
    with ThreadPoolExecutor(6) as pool:
        changes = list(pool.map(lambda wish: cluster.post(*wish).json(), wishes))
    assert {change["state"] for change in changes} == {"applied"}, changes
    steps = sorted({change["first_step"] for change in changes})
    cluster.job.until(lambda: all(cluster.seen(rank)[-1][0] == steps[-1] for rank in ALL))
    assert [cluster.seen(rank) for rank in ALL] == [cluster.seen(0)] * 4
    assert [step for step, _ in cluster.seen(0)] == [1, *steps]
    assert cluster.job.metrics().per_rank("knob_changes_total", outcome="applied") == [len(wishes)] * 4


def test_a_run_time_value_beats_the_environment_until_it_is_unset(cluster):
    made = cluster.cli("set", "--json", "from_both", "-4")
    assert made.returncode == 0, made.stderr
    cluster.job.until(lambda: cluster.sources("from_both") == [(-4, "run time", ALL)])
    cluster.job.logged(f"knob from_both = '-4' from step {json.loads(made.stdout)['first_step']}")
    assert cluster.cli("unset", "from_both").returncode == 0
    cluster.job.until(lambda: cluster.sources("from_both") == [(3, "environment", ALL)])


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("level", 1.5, "knob level must be a whole number"),
        ("levle", 1, "Did you mean level?"),
        ("pytorch/compiler:enable_dynamo", True, "fixed at start"),
        ("two words", 1, "cannot be a knob's name"),
        ("label", "x" * 1001, "longer than 1000"),
        ("level", [1], "send JSON like"),
    ],
    ids=range(6),
)
def test_a_bad_change_is_refused_with_the_reason(cluster, name, value, reason):
    reply = cluster.post(name, value)
    assert (reply.status_code, reason in reply.text) == (400, True), reply.text


def test_a_knob_can_be_set_ahead_of_its_first_read_and_a_secret_is_masked(cluster):
    assert cluster.post("api_key", "hunter2hunter2", force=True).json()["state"] == "applied"
    assert cluster.sources("api_key") == [("***", "run time", ALL)]
    assert "hunter2" not in cluster.job.log + cluster.job.get("/knobs").text


def test_the_form_changes_a_knob_and_its_text_stays_text(cluster):
    job = cluster.job
    assert 'method="post"' not in job.get("/knobs").text
    page = http(f"{job.url}/knobs", "POST", data={"name": "label", "value": "<b>é"}, headers=cluster.control)
    assert (page.status_code, 'method="post"' in page.text, "&lt;b&gt;é" in page.text) == (200, True, True)
    assert "<b>é" not in page.text
    job.until(lambda: cluster.sources("label") == [("<b>é", "run time", ALL)])


def test_only_the_aggregator_changes_the_job(cluster):
    other = cluster.nodes[1]
    own = {"Authorization": f"Bearer {other.state()['control_token']}"}
    reply = http(f"{other.url}/api/v1/knobs", "POST", json={"name": "level", "value": 99}, headers=own)
    assert (reply.status_code, "only the aggregator" in reply.text) == (400, True)


def test_a_frozen_rank_calls_a_change_off_by_name_and_is_still_listed(cluster):
    before = cluster.sources("level")
    os.kill(cluster.pids[3], signal.SIGSTOP)
    try:
        called_off = cluster.cli("set", "level", "77")
        assert (called_off.returncode, "rank 3 did not acknowledge it" in called_off.stdout) == (1, True)
        assert cluster.sources("level") == before
    finally:
        os.kill(cluster.pids[3], signal.SIGCONT)
    cluster.job.logged("is called off")
    cluster.job.until(lambda: cluster.post("level", 78).json()["state"] == "applied")
    assert all(values[0] != 77 for rank in ALL for _, values in cluster.seen(rank))


def test_a_restart_drops_run_time_values_on_every_rank_and_says_so(launch):
    source = """
        import distobs
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        reached(f"attempt{attempt}", level=distobs.knob("level", 0))
        while attempt == "0":
            distobs.step()
            time.sleep(0.01)
            assert not os.path.exists("fail.gate")
        gate()
    """
    job = launch(source, torchrun(1, "--max-restarts", "1"), DISTOBS_TOKEN="t")
    job.reached("attempt0")
    job.metrics(lambda metrics: metrics.value("steps_total"))
    assert job.cli("knob", "set", "level", "5", f"127.0.0.1:{job.port}").returncode == 0
    job.open_gate("fail")
    assert job.reached("attempt1")[0]["level"] == 0
    job.logged("lost their run-time values: level")
