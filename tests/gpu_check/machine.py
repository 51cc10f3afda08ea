"""The torch and the GPU that the jobs get."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).resolve().with_name("scripts")
TESTS = SCRIPTS.parents[1]
FIRST_IMPORT_SECONDS = 120
# Variables that would make the jobs differ from machine to machine, or send something elsewhere.
_DROPPED = ("DISTOBS_", "_DISTOBS_", "OTEL_", "NCCL_", "TORCH_NCCL_", "TORCH_FR_", "TORCH_DIST", "TORCHELASTIC_", "PET_", "SLURM_", "OMPI_")  # fmt: skip
# Each rank has a host name of its own, so NCCL uses its network between them. These keep that on the loopback.
_NCCL_ON_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_DEBUG": "WARN",
}


@dataclass
class Machine:
    executable: str
    environ: dict[str, str]
    python: str
    torch: str
    gpu: str | None  # its name; None if it is simulated
    nccl: list[int] | None
    has_nccl2: bool
    has_transformers: bool

    @classmethod
    def find(cls, executable, python_path, simulate):
        environ = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
        first_gpu = environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        paths = [TESTS, *filter(None, python_path.split(os.pathsep))]
        environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
        environ["CUDA_VISIBLE_DEVICES"] = "" if simulate else first_gpu
        about = subprocess.check_output([executable, SCRIPTS / "about.py"], env=environ, timeout=FIRST_IMPORT_SECONDS)
        return cls(executable, environ, **json.loads(about.splitlines()[-1]))

    @property
    def release(self):
        """Of torch, as (2, 6)."""
        return tuple(map(int, self.torch.split(".")[:2]))

    @property
    def is_real(self):
        return self.gpu is not None

    @property
    def simulator_lacks(self):
        """A reason, if this torch cannot serve its recorder, nor be relied on for FSDP2 and pipelines over gloo."""
        return "" if self.is_real or self.release >= (2, 10) else "the simulator needs torch 2.10 or later for this"

    @property
    def variables(self):
        """Those of every job."""
        variables = {"GPU_CHECK_DEVICE": "real", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        if self.release == (2, 6):
            variables["TORCH_NCCL_TRACE_BUFFER_SIZE"] = "2000"
        if not self.is_real:
            variables["GPU_CHECK_DEVICE"] = "simulated"
            variables["PYTHONPATH"] = f"{self.environ['PYTHONPATH']}{os.pathsep}{TESTS / 'support' / 'startup'}"
        return self.environ | _NCCL_ON_LOOPBACK | variables

    def __str__(self):
        software = f"torch {self.torch}, Python {self.python}"
        if self.is_real:
            return f"REAL GPU: {self.gpu}; NCCL {'.'.join(map(str, self.nccl))}, {software}"
        return f"SIMULATED GPU: nothing below ran on CUDA or NCCL; {software}"
