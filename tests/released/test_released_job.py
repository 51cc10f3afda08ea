"""The routes and series of release 0.1.0, on one real job of two ranks.

After a deliberate change to a series, refresh the golden file with:

    REFRESH_GOLDEN=1 .venv/bin/pytest tests/released/test_released_job.py
"""

import contextlib
import os
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from released import surface

from support.jobs import PATIENT, Job, http, torchrun, until

SCRIPT = """
    import gc, pickle, distobs
    rank = toy.join()
    with open(os.environ["PICKLED"], "rb") as file:
        pickled = pickle.load(file)
    pickled["counter"].inc(3, split="train")
    pickled["gauge"].set(7)
    pickled["histogram"].observe(1.0)
    model, optimizer = toy.ddp()
    for batch in toy.batches(10):
        with distobs.span("work"):
            toy.train_step(model, optimizer, batch)
    gc.collect()
    reached("trained", knob=distobs.knob("released", 1))
    gate()
"""
TOKEN = "released-token"
NO_SUCH_ROUTE = "there is no such page"
FILLED = {"rank": "0", "name": "ping", "method": "get_state"}
# A bare request to these lacks a body, an upgrade or something to fetch. Every other route answers it.
REFUSALS = {
    "GET /api/v1/link": 400,
    "GET /handler/{name}": 404,
    "GET /incidents/{name}": 404,
    "POST /handler/{name}": 404,
    "POST /api/v1/captures": 400,
    "POST /api/v1/captures/cancel": 400,
    "POST /api/v1/knobs": 400,
    "POST /dumper": 400,
    "POST /knobs": 400,
}
# Left out of both files: these come only once a measuring window has closed, which depends on timing.
DEPENDS_ON_TIMING = (
    "distobs_probe_light",
    "distobs_probe_overhead_ratio",
    "distobs_job_waited_for_ratio",
    "distobs_job_wait_ratio",
    "distobs_job_input_ratio",
)
# Those of the node's GPUs depend on the machine. This job has none that come with a finding, a dump or a compilation.
LEFT_OUT = (*DEPENDS_ON_TIMING, "distobs_gpu_")
GOLDEN_HEAD = "# name type {labels} help. See test_released_job.py for how to refresh it, and for what is left out.\n"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    env = {
        "DISTOBS_TOKEN": TOKEN,
        "DISTOBS_RUN_ID": "released",
        "DISTOBS_KNOB_RELEASED": "5",
        "DISTOBS_DUMPER_DIR": str(folder / "dumps"),
        "PICKLED": str(surface.DATA / "metrics.pickle"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    job = Job(folder, SCRIPT, torchrun(2), **PATIENT, **env)
    try:
        job.said = job.reached("trained", 2)
        job.metrics(lambda metrics: metrics.value("job_steps", stat="min") == 10)
        released = facts(surface.stored("metrics_released.txt"))
        # Some series come a moment later. The tests name any that never do.
        with contextlib.suppress(AssertionError):
            until(lambda: released <= facts(families(job)), seconds=30)
        job.families = families(job)
        yield job
    finally:
        job.close()


def families(job):
    text = job.get("/metrics").text
    # The parser takes _total from a counter's name.
    exposed = set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))
    lines = []
    for family in text_string_to_metric_families(text):
        name = family.name if family.name in exposed and family.type != "counter" else f"{family.name}_total"
        labels = ",".join(sorted({label for sample in family.samples for label in sample.labels}))
        if family.samples and not name.startswith(LEFT_OUT):
            lines.append(f"{name} {family.type} {{{labels}}} {family.documentation}")
    return sorted(lines)


def facts(lines):
    found = set()
    for line in lines:
        name, kind, labels = line.split()[:3]
        found.add(f"{name} is a {kind}")
        found.update(f"{name} has {label}" for label in re.findall(r"\w+", labels))
    return found


def test_every_released_series_keeps_its_type_and_labels(job):
    assert facts(surface.stored("metrics_released.txt")) - facts(job.families) == set()


def test_the_series_are_those_of_the_golden_file(job):
    lines = job.families
    if os.environ.get("REFRESH_GOLDEN"):
        (surface.DATA / "metrics_golden.txt").write_text(GOLDEN_HEAD + "\n".join(lines) + "\n")
    assert lines == surface.stored("metrics_golden.txt")


def test_metrics_from_a_released_pickle_are_exported(job):
    metrics = job.metrics()
    assert metrics.per_rank("pickled_tokens_total", split="train") == [3, 3]
    assert metrics.per_rank("pickled_depth") == [7, 7]
    assert metrics.by("le", "pickled_wait_bucket", rank=1) == {"0.5": 0, "2.0": 1, "+Inf": 1}


def test_the_variables_reach_the_job(job):
    assert [said["knob"] for said in job.said] == [5, 5]
    assert job.get("/api/v1/diagnosis").json()["run_id"] == "released"


def test_an_unknown_route_can_be_told_from_a_refusal(job):
    reply = job.get("/never-released")
    assert reply.status_code == 404
    assert NO_SUCH_ROUTE in reply.text


@pytest.mark.parametrize("route", surface.stored("routes.txt"))
def test_a_released_route_is_served(job, route):
    method, path = route.split()
    query = {"duration": "1"} if path.endswith(("/profile", "/flame")) else {}
    headers = {"Authorization": f"Bearer {TOKEN}"}
    reply = http(job.url + path.format(**FILLED), method, params=query, headers=headers, allow_redirects=False)
    assert NO_SUCH_ROUTE not in reply.text
    assert reply.ok or reply.status_code == REFUSALS.get(route), f"{reply.status_code} {reply.text[:200]}"
