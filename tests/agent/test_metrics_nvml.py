"""The GPU collector against a stand-in for nvidia-ml-py."""

import sys
from types import SimpleNamespace

import pytest

from distobs.agent.metrics.gpu import Gpus

NOT_SUPPORTED, NOT_FOUND, DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, GPU_IS_LOST = 3, 6, 9, 12, 15


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


def fails(code):
    def call(*_):
        raise NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    """As it is once the deprecated temperature call has gone."""
    module = SimpleNamespace(
        NVMLError=NVMLError,
        NVML_TEMPERATURE_GPU=0,
        nvmlMemory_v2=2,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda uuid: uuid if uuid in ("GPU-whole", "MIG-part") else fails(NOT_FOUND)(),
        nvmlDeviceGetUtilizationRates=fails(NOT_SUPPORTED),
        nvmlDeviceGetMemoryInfo=lambda _, version=None: SimpleNamespace(used=7 if version == 2 else 907),
        nvmlDeviceGetTemperatureV=lambda *_: 61,
        nvmlDeviceGetPowerUsage=fails(NOT_SUPPORTED),
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return module


@pytest.mark.parametrize("uuid", ["whole", "part"])
def test_a_gpu_or_a_mig_instance_shows_its_memory_without_the_drivers(nvml, uuid):
    assert Gpus().figures(uuid) == {"gpu_memory_used_bytes": 7, "gpu_temperature_celsius": 61}


def test_a_gpu_that_answers_nothing_fails_the_collector(nvml):
    nvml.nvmlDeviceGetMemoryInfo = nvml.nvmlDeviceGetTemperatureV = fails(GPU_IS_LOST)
    with pytest.raises(OSError, match="reads nothing"):
        Gpus().figures("whole")


def test_a_machine_without_nvml_is_no_failure_but_one_whose_driver_is_down_is(nvml):
    nvml.nvmlInit = fails(LIBRARY_NOT_FOUND)
    assert Gpus().figures("whole") == {}
    nvml.nvmlInit = fails(DRIVER_NOT_LOADED)
    with pytest.raises(NVMLError):
        Gpus().figures("whole")
