"""The peak FLOP/s of the devices that are known by name, for dense matrices."""

from __future__ import annotations

import re
from functools import lru_cache

PRECISIONS = ("16-bit", "tf32", "float32")
# In TFLOP/s, by the words of a device's name. The first entry that fits holds.
_TERAFLOPS: dict[str, tuple[float, float | None, float | None]] = {
    "H100 NVL": (835, None, None),
    "H100 PCIE": (756, 378, 51.2),
    "H100": (989, 494.7, 66.9),
    "H200 NVL": (835, None, None),
    "H200": (989, 494.7, 66.9),
    "GH200": (989, 494.7, 66.9),
    "H800 PCIE": (756, 378, 51.2),
    "H800": (989, 494.7, 66.9),
    "H20": (148, None, None),
    "GB200": (2500, None, None),
    "GB300": (2500, None, None),
    "B200": (2250, None, None),
    "B300": (2250, None, None),
    "A100": (312, 156, 19.5),
    "A800": (312, 156, 19.5),
    "A40": (149.7, 74.8, 37.4),
    "A30": (165, None, None),
    "A10": (125, 62.5, 31.2),
    "RTX A6000": (154.8, 77.4, 38.7),
    "L40S": (362, None, None),
    "L40": (181, 90.5, 90.5),
    "L4": (121, 60, 30.3),
    "T4": (65, 8.1, 8.1),
    "V100 PCIE": (112, 14, 14),
    "V100": (125, 15.7, 15.7),
    "MI250X": (191.5, None, None),  # each of its two dies is a device
    "MI300X": (1300, None, None),
    "MI325X": (1300, None, None),
    "MI350X": (2300, None, None),
    "MI355X": (2500, None, None),
}


@lru_cache(maxsize=64)
def peak_flops(device: str, precision: str) -> float | None:
    words = set(re.findall(r"[A-Z0-9]+", device.upper()))
    if "MIG" in words or precision not in PRECISIONS:  # a slice has only a part of the GPU
        return None
    peaks = next((peaks for name, peaks in _TERAFLOPS.items() if words.issuperset(name.split())), None)
    teraflops = peaks[PRECISIONS.index(precision)] if peaks else None
    return teraflops * 1e12 if teraflops else None
