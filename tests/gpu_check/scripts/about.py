"""Prints what this Python has, as JSON."""

import json
import platform
from importlib.util import find_spec

import torch
import torch.distributed as dist

has_gpu = torch.cuda.is_available() and dist.is_nccl_available()
about = {
    "python": platform.python_version(),
    "torch": torch.__version__,
    "gpu": torch.cuda.get_device_name(0) if has_gpu else None,
    "nccl": torch.cuda.nccl.version()[:3] if has_gpu else None,
    "has_nccl2": hasattr(dist, "ProcessGroupNCCL2"),
    "has_transformers": find_spec("transformers") is not None,
}
print(json.dumps(about))
