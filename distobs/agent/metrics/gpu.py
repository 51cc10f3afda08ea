"""GPU figures from NVML, where nvidia-ml-py and NVIDIA's driver are installed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distobs.host.log import log

_LIBRARY_NOT_FOUND = 12

# The ways to read each figure, the best first. The bindings and the driver may each lack the newer or the older call.
_READERS: dict[str, list[Callable[[Any, Any], float]]] = {
    "gpu_utilization_ratio": [lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100],
    "gpu_memory_used_bytes": [
        # The first version counts what the driver reserves as used, and so disagrees with nvidia-smi.
        lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).used,
        lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
    ],
    "gpu_temperature_celsius": [
        lambda nvml, gpu: nvml.nvmlDeviceGetTemperatureV(gpu, nvml.NVML_TEMPERATURE_GPU),
        lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
    ],
    "gpu_power_watts": [lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000],
}


def _load() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value != _LIBRARY_NOT_FOUND:  # as under ROCm, whose GPUs torch also calls cuda
            raise
        return None
    return pynvml


class Gpus:
    """Owns the NVML library, which it loads at the first read. Only the collectors' NVML thread uses it."""

    def __init__(self) -> None:
        self._nvml: Any = None

    def figures(self, uuid: str) -> dict[str, float]:
        """May block in the driver, so call it on a thread. Empty without NVML; raises if the GPU answers nothing."""
        self._nvml = self._nvml or _load()
        if self._nvml is None:
            return {}
        gpu = self._handle(uuid)
        figures = {}
        failure = None
        for name, readers in _READERS.items():
            for read in readers:
                try:
                    figures[name] = read(self._nvml, gpu)
                    break
                except (self._nvml.NVMLError, AttributeError) as error:  # not every device reports every figure
                    log.info("NVML does not give %s", name, exc_info=error)
                    failure = repr(error)
        if not figures:
            raise OSError(f"NVML reads nothing of GPU {uuid}: {failure}")
        return figures

    def _handle(self, uuid: str) -> Any:
        """torch leaves out the prefix that tells a whole GPU from a MIG instance."""
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        try:
            return self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{bare}")
        except self._nvml.NVMLError:
            return self._nvml.nvmlDeviceGetHandleByUUID(f"MIG-{bare}")
