"""A new source takes one file and one line in the list. These tests add one to a copy of the package."""

import os
import re
import shutil
from pathlib import Path

import pytest

import distobs
from support.docs.reference import ALL_METRICS
from support.jobs import PYTHON_PATH, torchrun

PACKAGE = Path(distobs.__file__).parent
SOURCE = """
from distobs.probe.shm.metrics import RankMetric
from distobs.probe.sources.base import Source

GREETINGS = RankMetric("greetings_total", "Greetings said.", "language")
LENGTHS = RankMetric("greeting_length", "Lengths of greetings.", buckets=(1, 10))
AWAKE = RankMetric("greeter_awake", "1 while it greets.", while_alive=True)


class Greeter(Source):
    name = "greeter"
    needs = ("_C._is_tracing",)
    metrics = (GREETINGS, LENGTHS, AWAKE)

    def install(self):
        GREETINGS.add(2, language="fr")
        LENGTHS.observe(7)
        AWAKE.set(1)


greeter = Greeter()
"""
SCRIPT = """
    import distobs
    distobs.start()
    rank = toy.join()
    reached("joined")
    gate("stop")
    if rank == 1:
        distobs.stop()
    gate()
"""


@pytest.fixture
def launch_with(launch, tmp_path):
    def start(source, ranks):
        package = tmp_path / "copy" / "distobs"
        shutil.copytree(PACKAGE, package)
        (package / "probe" / "sources" / "greeter.py").write_text(source)
        listing = package / "source_list.py"
        line = '    ListedSource("greeter", "greeter"),\n'
        listing.write_text(listing.read_text().replace("\nSOURCES = (\n", f"\nSOURCES = (\n{line}"))
        # Under `distobs run` the agent would ignore PYTHONPATH, and so the copy.
        job = launch(SCRIPT, torchrun(ranks), watched=False, PYTHONPATH=f"{package.parent}{os.pathsep}{PYTHON_PATH}")
        job.reached("joined", ranks)
        return job

    return start


def test_its_series_are_scraped(launch_with):
    job = launch_with(SOURCE, ranks=2)
    metrics = job.metrics(lambda metrics: metrics.per_rank("greeter_awake") == [1, 1])
    assert metrics.per_rank("greetings_total", language="fr") == [2, 2]
    assert metrics.by("le", "greeting_length_bucket", rank=0) == {"1.0": 0, "10.0": 1, "+Inf": 1}
    assert metrics.per_rank("source_up", source="greeter") == [1, 1]
    assert "# HELP distobs_greetings_total Greetings said.\n" in job.get("/metrics").text
    assert not metrics.find("user_updates_dropped_total")

    job.open_gate("stop")
    metrics = job.metrics(lambda metrics: len(metrics.find("greeter_awake")) == 1)
    assert metrics.per_rank("greetings_total", language="fr") == [2, 2]


def test_one_that_cannot_be_imported_fails_alone(launch_with):
    job = launch_with("raise RuntimeError('a slip')", ranks=1)
    metrics = job.metrics(lambda metrics: metrics.value("source_up", source="greeter") == 0)
    assert [name for name, up in metrics.by("source", "source_up").items() if not up] == ["greeter"]
    (warning,) = job.warnings()
    assert "the greeter source is off after RuntimeError: a slip" in warning


def test_every_metric_that_a_rank_can_record_is_in_the_docs_once():
    names = [metric.name for metric in ALL_METRICS]
    assert len(names) == len(set(names))
    code = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    declared = {f"distobs_{name}" for name in re.findall(r'RankMetric\(\s*"(\w+)"', code)}
    assert "distobs_compile_cache_total" in declared
    assert declared <= set(names)
