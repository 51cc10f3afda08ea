"""Reading another thread's stack."""

import gc
import sys
import threading

import pytest

from distobs.probe.hooks.hidden_threads import places_of


@pytest.fixture
def eager_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def test_no_variable_of_a_sampled_thread_is_finalized_on_the_sampling_one(eager_switches):
    finalized_on, names, done = set(), set(), threading.Event()

    class Finalized:
        def __del__(self):
            finalized_on.add(threading.get_ident())

    def briefly(depth):
        held = Finalized()
        return briefly(depth - 1) if depth else id(held)

    def work():
        while not done.is_set():
            briefly(30)

    thread = threading.Thread(target=work)
    thread.start()
    samples = 0
    while samples < 3000:
        found = {code.co_name for code, _ in places_of(thread.ident)}
        names |= found
        samples += "briefly" in found
    done.set()
    thread.join()
    assert finalized_on == {thread.ident}
    assert {"briefly", "work", "run"} <= names


def test_the_collector_is_left_as_it_was_and_an_unknown_thread_has_no_stack():
    try:
        gc.disable()
        assert places_of(threading.get_ident())[1][0].co_name == "places_of"
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert places_of(0) == []
    assert gc.isenabled()
