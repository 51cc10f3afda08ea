"""From any process of a job to its ranks on this machine."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from distobs.host import launchers, procfs
from distobs.host.launchers import GROUP_RANK, SLURM_JOB, Placement, number, ranks_of_node
from distobs.unwatched.attach import local_variables, process_table
from distobs.unwatched.attach.evidence import OutsideError
from distobs.unwatched.attach.process_table import MAX_DEPTH, ProcessEntry
from distobs.unwatched.attach.sampling import main_stack

MAX_RANKS = 256
_BY_AGE = (
    "The ranks' numbers cannot be read, so they are counted from 0 in the order in which they started. That is wrong "
    "if the job has other nodes or has lost a rank: go by the process ids."
)
_BY_INDEX = (
    "The ranks are numbered by the index that mp.spawn gave them, which is the global rank only on the job's first "
    "node. Whether the job has other nodes may not show."
)


@dataclass
class LocalJob:
    """A job, and those of its ranks that run on this machine."""

    name: str
    world_size: int
    ranks: dict[int, ProcessEntry]
    expected: set[int] = field(default_factory=set)  # on this machine
    notes: list[str] = field(default_factory=list)


@dataclass
class _Member:
    entry: ProcessEntry
    place: Placement
    note: str = ""  # how it was numbered, if not by its environment

    @property
    def starter(self) -> ProcessEntry | None:
        """Its parent, or the parent of the script that wraps it."""
        if self.note:
            return next((each for each in self.entry.ancestors() if each.is_python), None)
        return next((each for each in self.entry.ancestors() if each.place != self.place), None)

    @property
    def job(self) -> tuple[object, ...]:
        named = (self.place.job, procfs.link(self.entry.pid, "ns/net"))
        return named if self.place.job else (self.starter, self.place.world_size)


def find_job(pid: int) -> LocalJob:
    table = process_table.living()
    given = table.get(procfs.status_number(pid, "Tgid") or pid)  # `top -H` shows the ids of threads
    if given is None:
        raise OutsideError(f"there is no running process {pid}; give the id of the job's launcher or of a rank")
    top = _origin(given)
    found = _members(top) or _tasks_of_srun(given, table) or _lone(top)
    found = [m for m in found if given in (m.entry, *m.entry.ancestors()) or m.entry in given.ancestors()] or found
    jobs = {member.job: member for member in reversed(found)}
    if len(jobs) > 1:
        choices = ", ".join(str(pid) for pid in sorted(member.entry.pid for member in jobs.values())[:8])
        raise OutsideError(f"process {pid} has started {len(jobs)} jobs; give a rank of one of them: {choices}")
    if not found:
        closed = "" if given.environ else ", and its environment is closed to you: run this as its user, or as root"
        raise OutsideError(f"process {pid} is no rank of a PyTorch job and has started none on this machine{closed}")
    if found[0].note:
        found = [member for member in _members(top) if member.job == found[0].job] or found
    else:
        found += _peers(found, table)
    return _assemble(found, f"pid-{pid}")


def _origin(entry: ProcessEntry) -> ProcessEntry:
    """Up from a worker or a wrapped script, to the process that was started as a rank or that spawns the ranks."""
    for parent in entry.ancestors():
        inherited = entry.place is not None and entry.place == parent.place
        serves = parent.is_python and (entry.is_helper or entry.is_from_multiprocessing)
        if not (inherited or serves or (entry.place is None and _is_under_launcher(entry))):
            break
        entry = parent
    return entry


def _is_under_launcher(entry: ProcessEntry) -> bool:
    return not entry.is_launcher and any(each.is_launcher for each in entry.ancestors())


def _lone(top: ProcessEntry) -> list[_Member]:
    """A process that trains alone is a job of one rank."""
    family = [top, *top.descendants()]
    if any(each.is_launcher for each in family):
        return []
    using = [each for each in family if each.has_torch and not each.is_helper]
    firsts = [each for each in using if not any(above in using for above in each.ancestors())]
    note = "Its environment names no rank, so it is taken for a job of one."
    return [_Member(each, Placement(0, 1, (each.key,)), note) for each in firsts]


def _members(entry: ProcessEntry, depth: int = 0) -> list[_Member]:
    """The ranks at or below a process."""
    if entry.is_helper or depth > MAX_DEPTH:
        return []
    own = entry.place if entry.is_python and not entry.is_launcher else None
    if own and entry.has_back_end and not any(_is_lightning_child(child) for child in entry.children):
        return [_Member(entry, own)]
    if spawned := _spawned(entry):
        return spawned
    below = [member for child in entry.children for member in _members(child, depth + 1)]
    if own is None:
        return below or (_by_age(entry) if entry.is_launcher else [])
    others = [member for member in below if member.place != own]
    wrapped = [] if entry.has_torch else [member for member in below if member.entry.has_torch][:1]
    return others or wrapped or [_Member(entry, own)]


def _spawned(parent: ProcessEntry) -> list[_Member]:
    """Ranks that multiprocessing started. They set their variables later, if at all, so /proc does not show any."""
    if not parent.is_python or parent.has_back_end or parent.is_launcher:
        return []
    children = []
    for child in parent.children:
        children += child.children if child.is_fork_server else [child]
    stacks = {
        child: main_stack(child.pid)
        for child in children[:MAX_RANKS]
        if child.is_from_multiprocessing and not child.is_helper and child.place == parent.place
    }
    stacks = {child: stack for child, stack in stacks.items() if not local_variables.is_serving(stack)}
    indexes = {child: local_variables.spawn_index(stack) for child, stack in stacks.items()}
    known = {child: index for child, index in indexes.items() if index is not None}
    if known:
        size = max(local_variables.spawn_count(main_stack(parent.pid)) or 0, max(known.values()) + 1)
        return [_Member(child, Placement(index, size, (parent.key,)), _BY_INDEX) for child, index in known.items()]
    if not any(child.has_back_end for child in stacks):
        return []
    return [_Member(child, Placement(n, len(stacks), (parent.key,)), _BY_AGE) for n, child in enumerate(stacks)]


def _peers(found: list[_Member], table: dict[int, ProcessEntry]) -> list[_Member]:
    first = found[0]

    def shares_the_job(entry: ProcessEntry) -> bool:
        place = entry.place if entry.user == first.entry.user else None
        if place is None or (entry.parent and entry.parent.place == place):
            return False
        member = _Member(entry, place)
        # A launcher starts all ranks of its node, so another's with the same numbers are left from an older job.
        rival = place.rank in ranks_of_node(first.entry.environ, first.place) and GROUP_RANK in entry.environ
        return member.job == first.job and (member.starter is first.starter or not rival)

    peers = [member for entry in table.values() if shares_the_job(entry) for member in _members(entry)]
    return sorted((m for m in peers if m.job == first.job), key=lambda m: m.starter is not first.starter)


def _tasks_of_srun(given: ProcessEntry, table: dict[int, ProcessEntry]) -> list[_Member]:
    """Slurm's daemon starts the tasks, so they are no descendants of srun."""
    job = given.environ.get(SLURM_JOB)
    if not job or not any(os.path.basename(each.command[0]) == "srun" for each in (given, *given.descendants())):
        return []
    own = {each for each in table.values() if each.user == given.user and each.environ.get(SLURM_JOB) == job}
    return [member for each in own if each.parent not in own for member in _members(each)]


def _is_lightning_child(entry: ProcessEntry) -> bool:
    return bool(entry.place and entry.place.is_local and entry.parent and entry.place != entry.parent.place)


def _by_age(launcher: ProcessEntry) -> list[_Member]:
    """The launcher's workers, where their environments are closed to this user."""
    families = ([child, *child.descendants()] for child in launcher.children)
    scripts = (next((each for each in family if each.is_python and not each.is_helper), None) for family in families)
    workers = [script for script in scripts if script]
    return [_Member(each, Placement(n, len(workers), (launcher.key,)), _BY_AGE) for n, each in enumerate(workers)]


def _trains_too(starter: ProcessEntry, member: _Member) -> bool:
    """Lightning's first process starts the others, and sets its own variables too late for /proc."""
    if member.note or starter.is_launcher or not starter.has_torch:
        return False
    return member.place.is_local or (starter.has_back_end and GROUP_RANK not in member.entry.environ)


def _assemble(members: list[_Member], default_name: str) -> LocalJob:
    first = members[0]
    environ = first.entry.environ
    size = first.place.world_size
    name = launchers.job_name(environ, (SLURM_JOB, launchers.ELASTIC_RUN))
    job = LocalJob(name or default_name, size, {}, notes=[first.note] if first.note else [])
    for member in members:
        job.ranks.setdefault(member.place.rank, member.entry)
        job.expected.update(range(size) if member.note else ranks_of_node(member.entry.environ, member.place))
    if first.note == _BY_INDEX:
        job.world_size = max(size, number(environ, launchers.TORCH.world_size) or 0)
    if first.starter and 0 not in job.ranks and _trains_too(first.starter, first):
        job.ranks[0] = first.starter
    if first.place.is_local:
        per_node = number(environ, launchers.LOCAL_WORLD_SIZE) or max(job.ranks) + 1
        offset = (number(environ, launchers.NODE_RANK, GROUP_RANK) or 0) * per_node
        if moved := {offset + rank: entry for rank, entry in job.ranks.items() if offset + rank < size}:
            job.ranks = moved
            job.expected = {offset + rank for rank in job.expected if offset + rank < size}
    if len(job.ranks) > MAX_RANKS:
        raise OutsideError(f"the job has {len(job.ranks)} ranks on this machine; at most {MAX_RANKS} can be examined")
    job.ranks = dict(sorted(job.ranks.items()))
    return job
