"""What an examination cannot know, and how to get permission."""

from __future__ import annotations

import contextlib
import os
import pwd
from pathlib import Path

from distobs.diagnosis.wording import subject
from distobs.model.ranks import name_ranks
from distobs.model.text import duration
from distobs.unwatched.attach.rank_comparison import RankComparison
from distobs.unwatched.attach.rules import is_moving, is_suspended

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
LIMITS = (
    "Stacks show where each rank is now. They do not show which operations it issued, since when it has waited, "
    "its GPU, slow ranks or wrong numbers. Start the job under `distobs run` for those."
)


def permission(pid: int, user: int | None, yama: Path = _YAMA) -> str:
    scope = ""
    owner = str(user)
    with contextlib.suppress(OSError):
        scope = yama.read_text().strip()
    with contextlib.suppress(KeyError):
        owner = pwd.getpwuid(user or 0).pw_name
    if scope == "3":
        return "kernel.yama.ptrace_scope is 3, so nobody may read stacks before a reboot. Use `distobs run` next time."
    ways = [f'Reading stacks needs ptrace permission: try `sudo "$(command -v distobs)" doctor --pid {pid}`.']
    if user is not None and user != os.geteuid():
        ways.append(f"The job belongs to the user {owner}, as whom it may work too.")
    if scope in ("1", "2"):
        ways.append(f"kernel.yama.ptrace_scope is {scope}; `sudo sysctl kernel.yama.ptrace_scope=0` lifts that.")
    ways.append(
        "A container needs SYS_PTRACE: `docker exec --privileged`, or `kubectl debug --profile=general --target`."
    )
    return " ".join(ways)


def about(job: RankComparison, found: bool) -> list[str]:
    observation = job.observation
    notes = []
    if unread := sorted(set(observation.ranks) - set(job.read)):
        error = observation.ranks[unread[0]].readings[-1].error
        notes.append(f"No stack could be read of {name_ranks(unread)} ({error}).")
    if observation.gone:
        notes.append(f"{subject(observation.gone, 'has', 'have')} ended, or never started; the launcher's log may say.")
    if elsewhere := set(job.unknown) - set(observation.ranks) - set(observation.gone):
        notes.append(f"Not on this machine: {name_ranks(elsewhere)}. Run this on the job's other nodes too.")
    if is_suspended(job):
        pids = " ".join(str(each.pid) for each in job.ranks.values())
        notes.append(f"Every rank is stopped. Unless a scheduler suspended the job, resume it: kill -CONT {pids}")
    elif job.read and not found and not is_moving(job):
        readings = observation.ranks[job.read[0]].readings
        places = "; ".join(f"{name_ranks(side)} at {job.line(side[0])}" for side in job.sides(job.read)[:4])
        seconds = duration(readings[-1].at - readings[0].at)
        notes.append(f"In {seconds}, neither a hang nor progress on every rank was seen: {places}.")
    return notes
