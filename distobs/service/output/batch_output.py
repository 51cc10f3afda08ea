"""The output file of a Slurm batch job, for what must be said after the job is cancelled.

The batch script dies of the SIGTERM, and most clusters then kill its srun, through which the tasks' output flows.
"""

from __future__ import annotations

import os
import re
import stat

import psutil

from distobs.host import launchers, procfs
from distobs.host.log import tolerating


def open_batch_output(environ: launchers.Environ) -> int | None:
    """A descriptor for the script's stderr, if the script runs on this node. It may block, and must come early."""
    job = environ.get(launchers.SLURM_JOB, "")
    if not launchers.is_slurm_task(environ) or not job.isdigit():
        return None
    script = re.compile(rf".*/job0*{job}/slurm_script")
    for pid in psutil.pids():
        if any(map(script.fullmatch, procfs.command(pid)[:3])):
            with tolerating("the batch script's output cannot be opened", OSError):
                # A subshell has the same command line, and may have another stderr.
                own = procfs.stat(pid)
                is_subshell = own is None or procfs.command(own.parent) == procfs.command(pid)
                if not is_subshell and os.stat(f"/proc/{pid}").st_uid == os.geteuid() and _is_appended_to(pid):
                    return os.open(f"/proc/{pid}/fd/2", os.O_WRONLY | os.O_APPEND)
    return None


def _is_appended_to(pid: int) -> bool:
    """As Slurm opens it. Otherwise the script's next lines would overwrite ours."""
    flags = re.search(r"^flags:\s+([0-7]+)", procfs.read(pid, "fdinfo/2"), re.M)
    return bool(flags and int(flags[1], 8) & os.O_APPEND) and stat.S_ISREG(os.stat(f"/proc/{pid}/fd/2").st_mode)
