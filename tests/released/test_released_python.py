"""The Python names of release 0.1.0, and its pickles. More may be added; none may go or change."""

import json
import pickle
import pickletools

import pytest
from released import surface

import distobs

NAMES = json.loads((surface.DATA / "python.json").read_text())
PICKLE = (surface.DATA / "metrics.pickle").read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_a_released_name_keeps_its_signature(name):
    released = NAMES[name]
    now = surface.describe(name)
    assert released.keys() <= now.keys()
    assert set(released.get("parameters", ())) <= set(now.get("parameters", ()))
    assert set(released.get("fields", ())) <= set(now.get("fields", ()))
    assert now.get("required") == released.get("required")


@pytest.mark.parametrize("module", ["distobs", "distobs.debug"])
def test_a_star_import_gives_the_released_names(module):
    released = {name.partition(":")[2] for name in NAMES if name.startswith(f"{module}:")}
    assert released - {"__version__"} <= set(surface.resolve(f"{module}:__all__"))


@pytest.mark.parametrize("default", [True, 3, 0.5, "text"])
def test_a_knob_is_a_plain_value(default):
    value = distobs.knob(f"released_{type(default).__name__}", default)
    assert type(value) is type(default)
    assert value == default


def declared():
    return {
        "counter": distobs.counter("pickled_tokens", "Tokens seen."),
        "gauge": distobs.gauge("pickled_depth", "Queue depth."),
        "histogram": distobs.histogram("pickled_wait", "Time waited.", [0.5, 2.0]),
    }


def paths_in(pickled):
    return {argument for opcode, argument, _ in pickletools.genops(pickled) if opcode.name == "GLOBAL"}


def test_a_released_pickle_gives_the_metrics_of_the_same_names():
    loaded = pickle.loads(PICKLE)
    for kind, metric in declared().items():
        assert loaded[kind] is metric


def test_a_new_pickle_names_only_paths_that_the_release_has():
    assert len(paths_in(PICKLE)) == 4
    assert paths_in(pickle.dumps(declared(), protocol=2)) == paths_in(PICKLE)
