"""The series that an aggregator adds to those of its nodes."""

import asyncio

import pytest

from distobs import config
from distobs.aggregator import roles
from distobs.aggregator.job import Job
from distobs.aggregator.metrics import federation


@pytest.mark.parametrize(("role", "has_them"), [(roles.STANDALONE, True), (roles.AGGREGATOR, False)])
def test_only_serve_has_export_counters_under_the_aggregators_name(role, has_them, monkeypatch):
    """An agent's are among its node's series, and would count twice until that node has reported."""

    def add_counters(samples, agent):
        samples.add("otlp_queued", 1, agent=agent, signal="traces")

    monkeypatch.setattr(federation.exporter, "add_counters", add_counters)
    job = Job(config.load({}), "run", 0, role)
    text = b"".join(asyncio.run(federation.federate(job, [], 5, openmetrics=False)))
    assert (b'agent="aggregator"' in text) == has_them
