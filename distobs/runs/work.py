"""How much a job has trained on, from its ranks' states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distobs.model.runs.record import Mfu
from distobs.model.runs.work import Workload
from distobs.model.snapshot import RankState
from distobs.runs.peaks import peak_flops

_Shared = tuple[int, int]  # the job's samples and tokens, if all replicas did as one rank


class JobWork(NamedTuple):
    """Of the current attempt. What is not known is None."""

    steps: int = 0  # when the counts were taken
    samples: int | None = None  # each once, however many ranks see it
    tokens: int | None = None
    flops: float | None = None  # of all ranks together
    mfu: Mfu | None = None
    loss: float | None = None  # of the latest step, as a trainer would log it


def job_work(states: Sequence[RankState], world_size: int) -> JobWork:
    """One pass, with plain sums: a large job has many ranks. The counts need a state of each."""
    steps = 0
    own_samples = 0
    own_tokens = 0
    shared: list[_Shared] = []
    flops = 0.0
    losses = []
    workloads: list[Workload] = []
    is_countable = len(states) >= world_size
    has_all_flops = is_countable
    is_early = False  # some rank has yet to end its first step
    for state in states:
        if state.steps and (loss := state.step_loss) is not None:
            losses.append(loss)
        work = state.work
        workload = state.workload
        if work is None or workload is None:
            steps = max(steps, state.steps)
            is_early |= state.step_mode != "forward" and not state.steps
            if state.blind and "work" in state.blind:
                is_countable = False
                has_all_flops = False
            continue
        if work.steps > steps:
            steps = work.steps
        flops += work.flops
        has_all_flops &= work.flops > 0
        if not workloads or workload != workloads[-1]:
            workloads.append(workload)
        if workload.replicas is None:
            is_countable = False
        elif workload.replicas:
            shared.append((work.samples * workload.replicas, work.tokens * workload.replicas * workload.context))
        else:
            own_samples += work.samples
            own_tokens += work.tokens
    samples, tokens = _once(shared) if shared else (own_samples, own_tokens)
    is_countable &= not (shared and is_early)
    return JobWork(
        steps=steps,
        samples=samples if samples and is_countable else None,
        tokens=tokens if tokens and is_countable else None,
        flops=flops if flops and has_all_flops else None,
        mfu=_mfu(workloads, has_tokens=tokens > 0) if flops and has_all_flops else None,
        loss=sum(losses) / len(losses) if losses else None,
    )


def _once(shared: list[_Shared]) -> _Shared:
    """The mean of what each rank makes of the job's counts. Of a pipeline's stages, the one with tokens knows best."""
    telling = [each for each in shared if each[1]] or [each for each in shared if each[0]] or shared
    samples, tokens = (round(sum(column) / len(telling)) for column in zip(*telling, strict=True))
    return samples, tokens


def _mfu(workloads: list[Workload], has_tokens: bool) -> Mfu | None:
    """None unless all devices have the same known peak. A stage that multiplies in 16 bits speaks for all."""
    precisions = {each.precision for each in workloads}
    precision = precisions.pop() if len(precisions) == 1 else "16-bit"
    peaks = {each.peak_flops or peak_flops(each.device, precision) for each in workloads}
    peak = peaks.pop()
    if peaks or not peak or peak < 1:
        return None
    counted = f"6 FLOPs for each weight outside the embeddings and each {'token' if has_tokens else 'row of the input'}"
    if any(each.has_frozen for each in workloads):
        counted += " (4 or 2 for a frozen one)"
    if any(each.has_attention for each in workloads):
        counted += ", plus 12 x layers x width x sequence length for attention"
    elif has_tokens:
        counted += ", and none for attention"
    first = workloads[0]
    origin = "DISTOBS_PEAK_FLOPS" if first.peak_flops else f"dense {precision} on {first.device[:100]}"
    return Mfu(peak_flops=peak, method=f"Estimated as {counted}, against a peak of {peak / 1e12:g} TFLOP/s ({origin}).")
