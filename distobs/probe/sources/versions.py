"""Versions and settings that should be the same on every rank."""

from __future__ import annotations

import os
import platform
import re

import torch

from distobs.model.masking.secrets import mask_value, secret_values
from distobs.probe.attachment import attachment
from distobs.probe.hooks import device

_SHARED = re.compile(r"(NCCL|TORCH_NCCL|TORCH_DISTRIBUTED|RCCL)_\w+|NVIDIA_TF32_OVERRIDE|CUDA_LAUNCH_BLOCKING")
# These name a node's own hardware or files, or only change what is logged.
_LOCAL = re.compile(r"IFNAME|HCA|GID|HOSTID|NCCL_DEBUG|FILE|PATH|DIR|PORT|ADDR|COMM_ID|AFFINITY|_LOG|DUMP|PREFIX")
_MOST_VARIABLES = 100


def publish() -> None:
    setup = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "default dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic algorithms": str(torch.are_deterministic_algorithms_enabled()),
    }
    try:
        setup["float32 matmul precision"] = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to answer once its old and new settings have been mixed
        setup["float32 matmul precision"] = "mixed"
    if nccl := device.runtime.nccl_version():
        setup["nccl"] = nccl
    names = sorted(name for name in os.environ if _SHARED.fullmatch(name) and not _LOCAL.search(name))
    known = secret_values(os.environ)
    setup |= {name[:80]: mask_value(name, os.environ[name], known)[:100] for name in names[:_MOST_VARIABLES]}
    attachment.publish_identity({"setup": setup})
