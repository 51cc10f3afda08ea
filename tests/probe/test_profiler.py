"""The profiler behind /profile, beside a script that has its own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from distobs.probe.sources.handlers.handler_server import HandlerRequest
from distobs.probe.sources.handlers.profiler import Profiler
from support.jobs import until

BRIEFLY = HandlerRequest({"duration": "0.01"})


@pytest.fixture
def ours(monkeypatch):
    for name in ("_prepare_profiler", "_run_on_profiler_start", "_run_on_profiler_stop"):
        monkeypatch.setattr(torch.autograd.profiler, name, getattr(torch.autograd.profiler, name))
    profiler = Profiler()
    profiler.install()
    with ThreadPoolExecutor(1) as pool:
        yield lambda request: pool.submit(profiler.take, request)
        profiler.close(60)


def test_ours_ends_early_for_the_scripts_and_both_get_their_events(ours, monkeypatch):
    started = []
    monkeypatch.setattr(torch.autograd, "_add_metadata_json", lambda *_: started.append(True))
    taking = ours(HandlerRequest({"duration": "60"}))
    until(lambda: started, "our profile")
    torch.ones(1).sin()
    assert not torch.autograd.profiler._is_profiler_enabled
    with torch.autograd.profiler.profile(use_kineto=True) as own:
        assert taking.result(30)[0] == 200
        torch.ones(1).cos()
    in_ours = {event.get("name") for event in json.loads(taking.result()[1])["traceEvents"]}
    in_own = {event.name for event in own.function_events}
    assert [{"aten::sin", "aten::cos"} & names for names in (in_ours, in_own)] == [{"aten::sin"}, {"aten::cos"}]


def test_ours_is_refused_from_the_warm_up_of_the_scripts_to_its_end(ours):
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)) as own:
        for _ in ("warm-up", "active"):
            assert ours(BRIEFLY).result()[0] == 409
            torch.ones(1).cos()
            own.step()
    assert "aten::cos" in {event.name for event in own.events()}
    assert ours(BRIEFLY).result()[0] == 200


def test_a_profile_ends_without_a_device_sync(ours, monkeypatch):
    syncs = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: syncs.append(1))
    assert ours(BRIEFLY).result()[0] == 200
    assert not syncs
