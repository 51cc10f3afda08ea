"""A simulated NVML: a stand-in for libnvidia-ml.so.1, which the real binding loads, with its state in files.

    nvml = SimulatedNvml(tmp_path / "nvml", gpus=2)
    job = launch(SCRIPT, torchrun(2), **nvml.environment)
    nvml.gpus[1].xid(79)

GPU n has the UUID that support/simulated_gpu.py gives local rank n, and that file changes the same state from a rank.
"""

import os
import subprocess
from pathlib import Path

WHOLE_GPU = 0xFFFFFFFF
FIRST_INSTANCE = 100
LINKS = 4
NO_PERMISSION, GPU_IS_LOST, RESET_REQUIRED, UNKNOWN_ERROR = 4, 15, 16, 999
# The bits and field ids of nvml.h.
POWER_CAP, HW_SLOWDOWN, HW_THERMAL = 0x4, 0x8, 0x40
LINK_COUNT, REPLAY, RECOVERY, CRC = 91, 161, 162, 163

# A busy, healthy GPU that has seen some years of use.
HEALTHY = {
    "utilization": 97, "memory_used": 60 << 30, "memory_reserved": 500 << 20, "celsius": 61, "milliwatts": 650_000,
    "sm_mhz": 1650, "max_sm_mhz": 1980, "memory_mhz": 2619, "clock_reasons": POWER_CAP, "mig_mode": 0,
    "ecc_corrected": 12, "ecc_uncorrected": 1, "rows_corrected": 1, "rows_uncorrected": 2,
    "remap_pending": 0, "remap_failed": 0, f"field_{LINK_COUNT}_0": LINKS,
    **{f"link_{link}_up": 1 for link in range(LINKS)},
    **{f"field_{field}_{link}": 3 for field in (REPLAY, RECOVERY, CRC) for link in range(LINKS)},
}  # fmt: skip


def bare_uuid(number):
    return f"{number:08x}-0000-4000-8000-000000000000"


class SimulatedDevice:
    def __init__(self, folder, uuid, figures):
        self.folder, self.uuid = folder, uuid
        folder.mkdir(parents=True)
        self.set(uuid=uuid, xids="", **figures)

    def set(self, **figures):
        """None makes a figure unsupported. `error` is what every call answers, and with `hangs` no query returns."""
        for name, value in figures.items():
            if value is None:
                (self.folder / name).unlink(missing_ok=True)
            else:
                (self.folder / "next").write_text(str(value))
                (self.folder / "next").replace(self.folder / name)

    def add(self, name, count=1):
        self.set(**{name: int((self.folder / name).read_text()) + count})

    def xid(self, code, instance=WHOLE_GPU):
        with (self.folder / "xids").open("a") as file:
            file.write(f"{code} {instance}\n")

    def fall_off_the_bus(self):
        self.xid(79)
        self.set(error=GPU_IS_LOST)

    def overheat(self):
        self.set(sm_mhz=345, celsius=92, clock_reasons=HW_SLOWDOWN | HW_THERMAL)

    @property
    def is_heard(self):
        """Someone has registered for its Xids."""
        return (self.folder / "is_heard").exists()

    @property
    def has_hung(self):
        """A query has run into `hangs`."""
        return (self.folder / "has_hung").exists()


def build(folder, old_driver=False):
    """Compiles the library into that folder, which takes gcc."""
    library = Path(folder) / "libnvidia-ml.so.1"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(["-DOLD_DRIVER"] if old_driver else [])]
    subprocess.run(["gcc", *options, "-o", library, Path(__file__).with_name("library.c")], check=True)
    return library


class SimulatedNvml:
    def __init__(self, folder, gpus, library=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self.library = library or build(self.folder)
        self.gpus = [SimulatedDevice(self.folder / str(n), f"GPU-{bare_uuid(n)}", HEALTHY) for n in range(gpus)]

    @property
    def environment(self):
        """For a job, whose agent inherits it."""
        paths = [str(self.library.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        return {"SIMULATED_NVML": str(self.folder), "LD_LIBRARY_PATH": os.pathsep.join(paths)}

    def mig_instance(self, board, instance_id):
        """As on a real board, an instance reports its memory and little else."""
        self.gpus[board].set(mig_mode=1, utilization=None, rows_corrected=None)
        number = FIRST_INSTANCE + instance_id
        figures = {"board": board, "instance_id": instance_id, "memory_used": 5 << 30, "memory_reserved": 0}
        return SimulatedDevice(self.folder / str(number), f"MIG-{bare_uuid(number)}", figures)
