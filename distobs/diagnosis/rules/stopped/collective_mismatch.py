"""collective_mismatch: the finding for a divergence."""

from __future__ import annotations

from distobs.diagnosis.analysis.alignment import guard_of
from distobs.diagnosis.analysis.divergence import Divergence
from distobs.diagnosis.analysis.view import Issued, View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rules.stopped.mismatch_causes import swallowed_error
from distobs.diagnosis.wording import at, in_step, name_op, op_rows, step_of, subject, table, verb, where
from distobs.model.findings import CRITICAL, WARNING, Finding
from distobs.model.ranks import name_ranks
from distobs.model.text import plural

NOTHING_HANGS = "Nothing hangs, but operations that do not belong together are paired, so their results are wrong."
ADVICE = {
    "uneven_inputs": "Give every rank the same number of batches, or wrap the loop in model.join().",
    "left_loop_early": "Decide to stop on all ranks together, for instance by all-reducing a flag.",
    "skipped_step": "Skip a batch on all ranks or on none: all-reduce a flag, or run backward on a zero loss.",
    "extra_collective": "Make every rank issue it, or none. On one rank alone, call model.module, not the DDP wrapper.",
    "skipped_collective": "Make every rank issue it in every step, with a neutral value if it has nothing to add.",
    "shape": "Pad the tensors to one size on all ranks, or use all_gather_object.",
    "dtype": "Cast the tensor to one dtype on all ranks.",
    "unused_parameters": "Use every parameter in every synchronised step, or pass find_unused_parameters=True to DDP.",
    "group_creation": "Every rank must call new_group for every group, in the same order and with the same ranks.",
    None: "Every rank of a group must issue the same operations with the same arguments, in the same order.",
}


def mismatch(view: View, graph: WaitGraph, divergence: Divergence, cause: str | None) -> Finding:
    odd, typical, culprits = divergence.odd, divergence.typical, divergence.culprits
    others = sorted(set(divergence.ops) - set(culprits))
    step = step_of(typical)
    evidence = table(op_rows(view, divergence.ops.values(), tensors=cause in ("shape", "dtype", None)))
    sites = [(odd.rank, odd.call.frames), (typical.rank, typical.call.frames)]
    if cause in ("skipped_collective", "unused_parameters"):
        sites.reverse()
    error = odd.call.handling or (swallowed_error(view, odd.rank, typical.rank) if cause == "skipped_step" else None)
    if error:
        doing = "is handling" if odd.call.handling else f"carried on in step {error.step + 1} after"
        evidence.append(f"Rank {odd.rank} {doing} {error} ({at(error.frames)}).")
        sites.insert(0, (odd.rank, error.frames))
    if guard := guard_of(odd, typical) or guard_of(typical, odd):
        evidence.append(f"One of the calls is under `{guard}`.")
    if not divergence.hangs:
        evidence.append(NOTHING_HANGS)
    elif divergence.shift:
        evidence.append("These fitted each other by chance, so the job stopped only at a later operation.")
    if aborted := [rank for rank in others if (ending := view.ranks[rank].ending) and ending.signal == "SIGABRT"]:
        evidence.append(f"The back end aborted {name_ranks(aborted)} because of this; that crash is not the cause.")
    return Finding(
        kind="collective_mismatch",
        cause=cause,
        severity=CRITICAL if divergence.proven else WARNING,
        ranks=culprits,
        waiting_ranks=sorted({*others, *graph.waiting_for(divergence.ops)} - set(culprits)) if divergence.hangs else [],
        step=step,
        summary=_summary(cause, odd, typical, culprits, others, step),
        evidence=evidence,
        advice=ADVICE[cause],
        where=where(*sites),
        lost_share=float(divergence.hangs),
        seconds=min(view.ranks[rank].idle for rank in divergence.ops) if divergence.hangs else 0.0,
    )


def _summary(
    cause: str | None, odd: Issued, typical: Issued, culprits: list[int], others: list[int], step: int | None
) -> str:
    if not others:
        what = {"shape": "the size of", "dtype": "the dtype of"}.get(cause or "", "")
        name = f"{what} the tensor in {name_op(odd)}" if what else "which operation comes next"
        return f"{subject(culprits)} disagree on {name}{in_step(step)}; no side is the odd one."
    still = f"{verb(others, 'is', 'are')}{in_step(step) or ' still in it'}"
    if cause == "uneven_inputs" and odd.op.batch > typical.op.batch:
        done = plural(typical.op.batch, "batch", "batches")
        return f"{subject(culprits, 'has', 'have')} more data than {name_ranks(others)}, which ran out after {done}."
    texts = {
        "uneven_inputs": f"ran out of data after {plural(odd.op.batch, 'batch', 'batches')}; {still}",
        "left_loop_early": f"left the loop {f'after {odd.op.step} steps' if step else 'early'}; {still}",
        "skipped_step": f"skipped a step that {name_ranks(others)} took",
        "extra_collective": f"issued an extra {name_op(odd)} that {name_ranks(others)} did not",
        "skipped_collective": f"skipped the {name_op(typical)} that {name_ranks(others)} issued{in_step(step)}",
        "unused_parameters": f"left gradients unreduced{in_step(step)}, as happens when parameters go unused",
        "shape": f"gave {odd.call.op} a tensor of shape {odd.op.shape or odd.op.elements}, "
        f"where {name_ranks(others)} gave {typical.op.shape or typical.op.elements}",
        "dtype": f"gave {odd.call.op} {odd.op.dtype}, where {name_ranks(others)} gave {typical.op.dtype}",
        None: f"gave {odd.call.op} the root {odd.call.peer}, where {name_ranks(others)} gave {typical.call.peer}",
    }
    return f"{subject(culprits)} {texts[cause]}."
