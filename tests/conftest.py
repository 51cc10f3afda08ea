import compileall
import os
import sysconfig
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.jobs import TESTS, Job

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

tools = Path(__file__).parent.parent / ".tools" / "bin"
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), str(tools), os.environ["PATH"]])
for name in [name for name in os.environ if name.startswith(("DISTOBS_", "OTEL_"))]:
    del os.environ[name]


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, every process of every job would otherwise compile distobs anew."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(Path(__file__).parent.parent / "distobs", quiet=2)


@pytest.fixture
def plain_python(monkeypatch):
    """Jobs start and end as a user's do, without the savings of support/startup."""
    monkeypatch.setattr("support.jobs.PYTHON_PATH", str(TESTS))


@pytest.fixture
def launch(tmp_path):
    """Starts jobs, and ends whatever is left of them after the test."""
    jobs = []

    def start(source, *args, folder=None, **kwargs):
        jobs.append(Job(folder or tmp_path / f"job{len(jobs)}", source, *args, **kwargs))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()
