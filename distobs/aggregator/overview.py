"""The job at a glance, from the digests alone: it asks no node, and takes one pass over the ranks."""

from __future__ import annotations

import time
from collections import defaultdict

from distobs.aggregator.job import Job
from distobs.diagnosis.analysis import endings
from distobs.model import overview as model
from distobs.model.findings import Diagnosis
from distobs.model.overview import Caveat, NodeStates, Overview
from distobs.model.ranks import name_ranks, to_runs
from distobs.model.scale import policy_for, some_ranks
from distobs.model.snapshot import Ending, RankState, Snapshot
from distobs.model.text import duration, plural

STILL_SECONDS = 2.0
STILL_STEPS = 1.5
STALE_SECONDS = 5.0
STALE_VERDICT_SECONDS = 20.0
RECENT_WINDOWS = 3
MOST_RANKS_AVERAGED = 1024
PHASES = ("input", "forward", "backward", "optimizer", "wait", "other")
ENDINGS = {"finished": "finished", "failed": "failed", "cancelled": "was cancelled"}


def live_overview(job: Job, snapshot: Snapshot) -> Overview:
    # An agent that is not the aggregator has no watch loop to do it.
    job.progress.note(snapshot, time.monotonic(), job.roster.slowest.latest.values())
    shown = overview(job.verdict, snapshot)
    shown.caveats = caveats(job)
    shown.recent = job.progress.recent()
    shown.throughput = job.progress.throughput()
    return shown


def overview(diagnosis: Diagnosis, snapshot: Snapshot) -> Overview:
    states = list(snapshot.ranks.values())
    steps = [state.steps for state in states]
    ages = (s.step_age + (s.ending.age if s.ending and s.ending.gone else 0) for s in states if s.step_age is not None)
    return Overview(
        diagnosis=diagnosis,
        partial=snapshot.partial,
        nodes=_nodes(diagnosis, snapshot),
        uptime=max((state.uptime for state in states), default=0.0) or None,
        steps=(min(steps), max(steps)) if any(steps) else None,
        step_age=min(ages, default=None),
        phase_shares=job_phase_shares(states),
    )


def stands_still(state: RankState) -> bool:
    """Whether nothing has been seen of it for longer than one of its healthy steps could explain."""
    return state.idle >= max(STILL_SECONDS, STILL_STEPS * (state.step_seconds or 0.0))


def _has_crashed(ending: Ending) -> bool:
    """By an exception or a signal that a cancellation does not explain. People often cancel a job for that reason."""
    return endings.is_own_failure(ending) and (ending.error is not None or ending.signal not in (None, "SIGKILL"))


def _state(state: RankState, waits: bool, is_cancelled: bool) -> str:
    if state.ending is not None and endings.failed(state.ending):
        return model.ENDED if is_cancelled and not _has_crashed(state.ending) else model.FAILED
    if not state.alive:
        return model.ENDED
    if state.stopped_for:
        return model.STOPPED
    if state.between_calls:
        return model.IDLE
    if waits or (stands_still(state) and (state.waiting or state.phase == "wait")):
        return model.WAITING
    return model.RUNNING if state.uptime else model.SEEN


def rank_letters(diagnosis: Diagnosis, snapshot: Snapshot) -> dict[int, str]:
    """Each rank's state, in the order of the ranks."""
    named = {rank for finding in diagnosis.findings for rank in finding.ranks}
    waiting = {rank for finding in diagnosis.findings if finding.costs_everything for rank in finding.waiting_ranks}
    lost = (rank for node in snapshot.lost for rank in node.ranks)
    ranks = sorted({*snapshot.ranks, *lost}) if snapshot.partial else range(snapshot.world_size)
    letters = {}
    for rank in ranks:
        state = snapshot.ranks.get(rank)
        if rank in named:
            letters[rank] = model.NAMED
        else:
            letters[rank] = _state(state, rank in waiting, diagnosis.state == "cancelled") if state else model.SILENT
    return letters


def _nodes(diagnosis: Diagnosis, snapshot: Snapshot) -> list[NodeStates]:
    lost = {rank: (node.host, f"lost {place}") for place, node in enumerate(snapshot.lost) for rank in node.ranks}
    letters = rank_letters(diagnosis, snapshot)
    nodes: defaultdict[tuple[str, str], list[int]] = defaultdict(list)  # by host and node
    for rank in letters:
        state = snapshot.ranks.get(rank)
        node = (state.host, state.node) if state else lost.get(rank, ("", ""))
        nodes[node].append(rank)
    return [
        NodeStates(host, to_runs(ranks), "".join(map(letters.__getitem__, ranks))) for (host, _), ranks in nodes.items()
    ]


def job_phase_shares(states: list[RankState], with_asides: bool = True) -> dict[str, float]:
    return phase_shares(some_ranks(states, MOST_RANKS_AVERAGED), with_asides)


def phase_shares(states: list[RankState], with_asides: bool = True) -> dict[str, float]:
    """Of the last few seconds; of the whole run if it has been too short for that."""
    if windows := [window for state in states for window in state.windows[-RECENT_WINDOWS:]]:
        spent = {phase: sum(getattr(window, phase) for window in windows) for phase in PHASES[:-1]}
        spent["other"] = max(0.0, sum(window.seconds for window in windows) - sum(spent.values()))
        evaluating = sum(window.evaluating for window in windows)
        saving = sum(window.saving for window in windows)
    else:
        spent = {phase: sum(s.phase_seconds.get(phase, 0.0) for s in states if s.steps) for phase in PHASES}
        evaluating = sum(s.ledger.evaluation for s in states if s.steps and s.ledger)
        saving = sum(s.ledger.checkpoint for s in states if s.steps and s.ledger)
    for aside, phase, seconds in (("evaluation", "forward", evaluating), ("checkpoint", "other", saving)):
        if with_asides and seconds > 0:
            spent[aside] = min(seconds, spent[phase])
            spent[phase] -= spent[aside]
    total = sum(spent.values())
    return {phase: seconds / total for phase, seconds in spent.items()} if total > 0 else {}


def how_it_ended(job: Job) -> str:
    """As in `The job failed`. Empty while any rank lives."""
    members = job.roster.members
    if not members or not all(member.has_ended for member in members):
        return ""
    what = job.role.describe_end(ENDINGS.get(job.verdict.state, "ended"))
    if job.relayed and job.relayed.state in ENDINGS:
        return f"{what}, and the job {ENDINGS[job.relayed.state]}"
    return what


def caveats(job: Job) -> list[Caveat]:
    members = job.roster.members
    now = time.monotonic()
    if what := how_it_ended(job):
        age = min(
            (s.ending.age + now - member.heard_at for member in members for s in member.states if s.ending),
            default=0.0,
        )
        return [Caveat("ended", f"{what} {duration(max(1.0, age))} ago. This is the last that was seen of it.")]
    found = []
    policy = policy_for(job.roster.world_size)
    stale_after = STALE_SECONDS + policy.grace_seconds
    if silent := [member for member in members if now - member.heard_at >= stale_after and not member.has_ended]:
        who = silent[0].digest.host if len(silent) == 1 else plural(len(silent), "node")
        ranks = name_ranks(rank for member in silent for rank in member.ranks)
        since = duration(now - max(member.heard_at for member in silent))
        found.append(Caveat("stale", f"The data is stale: nothing has come from {who} ({ranks}) for {since}."))
    if members and now - job.judged_at >= STALE_VERDICT_SECONDS + policy.refresh_seconds:
        found.append(Caveat("stale", f"The verdict is stale: it was reached {duration(now - job.judged_at)} ago."))
    return found
