"""CUDA's own core dumps: the variables that turn them on, and the file that the driver would then write."""

from __future__ import annotations

import os
import socket
import sys
import threading

from distobs.probe.hooks import hidden_threads
from distobs.probe.log import warn

MAX_PATH = 500
FOLDER_SECONDS = 10.0
_SWITCH = "CUDA_ENABLE_COREDUMP_ON_EXCEPTION"
_FILE = "CUDA_COREDUMP_FILE"
# A whole dump is as large as the GPU's memory. Not `skip_abort`, which is reported to let a job run past its error.
_LEFT_OUT = ("nonrelocated_elf_images", "global_memory", "shared_memory", "local_memory", "constbank_memory")


def ask_for(folder: str) -> None:
    """The driver reads the variables once, as it starts. Those that the user has set stay."""
    if _SWITCH not in os.environ and _has_cuda_started():
        warn("cuda cores", "there will be no CUDA core dumps, as CUDA started before distobs did. Training goes on.")
        return
    if trouble := _make(folder):
        warn("cuda cores", f"there will be no CUDA core dumps: cannot make {folder} ({trouble}). Training goes on.")
        return
    os.environ.setdefault(_SWITCH, "1")
    os.environ.setdefault(_FILE, os.path.join(folder, "cuda-core.%h.%p.%t"))
    os.environ.setdefault("CUDA_COREDUMP_GENERATION_FLAGS", ",".join(f"skip_{part}" for part in _LEFT_OUT))


def _make(folder: str) -> str | None:
    """Returns what went wrong. On a thread, since a shared file system may never answer."""
    errors: list[OSError] = []
    done = threading.Event()

    def make() -> None:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            errors.append(error)
        done.set()

    hidden_threads.start_hidden(make)
    if not done.wait(FOLDER_SECONDS):
        return f"no answer within {FOLDER_SECONDS:g} s"
    return errors[0].strerror if errors else None


def _has_cuda_started() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def expected_file() -> str:
    """This process's, whoever set the variables, with `*` for the time. Empty if they name none."""
    template = os.environ.get(_FILE, "")
    if os.environ.get(_SWITCH) != "1" or not template or template.startswith("|"):  # which pipes it to a program
        return ""
    path = template.replace("%h", socket.gethostname()).replace("%p", str(os.getpid())).replace("%t", "*")
    return path if len(path) <= MAX_PATH and path.isprintable() else ""
