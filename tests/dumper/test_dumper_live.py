"""Live captures and SGLang's routes, on real jobs."""

import json
import re
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from distobs.dumper.live.module_names import matches
from distobs.model.dump_format import INDEX_PATTERN, read_index
from support.jobs import Job, http, torchrun
from support.ports import free_port
from support.servers.browser import chromium, visit

# The twin is hidden from distobs, and takes the same steps: what it computes is what should be captured.
TRAINING = """
import copy, pickle
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, CheckpointPolicy

def selective():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_SAVE)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.act, self.drop = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.1)
    def forward(self, x):
        return x + self.drop(self.act(self.attn(x)))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Linear(8, 8), nn.ModuleList(Block() for _ in range(3))
        self.kept, self.head = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    def forward(self, x):
        x = self.layers[0](self.embed(x))
        x = checkpoint(self.layers[1], x, use_reentrant=True)
        x = checkpoint(self.layers[2], x, use_reentrant=False)
        return self.head(checkpoint(self.kept, x, use_reentrant=False, context_fn=selective))

rank = toy.join()
net = Net()
twin, graphs, seen = copy.deepcopy(net), [], {}
for each in (net, twin):
    each.head = torch.compile(each.head, backend=lambda graph, _: graphs.append(graph) or graph.forward)
if rank == 1:
    net.only_here = nn.Identity()
model, optimizer = toy.ddp(net)
twin_ddp = nn.parallel.DistributedDataParallel(twin)

def remember(name):
    def hook(module, args, output):
        seen.setdefault(f"{name}.output", output.detach().clone())
        output = output.clone()
        if output.requires_grad:
            output.register_hook(lambda grad: seen.update({f"grad__{name}.output": grad.clone()}))
        return output
    return hook
for index, layer in enumerate(twin.layers):
    layer.attn.register_forward_hook(remember(f"layers.{index}.attn"))

from distobs.probe.sources.steps.forward import forwards
names = nn.Module.__call__.__globals__
for step in range(1, 100000):
    x = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    seen.clear()
    forwards.nesting.inside = True
    torch.manual_seed(step)
    twin.zero_grad()
    twin_ddp(x).square().mean().backward()
    forwards.nesting.inside = False
    torch.manual_seed(step)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    if names["_distobs_watcher"] is not forwards:
        seen.update({f"grad__param__{name}": p.grad for name, p in twin.named_parameters()})
        torch.save(seen, f"expected-{rank}-{step}.pt")
        assert b"distobs" not in pickle.dumps(copy.deepcopy(net.layers))
    optimizer.step()
    with torch.no_grad():
        for ours, theirs in zip(net.parameters(), twin.parameters()):
            assert torch.equal(ours, theirs.add_(theirs.grad, alpha=-0.01))
    if step == 3:
        compiled = len(graphs)
        reached("training")
    time.sleep(0.02)
    stop = torch.tensor(float(os.path.exists("hang.gate")))
    dist.all_reduce(stop)
    if stop:
        break
loss = model(x).sum()
reached("hanging", step=step + 1, recompiled=len(graphs) - compiled, watched=names["_distobs_watcher"] is not forwards)
gate()
"""

SERVER = """
from distobs import dumper
rank = toy.join()
dumper.step()
reached("idle")
gate("requests")
for index in range(100000):
    for part in ("a", "b"):
        dumper.dump(f"<{part}>", torch.tensor([index, float("nan")]), index=index)
        time.sleep(0.01)
    dumper.step()
    dist.barrier()
"""


def post(job, path, body=None, port=None):
    headers = {"Authorization": f"Bearer {job.state()['control_token']}"}
    return http(f"http://127.0.0.1:{port or job.port}{path}", "POST", json=body, headers=headers)


def records(folder):
    indexes = [read_index(path) for path in Path(folder).glob(INDEX_PATTERN)]
    return {header["rank"]: found for header, found in indexes}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    job = Job(folder, TRAINING, torchrun(2), DISTOBS_DUMPER_DIR=str(folder / "dumps"))
    try:
        job.reached("training", 2)
        yield job
    finally:
        job.close()


@pytest.fixture(scope="module")
def capture(job):
    done = job.cli("dump", "--steps", 2, "--modules", "layers.*.attn", "-m", "kept", "-m", "head", "--grads", "--json")
    assert done.returncode == 0, done.stdout + done.stderr + job.log
    return json.loads(done.stdout)


def test_a_capture_holds_the_same_steps_of_every_rank_with_the_true_values(job, capture):
    (folder,), first = capture["folders"], capture["first_step"]
    expected = {
        f"{prefix}{module}.{role}"
        for module in ("layers.0.attn", "layers.1.attn", "layers.2.attn", "kept", "head")
        for prefix in ("", "grad__")
        for role in ("inputs.0", "output")
    } | {
        f"grad__param__{module}.{name}"
        for module in ("layers.0.attn", "layers.1.attn", "layers.2.attn", "kept", "head.0")
        for name in ("weight", "bias")
    }
    found, compared = records(folder), 0
    for rank in (0, 1):
        listed = sorted((record["step"], record["name"]) for record in found[rank])
        assert listed == sorted((step, name) for step in (first, first + 1) for name in expected)
        for record in found[rank]:
            truth = torch.load(job.folder / f"expected-{rank}-{record['step']}.pt")
            if record["name"] in truth:
                assert torch.equal(torch.load(Path(folder, record["file"]))["value"], truth[record["name"]]), record
                compared += 1
    assert compared == 2 * 2 * 14
    assert len(list(job.folder.glob("expected-*"))) == 4  # it watched in those steps only


def test_the_page_lists_statistics_and_its_form_captures_what_diff_can_compare(job, capture):
    (listing, _) = job.get(f"/dumper?format=json&capture={capture['name']}&name=layers.0.attn.output").json()["dumps"]
    truth = torch.load(job.folder / f"expected-0-{capture['first_step']}.pt")["layers.0.attn.output"]
    assert listing["rows"][0]["stats"]["norm"] == pytest.approx(truth.norm().item())
    assert "<button name=" not in job.get("/dumper").text
    form = {"do": "capture", "modules": "module.layers.*.attn kept _orig_mod.head", "steps": "2", "grads": "on"}
    headers = {"Authorization": f"Bearer {job.state()['control_token']}"}
    assert http(f"{job.url}/dumper", "POST", data=form, headers=headers).status_code == 200
    second = job.until(
        lambda: (found := job.get("/api/v1/captures").json()["captures"][0])["state"] == "done" and found
    )
    assert "layers.2.attn.output" in job.get("/dumper").text
    offset = second["first_step"] - capture["first_step"]
    compared = job.cli("diff", *capture["folders"], *second["folders"], "--step-offset", offset)
    assert compared.returncode == 1, compared.stderr
    assert "layers.0.attn.inputs.0" in compared.stdout[:300], compared.stderr


@pytest.mark.parametrize(
    ("wish", "reason"),
    [
        ({"modules": "layers.*.atn"}, r"matches no module on any rank. The nearest: layers\.\*\.attn"),
        ({"modules": "head.0"}, "only modules inside torch.compile.*try 'head'"),
        ({"name": "../outside"}, "name has up to 100 letters"),
        ({"steps": 0}, "steps must be from 1"),
        ({"at": 2}, "step 2 is not ahead of the job"),
        ({"dir": "elsewhere"}, "unknown field `dir`"),
    ],
)
def test_a_bad_capture_is_refused_with_the_reason(job, wish, reason):
    reply = post(job, "/api/v1/captures", wish)
    assert reply.status_code == 400
    assert re.search(reason, reply.text)


def test_a_chosen_step_and_a_module_that_only_one_rank_has(job, capture):
    assert "is taken" in post(job, "/api/v1/captures", {"name": capture["name"]}).text
    assert post(job, "/api/v1/captures", {"at": 90000, "name": "far"}).status_code == 200
    assert "far is not over yet" in post(job, "/api/v1/captures", {}).text
    assert job.cli(
        "dump", job.url.removeprefix("http://"), "--cancel", DISTOBS_TOKEN=job.state()["control_token"]
    ).stdout
    job.until(lambda: job.get("/api/v1/captures").json()["captures"][0]["state"] == "cancelled")

    def ask():
        """The job may pass the step before the request arrives."""
        at = int(job.metrics().per_rank("steps_total")[0]) + 40
        reply = post(job, "/api/v1/captures", {"at": at, "modules": ["only_here", "root"], "stats_only": True})
        assert reply.status_code == 200 or "step" in reply.text, reply.text
        return reply.status_code == 200 and at

    at = job.until(ask)
    done = job.until(lambda: (found := job.get("/api/v1/captures").json()["captures"][0])["state"] == "done" and found)
    assert "only_here" in done["notes"][0]
    found = [(r["step"], r["name"], r["file"]) for r in records(job.folder / "dumps" / done["name"])[0]]
    assert found == [(at, "root.inputs.0", None), (at, "root.output", None)]


def test_the_form_keeps_what_was_refused_and_takes_a_double_click_as_one(job, capture):
    def captures():
        return job.get("/api/v1/captures").json()["captures"]

    before = len(captures())
    address = f"{job.url}/dumper?token={job.state()['control_token']}"
    with chromium() as browser, visit(browser, address, within=job.url, expected=("400",)) as tab:
        tab.fill("[name=modules]", 'layers.*.atn "<b>')
        tab.fill("[name=steps]", "3")
        tab.check("[name=stats_only]")
        tab.click("button[value=capture]")
        tab.get_by_text("matches no module").wait_for()
        entered = [tab.input_value(f"[name={name}]") for name in ("modules", "steps", "at")]
        assert entered == ['layers.*.atn "<b>', "3", ""]
        assert tab.is_checked("[name=stats_only]") and not tab.is_checked("[name=grads]")
        tab.fill("[name=modules]", "embed")
        # Playwright's own double click is so quick that the browser sends the form once.
        tab.eval_on_selector("button[value=capture]", "it => { it.click(); setTimeout(() => it.click(), 10) }")
        tab.locator("tr", has_text="embed").get_by_text("Captured steps").wait_for()
        assert not tab.get_by_text("Refused").count()
    assert len(captures()) == before + 1


def test_forms_that_arrive_together_start_and_cancel_one_capture(job, capture):
    headers = {"Authorization": f"Bearer {job.state()['control_token']}"}

    def send(form):
        return http(f"{job.url}/dumper", "POST", data=form, headers=headers, allow_redirects=False)

    with ThreadPoolExecutor() as pool:
        assert [each.status_code for each in pool.map(send, [{"do": "capture", "at": "90001"}] * 2)] == [303, 303]
    (name,) = [each["name"] for each in job.get("/api/v1/captures").json()["captures"] if each["state"] == "waiting"]
    other = send({"do": "capture", "at": "90002"})
    assert other.status_code == 400 and "is not over yet" in other.text and 'http-equiv="refresh"' in other.text
    assert send({"do": "cancel", "name": name}).status_code == 303
    job.until(lambda: job.get("/api/v1/captures").json()["captures"][0]["state"] == "cancelled")
    assert [send({"do": "cancel", "name": each}).status_code for each in (name, "unknown")] == [303, 400]


def test_a_job_that_hangs_is_told_so_and_was_never_harmed(job, capture):
    job.open_gate("hang")
    said = job.reached("hanging", 2)
    assert [(each["recompiled"], each["watched"]) for each in said] == [(0, False)] * 2
    done = job.cli("dump", "--wait", 0.5)
    assert done.returncode == 1
    assert re.search(rf"cannot reach step \d+: ranks? \S+ ha\w+ been in step {said[0]['step']} for", done.stdout)
    assert "The capture is cancelled." in done.stdout
    reply = post(job, "/dumper/configure?timeout=0.3", {"enable": True})
    assert (reply.status_code, "did not come to the end of a step" in reply.text) == (400, True)
    assert not job.warnings()


def test_sglangs_routes_in_a_job_that_only_sets_the_port(launch, tmp_path):
    port = free_port()
    variables = {"DUMPER_SERVER_PORT": str(port), "DUMPER_DIR": str(tmp_path), "DUMPER_EXP_NAME": "run"}
    job = launch(SERVER, torchrun(2), watched=False, **variables)
    job.reached("idle", 2)
    job.logged(f"get_state on port {port}")
    assert Path(re.search(r"TOKEN is the content of (\S+)", job.log)[1]).read_text() == job.state()["control_token"]

    def states():
        return post(job, "/dumper/get_state", port=port).json()

    job.until(lambda: post(job, "/dumper/get_state").status_code == 200)
    assert http(f"http://127.0.0.1:{port}/dumper/get_state", "POST").status_code == 401
    for bad in ({"enable": True, "no_such": 1}, {"enable": "yes"}, {"enable": True, "filter": "open('x')"}, [1]):
        assert post(job, "/dumper/configure", bad, port).status_code == 400
    assert [state["config"]["enable"] for state in states()] == [False, False]
    assert post(job, "/dumper/configure", {"enable_output_console": False}, port).json() == [{}, {}]
    assert [state["config"]["enable_output_console"] for state in states()] == [False, False]

    job.open_gate("requests")
    job.metrics(lambda metrics: min(metrics.per_rank("steps_total")) > 5)
    for enable in (True, False):
        assert post(job, "/dumper/configure", {"enable": enable}, port).json() == [{}, {}]
    count = states()[0]["dump_index"]
    found = job.until(
        lambda: [len(each) for each in records(tmp_path / "run").values()] == [count] * 2 and records(tmp_path / "run")
    )
    names = [defaultdict(list), defaultdict(list)]
    for rank, each in found.items():
        for record in each:
            names[rank][record["tags"]["index"]].append(record["name"])
    assert names[0] == names[1]
    assert {tuple(each) for each in names[0].values()} == {("<a>", "<b>")}
    page = job.get("/dumper").text
    assert "not finite from &lt;" in page
    assert "<a>" not in page
    assert post(job, "/dumper/reset", port=port).json() == [{}, {}]
    assert [(state["dump_index"], state["step"]) for state in states()] == [(0, 0)] * 2


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("layers.*.attn", "model.layers.3.attn", True),
        ("layers.*.attn", "layers.3.attn.q", False),
        ("layers.*", "layers.3.attn", False),
        ("layers.[0-3]", "layers.30", False),
        ("layers.**.q", "layers.3.attn.q", True),
        ("attn", "layers.3.self_attn", False),
        ("_orig_mod.module.layers.0", "layers.0", True),
    ],
)
def test_patterns(pattern, name, expected):
    assert matches(pattern, name) == expected


def test_an_unquoted_pattern_is_not_taken_for_a_job():
    done = subprocess.run(["distobs", "dump", "-m", "a", "b", "c"], capture_output=True, text=True)
    assert (done.returncode, "Quote patterns" in done.stderr) == (2, True)
