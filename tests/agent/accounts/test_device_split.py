"""Steps split by a simulated GPU's times."""

import pytest

from distobs.agent.accounts.device_split import DeviceSplit
from distobs.model.device_times import DeviceWindow

# A step of 100 ms: 5 idle for input, 75 of compute of which 10 are launched outside any phase, and 20 of waiting.
STEP = DeviceWindow(8, 0, 20_000, (10_000, 5000, 25_000, 35_000, 5000), (10_000, 0, 25_000, 35_000, 5000))


def corrected(host, steps, windows):
    split = DeviceSplit()
    split.update(host, steps, windows)
    return {part: seconds + split.corrections.get(part, 0.0) for part, seconds in host.items()}


def test_a_host_that_loads_and_syncs_while_its_gpu_computes_costs_nothing():
    host = {"input": 4.0, "wait": 0.0, "script": 5.0, "compute": 1.0}
    assert corrected(host, 100, [STEP]) == pytest.approx({"input": 0.5, "wait": 2.0, "script": 0.0, "compute": 7.5})


def test_a_pause_in_a_step_that_was_not_timed_goes_where_the_host_was():
    host = {"input": 3.4, "wait": 0.0, "script": 0.5, "compute": 0.1}
    assert corrected(host, 10, [STEP]) == pytest.approx({"input": 3.05, "wait": 0.2, "script": 0.0, "compute": 0.75})


def test_a_timed_step_with_a_checkpoint_or_a_compilation_says_nothing_of_the_others():
    saving = DeviceWindow(16, 0, 0, (9_000_000, 0, 25_000, 35_000, 5000), (0, 0, 0, 0, 0))
    compiling = DeviceWindow(4, 0, 0, (0, 0, 200_000, 0, 0), (0, 0, 0, 0, 0), compile=150_000)
    host = {"input": 4.0, "wait": 0.0, "script": 5.0, "compute": 1.0}
    assert corrected(host, 100, [compiling, STEP, saving]) == corrected(host, 100, [STEP])
    assert corrected(host, 100, [compiling]) == host


def test_the_second_step_says_nothing_of_the_others():
    """On an H100 it showed the loader's whole time as idle, which every later step hid."""
    second = DeviceWindow(2, 0, 0, (0, 18_000, 28_000, 55_000, 6000), (0, 0, 28_000, 55_000, 6000))
    host = {"input": 4.0, "wait": 0.0, "script": 5.0, "compute": 1.0}
    assert corrected(host, 100, [second, STEP]) == corrected(host, 100, [STEP])
    assert corrected(host, 100, [second]) == host
