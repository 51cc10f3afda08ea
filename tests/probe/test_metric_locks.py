"""Our threads create series while the script's signal handlers, which may run anywhere, create theirs."""

import threading

from distobs.probe import user_metrics
from distobs.probe.shm.metrics import RankMetric
from distobs.probe.shm.recorder import recorder


def test_a_thread_of_ours_that_waits_for_the_recorder_does_not_hold_up_the_scripts_metrics(monkeypatch):
    waiting, released = threading.Event(), threading.Event()
    in_time = []

    def allocate(count):
        """As if the script's thread held the recorder's lock, which only that thread can take again."""
        if threading.current_thread() is ours:
            waiting.set()
            in_time.append(released.wait(10))

    monkeypatch.setattr(recorder, "allocate", allocate)
    monkeypatch.setattr(user_metrics, "_declared", {})
    ours = threading.Thread(target=RankMetric("example_total", "An example.").add)
    ours.start()
    assert waiting.wait(10)
    user_metrics.declare(user_metrics.Counter, "signals", "")
    released.set()
    ours.join()
    assert in_time == [True]
