"""Brings the rules' findings and the GPUs' health together, once all rules have been asked."""

from __future__ import annotations

import statistics

from msgspec.structs import replace

from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.gpu.trouble import fatal_trouble, throttling_line, trouble_lines, whereabouts
from distobs.diagnosis.rules.running import gpu_fault, non_finite, straggler
from distobs.diagnosis.rules.running.gpu_fault import MAX_GPUS_TOLD, GpuFault
from distobs.diagnosis.rules.stopped import activities, job_stalled, rank_died, unexplained_death
from distobs.model.findings import CRITICAL, Finding
from distobs.model.snapshot import RankState
from distobs.model.text import duration

LOW_CLOCK_SHARE = 0.9  # of the typical rank's
_ABOUT_A_RANK = (rank_died.KIND, activities.KIND, job_stalled.KIND, straggler.KIND, non_finite.KIND)
_ABOUT_THE_GPU = ("device", "device_error")


def with_gpu_evidence(view: View, findings: list[Finding]) -> list[Finding]:
    if any(map(gpu_fault.KIND.matches, findings)):
        findings = _one_for_each_cause(view, [each for each in findings if not gpu_fault.KIND.matches(each)])
    return [_with_lines(view, finding) for finding in findings]


def _one_for_each_cause(view: View, others: list[Finding]) -> list[Finding]:
    """A fault gives way to a finding about its rank that it explains, and replaces a stop that has no culprit."""
    faults = gpu_fault.faults(view)
    kept = [each for each in others if not _has_no_culprit(each)]
    explained: set[int] = set()
    for place, finding in enumerate(kept):
        culprits = set(finding.ranks)
        behind = [fault for fault in faults if fault.state.rank in culprits and _explains(fault, finding)]
        explained.update(fault.state.rank for fault in behind)
        if any(fault.has_stopped and (fault.is_proven or finding.cause in _ABOUT_THE_GPU) for fault in behind):
            kept[place] = replace(finding, severity=CRITICAL)
    own = gpu_fault.findings_for(view, [fault for fault in faults if fault.state.rank not in explained])
    proven = {fault.state.rank for fault in faults if fault.is_proven}
    stopped = proven or {fault.state.rank for fault in faults if fault.has_stopped}
    for stop in filter(_has_no_culprit, others):
        if stopped:
            own = [each if stopped.isdisjoint(each.ranks) else _in_place_of(stop, each) for each in own]
        else:
            kept.append(stop)
    return kept + own


def _has_no_culprit(finding: Finding) -> bool:
    return job_stalled.KIND.matches(finding) or unexplained_death.WATCHDOG.matches(finding)


def _explains(fault: GpuFault, finding: Finding) -> bool:
    if rank_died.KIND.matches(finding) or activities.KIND.matches(finding):
        return fault.has_stopped
    return straggler.KIND.matches(finding) and finding.cause == "compute" and fault.cause is gpu_fault.THROTTLED


def _in_place_of(stop: Finding, fault: Finding) -> Finding:
    return replace(
        fault,
        severity=CRITICAL if CRITICAL in (stop.severity, fault.severity) else fault.severity,
        waiting_ranks=sorted({*stop.ranks, *stop.waiting_ranks} - set(fault.ranks)),
        lost_share=max(stop.lost_share, fault.lost_share),
        seconds=max(stop.seconds, fault.seconds),
    )


def _with_lines(view: View, finding: Finding) -> Finding:
    """A healthy GPU is named only where the finding is about it: someone may drain whichever one is named."""
    if not any(kind.matches(finding) for kind in _ABOUT_A_RANK):
        return finding
    is_slow = finding.advice == straggler.SLOW_GPU.advice  # a slow host has the same cause
    is_about_the_gpu = is_slow or finding.cause in _ABOUT_THE_GPU
    lines = []
    told = 0
    for state in filter(None, map(view.ranks.get, finding.ranks)):
        about_it = _health_lines(view, state, is_slow)
        if about_it or is_about_the_gpu:
            lines += [whereabouts(state), *(about_it or _all_is_well(state))]
            told += 1
        if told == MAX_GPUS_TOLD:
            break
    return replace(finding, evidence=[*finding.evidence, *filter(None, lines)]) if lines else finding


def _health_lines(view: View, state: RankState, is_slow: bool) -> list[str]:
    gpu = state.gpu
    if gpu is None or (gpu.presumed and not fatal_trouble(state)):
        return []
    lines = trouble_lines(state)
    if gpu.silent_for:
        lines.append(f"NVML has not answered queries about this GPU for {duration(gpu.silent_for)}.")
    if gpu.throttling and gpu.throttling.throttled_seconds:
        lines.append(throttling_line(state, gpu.throttling))
    elif is_slow:
        lines += _low_clock(view, state)
    return lines


def _low_clock(view: View, state: RankState) -> list[str]:
    """A power cap or a clock setting is no fault, but may be why one rank is slower than the others."""
    figures = state.gpu.figures if state.gpu else None
    if figures is None or figures.sm_hertz is None or "idle" in (figures.clock_reasons or ()):
        return []
    peers = (peer.gpu.figures for peer in view.living if peer is not state and peer.gpu and peer.gpu.figures)
    clocks = [each.sm_hertz for each in peers if each.sm_hertz and each.max_sm_hertz == figures.max_sm_hertz]
    if not clocks or figures.sm_hertz >= LOW_CLOCK_SHARE * (typical := statistics.median(clocks)):
        return []
    why = f" ({', '.join(figures.clock_reasons)})" if figures.clock_reasons else ""
    return [f"Its clock is at {figures.sm_hertz / 1e6:.0f} MHz{why}, and the typical rank's at {typical / 1e6:.0f}."]


def _all_is_well(state: RankState) -> list[str]:
    """Only if it has been read."""
    gpu = state.gpu
    return ["NVML has reported no fault on this GPU."] if gpu and gpu.figures and not gpu.presumed else []
