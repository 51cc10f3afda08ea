"""How grave each of a GPU's errors is. For Xids this follows the immediate action in NVIDIA's catalogue."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from distobs.model import gpu_health
from distobs.model.gpu_health import GpuErrors


class Gravity(IntEnum):
    ROUTINE = 0  # healthy GPUs have these; they are only metrics
    NOTE = 1  # a program's own fault, or information; shown beside a finding, and never one by itself
    SUSPECT = 2  # the hardware has had a fault, and has carried on
    FATAL = 3  # it usually ends or hangs the work on that GPU
    CERTAIN = 4  # no work on that GPU outlives it


class Meaning(NamedTuple):
    gravity: Gravity
    cause: str  # of a `gpu_fault`
    text: str


def _xids(gravity: Gravity, cause: str, text: str, *codes: int) -> dict[int, Meaning]:
    return dict.fromkeys(codes, Meaning(gravity, cause, text))


_XIDS = {
    **_xids(Gravity.CERTAIN, "xid", "it has fallen off the bus", 79),
    **_xids(Gravity.CERTAIN, "ecc", "a memory error that was not contained", 95),
    **_xids(Gravity.FATAL, "ecc", "a double-bit ECC error", 48),
    **_xids(Gravity.FATAL, "ecc", "a memory error that was contained to the process that met it", 94),
    **_xids(Gravity.FATAL, "ecc", "an ECC error from which it did not recover", 140),
    **_xids(Gravity.FATAL, "ecc", "a faulty row of memory could not be remapped", 64),
    **_xids(Gravity.FATAL, "nvlink", "an NVLink error", 74, 155),
    **_xids(Gravity.FATAL, "xid", "it stopped processing", 46),
    **_xids(Gravity.FATAL, "xid", "an internal controller halted", 62),
    **_xids(Gravity.FATAL, "xid", "a context switch timed out", 109),
    **_xids(Gravity.FATAL, "xid", "a security fault", 110),
    **_xids(Gravity.FATAL, "xid", "its system processor did not answer", 119),
    **_xids(Gravity.FATAL, "xid", "its system processor failed", 120),
    **_xids(Gravity.FATAL, "xid", "it could not be initialised", 143),
    **_xids(Gravity.FATAL, "xid", "a fatal timeout", 158),
    **_xids(Gravity.SUSPECT, "xid", "its auxiliary power is not connected", 54),
    **_xids(Gravity.SUSPECT, "xid", "a link could not be brought up", 136),
    **_xids(Gravity.SUSPECT, "xid", "a faulty part was retired, which takes a reset", 156),
    **_xids(Gravity.SUSPECT, "ecc", "a high rate of single-bit ECC errors", 92),
    # Whether one of these is fatal is in the kernel's log only.
    **_xids(Gravity.SUSPECT, "nvlink", "an NVLink error", *range(144, 151)),
    **_xids(Gravity.NOTE, "xid", "an exception in a kernel, usually the program's fault", 13),
    **_xids(Gravity.NOTE, "xid", "an illegal address, usually the program's fault", 31),
    **_xids(Gravity.NOTE, "xid", "it stopped a program's work after that program's fault", 43),
    **_xids(Gravity.NOTE, "xid", "invalid commands, usually the program's or the driver's fault", 11, 25, 32, 69, 80),
    **_xids(Gravity.NOTE, "xid", "a row of memory was marked for remapping", 63),
    **_xids(Gravity.NOTE, "xid", "the driver advises a recovery action for another Xid", 154),
    **_xids(Gravity.ROUTINE, "xid", "the driver cleaned up after a process, as after Ctrl-C", 45),
    **_xids(Gravity.ROUTINE, "xid", "a test message", 106, 107),
}
_OTHER_XID = Meaning(Gravity.NOTE, "xid", "see NVIDIA's catalogue")
_COUNTED = {
    gpu_health.LOST: Meaning(Gravity.CERTAIN, "xid", '"GPU is lost" (it has fallen off the bus, or is out of reach)'),
    gpu_health.RESET_REQUIRED: Meaning(Gravity.FATAL, "xid", '"GPU requires reset"'),
    gpu_health.ECC_UNCORRECTED: Meaning(Gravity.FATAL, "ecc", "an uncorrectable ECC error"),
    gpu_health.REMAP_FAILURE: Meaning(Gravity.SUSPECT, "ecc", "a faulty row of memory that could not be remapped"),
    gpu_health.ROWS_UNCORRECTED: Meaning(Gravity.SUSPECT, "ecc", "a row remapped for an uncorrectable ECC error"),
    gpu_health.NVLINK_DOWN: Meaning(Gravity.FATAL, "nvlink", "an NVLink that went down"),
    gpu_health.NVLINK_RECOVERY: Meaning(Gravity.SUSPECT, "nvlink", "an NVLink that had to be brought up again"),
}
_ROUTINE = Meaning(Gravity.ROUTINE, "", "")


def meaning(errors: GpuErrors) -> Meaning:
    """Its text follows `reported`."""
    if errors.name != gpu_health.XID:
        return _COUNTED.get(errors.name, _ROUTINE)
    known = _XIDS.get(errors.code, _OTHER_XID)
    return known._replace(text=f"Xid {errors.code} ({known.text})")
