"""collective_mismatch: the ranks of a group have issued operations that do not belong together.

`analysis/divergence.py` finds the first such place. There, the suspect is a culprit's operation, and the reference is
what the other ranks issued. The cause is told from their places in the loop, their routines and their source lines.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from distobs.diagnosis.analysis.divergence import Divergence, aborted_inside
from distobs.diagnosis.analysis.source_lines import guard_of, is_outside_loop
from distobs.diagnosis.analysis.view import Issued, View, group_by
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.rule import Category, Cause, Facts, Kind, Rule
from distobs.diagnosis.wording import at, in_step, name_op, op_rows, own_frames, step_of, subject, table, verb, where
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Error
from distobs.model.text import plural

NOTHING_HANGS = "Nothing hangs, but the ranks have matched up different collectives, so their results are wrong."


@dataclass(frozen=True, eq=False)
class MismatchCause(Cause):
    """`describe` says what the culprits did, from the suspect, the reference and the other ranks."""

    describe: Callable[[Issued, Issued, list[int]], str]


KIND = Kind("collective_mismatch", "the ranks' collectives differ", Category.STOPPED, order=20)
UNEVEN_INPUTS = MismatchCause(
    KIND,
    "uneven_inputs",
    "Give every rank the same number of batches, or wrap the loop in model.join().",
    lambda suspect, reference, others: f"ran out of data after {_batches(suspect)}; {_still_in(reference, others)}",
)
LEFT_LOOP_EARLY = MismatchCause(
    KIND,
    "left_loop_early",
    "Decide to stop on all ranks together, for instance by all-reducing a flag.",
    lambda suspect, reference, others: (
        f"left the loop {f'after {suspect.op.step} steps' if step_of(reference) else 'early'}; "
        f"{_still_in(reference, others)}"
    ),
)
SKIPPED_STEP = MismatchCause(
    KIND,
    "skipped_step",
    "Skip a batch on all ranks or on none: all-reduce a flag, or run backward on a zero loss.",
    lambda suspect, reference, others: f"skipped a step that {name_ranks(others)} took",
)
EXTRA_COLLECTIVE = MismatchCause(
    KIND,
    "extra_collective",
    "Make every rank call this collective, or none.",
    lambda suspect, reference, others: f"issued an extra {name_op(suspect)} that {name_ranks(others)} did not",
)
SKIPPED_COLLECTIVE = MismatchCause(
    KIND,
    "skipped_collective",
    "Make every rank call this collective in every step, with a neutral value if it has nothing to add.",
    lambda suspect, reference, others: (
        f"skipped the {name_op(reference)} that {name_ranks(others)} issued{in_step(step_of(reference))}"
    ),
)
SHAPE = MismatchCause(
    KIND,
    "shape",
    "Pad the tensors to one size on all ranks, or use all_gather_object.",
    lambda suspect, reference, others: (
        f"gave {suspect.call.op} a tensor of shape {suspect.op.shape or suspect.op.elements}, "
        f"where {name_ranks(others)} gave {reference.op.shape or reference.op.elements}"
    ),
)
DTYPE = MismatchCause(
    KIND,
    "dtype",
    "Cast the tensor to one dtype on all ranks.",
    lambda suspect, reference, others: (
        f"gave {suspect.call.op} {suspect.op.dtype}, where {name_ranks(others)} gave {reference.op.dtype}"
    ),
)
UNUSED_PARAMETERS = MismatchCause(
    KIND,
    "unused_parameters",
    "Use every parameter in every synchronised step, or pass find_unused_parameters=True to DDP.",
    lambda suspect, reference, others: (
        f"left gradients unreduced{in_step(step_of(reference))}, as happens when parameters go unused"
    ),
)
REDUCE_OP = MismatchCause(
    KIND,
    "reduce_op",
    "Give every rank the same reductions in the same order. If they come from a dict or a set, sort its keys.",
    lambda suspect, reference, others: (
        f"gave {suspect.call.op} the reduction {suspect.call.reduction}, "
        f"where {name_ranks(others)} gave {reference.call.reduction}"
    ),
)
ROOT = MismatchCause(
    KIND,
    "root",
    "Give every rank the same src or dst. It must be a global rank, not the caller's own rank or a local rank.",
    lambda suspect, reference, others: (
        f"gave {suspect.call.op} the root {suspect.call.peer}, where {name_ranks(others)} gave {reference.call.peer}"
    ),
)
SPLIT_SIZES = MismatchCause(
    KIND,
    "split_sizes",
    "Exchange the sizes after their last change, such as padding or dropping tokens, and use them as output splits.",
    lambda suspect, reference, others: f"gave all_to_all split sizes that do not fit those of {name_ranks(others)}",
)
TWO_THREADS = MismatchCause(
    KIND,
    "two_threads",
    "Threads reach a group in no fixed order. Give the other thread a group of its own, from dist.new_group().",
    lambda suspect, reference, others: (
        f"issued {name_op(suspect)} from {_thread_of(suspect)} where {name_ranks(others)} issued "
        f"{name_op(reference)} from {_thread_of(reference)}: two threads use one group"
    ),
)
UNKNOWN = MismatchCause(
    KIND,
    None,
    "Every rank of a group must issue the same operations with the same arguments, in the same order.",
    lambda suspect, reference, others: f"issued a {name_op(suspect)} that does not fit that of {name_ranks(others)}",
)
ABORTED = Cause(
    KIND,
    None,
    "Compare the ranks' tensors at this line. The end of that rank's log has the back end's own message.",
)
# What to do about an operation that torch has issued on one rank alone, by the part of torch.
_ON_ONE_RANK = {
    "DDP": "On one rank alone, call model.module, not the DDP wrapper.",
    "FSDP": "A sharded model needs every rank for a forward pass or a state dict: call it on all, and use it on one.",
    "DTensor": "Reading a sharded tensor, as full_tensor() does, needs every rank: read it on all, and use it on one.",
    "checkpoint": "torch.distributed.checkpoint saves and loads on all ranks together.",
    "SyncBatchNorm": "SyncBatchNorm communicates in training mode: call model.eval() first.",
}
_ASYNC_SAVE = "Give async_save a group of its own: process_group=dist.new_group(backend='gloo')."
_ASPECTS = {SHAPE: "size of the tensor", DTYPE: "dtype of the tensor", REDUCE_OP: "reduction", ROOT: "root"}
_BAD_SPLITS_SHOWN = 3


def _find(facts: Facts) -> list[Finding]:
    if facts.divergence:
        return [mismatch(facts.view, facts.graph, facts.divergence)]
    aborted = (aborted_inside(facts.view, state.rank) for state in facts.view.failed)
    return [_abort(facts.view, issued) for issued in aborted if issued][:1]


def _abort(view: View, issued: Issued) -> Finding:
    """The back end has refused what it got, and nothing that is recorded shows from whom."""
    channel = view.channel(issued)
    suspects = view.members(issued.rank, channel.group) if channel else []
    if issued.call.is_transfer and issued.call.peer is not None:
        suspects = [issued.call.peer]
    ranks = sorted({issued.rank, *suspects})
    theirs = (view.stream(rank, issued.call.channel).get(issued.op.seq) for rank in ranks)
    return ABORTED.finding(
        critical=True,
        ranks=ranks,
        waiting_ranks=sorted(view.ranks.keys() - set(ranks)),
        step=step_of(issued),
        summary=f"Rank {issued.rank} was aborted inside {name_op(issued)}, as gloo does when tensor sizes differ.",
        evidence=[
            *table(op_rows(view, filter(None, theirs), tensors=True)),
            "Gloo aborts the rank that receives the data. Nothing recorded shows which rank's tensor was wrong.",
        ],
        where=where((issued.rank, issued.call.frames)),
        lost_share=1.0,
    )


def mismatch(view: View, graph: WaitGraph, divergence: Divergence, cause: MismatchCause | None = None) -> Finding:
    """The finding for a divergence. Its cause is worked out, unless the caller knows it."""
    cause = cause or _cause_of(view, divergence)
    suspect = divergence.suspect
    reference = divergence.reference
    others = sorted(set(divergence.ops) - set(divergence.culprits))
    evidence = table(op_rows(view, divergence.ops.values(), tensors=cause in (SHAPE, DTYPE, UNKNOWN)))
    evidence += [
        f"Rank {sender} sends {plural(sent, 'element')} to rank {receiver}, which expects {expected}."
        for sender, receiver, sent, expected in divergence.splits[:_BAD_SPLITS_SHOWN]
    ]
    if cause in (REDUCE_OP, ROOT):
        evidence += _arguments(cause, divergence)
    sites = [(suspect.rank, suspect.call.frames), (reference.rank, reference.call.frames)]
    if cause in (SKIPPED_COLLECTIVE, UNUSED_PARAMETERS):
        sites.reverse()
    error = suspect.call.handling
    if error is None and cause is SKIPPED_STEP:
        error = swallowed_error(view, suspect.rank, reference.rank)
    if error:
        doing = "is handling" if suspect.call.handling else f"carried on in step {error.step + 1} after"
        evidence.append(f"Rank {suspect.rank} {doing} {error} ({at(error.frames)}).")
        sites.insert(0, (suspect.rank, error.frames))
    if guard := guard_of(suspect, reference) or guard_of(reference, suspect):
        evidence.append(f"One of the calls is under `{guard}`.")
    if not divergence.hangs:
        evidence.append(NOTHING_HANGS)
    elif divergence.shift and (suspect.call.op, suspect.op.elements) == (reference.call.op, reference.op.elements):
        evidence.append("These calls matched by chance, so the job stopped only at a later collective.")
    if aborted := [rank for rank in others if view.ranks[rank].was_aborted]:
        evidence.append(f"The back end aborted {name_ranks(aborted)} because of this; that crash is not the cause.")
    finding = cause.finding(
        critical=divergence.proven,
        ranks=divergence.culprits,
        step=step_of(reference),
        summary=f"{subject(divergence.culprits)} {_what_they_did(cause, divergence, others)}.",
        evidence=evidence,
        where=where(*sites),
    )
    if cause is EXTRA_COLLECTIVE and suspect.call.via in _ON_ONE_RANK:
        finding.advice = f"{cause.advice} {_ON_ONE_RANK[suspect.call.via]}"
    elif cause is TWO_THREADS and any(
        each.op.background and each.call.via == "checkpoint" for each in (suspect, reference)
    ):
        finding.advice = _ASYNC_SAVE
    if divergence.hangs:
        finding.waiting_ranks = sorted({*others, *graph.waiting_for(divergence.ops)} - set(divergence.culprits))
        finding.lost_share = 1.0
        finding.seconds = min(view.ranks[rank].idle for rank in divergence.ops)
    return finding


def _what_they_did(cause: MismatchCause, divergence: Divergence, others: list[int]) -> str:
    suspect = divergence.suspect
    reference = divergence.reference
    if not others:
        if cause is TWO_THREADS:
            return f"use one group from two threads, in different orders{in_step(step_of(reference))}"
        aspect = "split sizes" if cause is SPLIT_SIZES else _ASPECTS.get(cause)
        what = f"the {aspect} in {name_op(suspect)}" if aspect else "which operation comes next"
        return f"disagree on {what}{in_step(step_of(reference))}; it is not known which side is wrong"
    if cause is UNEVEN_INPUTS and suspect.op.batch > reference.op.batch:
        have = "has" if len(divergence.culprits) == 1 else "have"
        return f"{have} more data than {name_ranks(others)}, which ran out after {_batches(reference)}"
    partners = {rank for each in divergence.splits for rank in (each.sender, each.receiver)}
    return cause.describe(suspect, reference, [rank for rank in others if rank in partners] or others)


def _arguments(cause: MismatchCause, divergence: Divergence) -> list[str]:
    """Who gave what, where the summary cannot say it all."""

    def given(rank: int) -> str:
        call = divergence.ops[rank].call
        return call.reduction if cause is REDUCE_OP else f"root {call.peer}"

    parts = group_by(divergence.ops, given)
    if len(parts) == 2 and len(divergence.culprits) < len(divergence.ops):
        return []
    return table((name_ranks(part), f"gave {given(part[0])}") for part in parts)


def _thread_of(issued: Issued) -> str:
    return "another thread" if issued.op.background else "the training thread"


def _batches(issued: Issued) -> str:
    return plural(issued.op.batch, "batch", "batches")


def _still_in(reference: Issued, others: list[int]) -> str:
    return f"{verb(others, 'is', 'are')}{in_step(step_of(reference)) or ' still in it'}"


def _cause_of(view: View, divergence: Divergence) -> MismatchCause:
    suspect = divergence.suspect
    reference = divergence.reference
    if suspect.op.background != reference.op.background and _is_shared_by_threads(view, suspect, reference):
        return TWO_THREADS
    if divergence.splits:
        return SPLIT_SIZES
    if divergence.shift is not None:
        return EXTRA_COLLECTIVE if divergence.shift.surplus.rank == suspect.rank else SKIPPED_COLLECTIVE
    if not _are_meant_to_match(view, suspect, reference):
        return cause_in_loop(view, suspect, reference) or _extra_or_skipped(view, suspect, reference)
    if suspect.op.dtype != reference.op.dtype:
        return DTYPE
    if suspect.call.peer != reference.call.peer and not suspect.call.is_transfer:
        return ROOT
    if suspect.op.elements != reference.op.elements:
        return SHAPE
    return REDUCE_OP if suspect.call.reduction != reference.call.reduction else UNKNOWN


def _is_shared_by_threads(view: View, *pair: Issued) -> bool:
    """A rank may well leave a group to another thread. The fault is to use it from its training thread too."""
    issued = next(each for each in pair if each.op.background)
    stream = view.stream(issued.rank, issued.call.channel).values()
    return any(not each.op.background and each.op.step >= issued.op.step - 2 for each in stream)


def _are_meant_to_match(view: View, suspect: Issued, reference: Issued) -> bool:
    """Two ends of a transfer, the same line, or two branches that are both new."""
    if {suspect.call.op, reference.call.op} == {"send", "recv"}:
        return True
    branches = suspect.call.op == reference.call.op and not view.is_routine(suspect) and not view.is_routine(reference)
    return (suspect.site == reference.site or branches) and suspect.op.step == reference.op.step


def cause_in_loop(view: View, suspect: Issued, reference: Issued) -> MismatchCause | None:
    """The causes that lie in the training loop, and hold whichever groups the two operations are in."""
    if _ran_out_first(suspect, reference) or _ran_out_first(reference, suspect):
        return UNEVEN_INPUTS
    if suspect.call.handling is None and _skipped_a_step(view, suspect, reference):
        return SKIPPED_STEP
    if guard_of(suspect, reference) or guard_of(reference, suspect):
        return None
    if _left_the_loop(view, suspect, reference):
        return LEFT_LOOP_EARLY
    drew_more = suspect.op.batch > reference.op.batch
    goes_on_alone = drew_more and view.is_routine(suspect) and not view.is_routine(reference)
    return UNEVEN_INPUTS if goes_on_alone and is_outside_loop(reference.call.frames, suspect.call.frames) else None


def _ran_out_first(own: Issued, other: Issued) -> bool:
    return own.op.epochs > other.op.epochs and own.op.batch < other.op.batch


def _skipped_a_step(view: View, suspect: Issued, reference: Issued) -> bool:
    def drew_more(own: Issued | None, other: Issued | None) -> bool:
        return bool(own and other and own.op.step == other.op.step and own.op.batch > other.op.batch)

    # An operation after the optimizer's step counts to the next step, so only like is compared with like.
    own = view.before(suspect)
    other = view.before(reference)
    if own and other and own.call.channel != other.call.channel:
        other = view.stream(reference.rank, own.call.channel).get(own.op.seq)
    if drew_more(own, other):
        return True
    # It drew another batch, though its peers have yet to finish the gradients of the last one.
    if reference.call.via in ("DDP", "FSDP") and drew_more(suspect, reference):
        return True
    has_swallowed = swallowed_error(view, suspect.rank, reference.rank) is not None
    return has_swallowed and suspect.op.step <= reference.op.step and view.is_routine(reference)


def _left_the_loop(view: View, suspect: Issued, reference: Issued) -> bool:
    if not view.is_routine(reference) or not is_outside_loop(suspect.call.frames, reference.call.frames):
        return False
    before = view.before(suspect)
    both_ended_an_epoch = before is not None and before.op.epochs < suspect.op.epochs == reference.op.epochs
    strayed = suspect.op.batch < reference.op.batch or not view.is_routine(suspect)
    return strayed and suspect.position <= reference.position and not both_ended_an_epoch


def _extra_or_skipped(view: View, suspect: Issued, reference: Issued) -> MismatchCause:
    ddp_gradients = reference.call.via == "DDP" and reference.call.op == "all_reduce"
    # Had the rank gone on to another forward pass with gradients unreduced, DDP would have raised.
    if ddp_gradients and suspect.op.step > reference.op.step and suspect.call.via != "DDP":
        return UNUSED_PARAMETERS
    return EXTRA_COLLECTIVE if _is_extra(view, suspect, reference) else SKIPPED_COLLECTIVE


def _is_extra(view: View, suspect: Issued, reference: Issued) -> bool:
    """The rank that is behind has an operation too many; the one that is ahead has left one out."""
    routine = view.is_routine(suspect)
    if guard_of(suspect, reference) and not routine:
        return True
    if suspect.position < reference.position:
        return True
    # Batches that were drawn for a new operation, such as an evaluation, do not put a rank ahead.
    if suspect.op.step > reference.op.step or (routine and suspect.op.batch > reference.op.batch):
        return False
    if routine != view.is_routine(reference):
        return not routine
    return not guard_of(reference, suspect) and _comes_first(view, suspect, reference)


def _comes_first(view: View, own: Issued, other: Issued) -> bool:
    """Whether `own` came before `other` in the last step, if both were seen there, or else does in the source."""
    before = view.before(own)
    if view.from_dumps and before and view.is_routine(own):
        return before.site == own.site  # without steps to go by: it has either repeated itself or jumped ahead
    order = [each.site for each in view.history(other.rank) if each.op.step == other.op.step - 1]
    if own.site in order and other.site in order:
        return order.index(own.site) < order.index(other.site)
    frames = zip(own_frames(own.call.frames)[::-1], own_frames(other.call.frames)[::-1], strict=False)
    return next((mine.line < theirs.line for mine, theirs in frames if mine != theirs), True)


def swallowed_error(view: View, rank: int, peer: int) -> Error | None:
    """An exception that left this rank's forward or backward pass, that it survived, and that its peer did not have."""
    own = view.detail(rank).failure
    theirs = view.detail(peer).failure
    ending = view.ranks[rank].ending
    if own is None or (ending and ending.error and own.message == ending.error.message):
        return None
    return own if theirs is None or theirs.step != own.step else None


RULE = Rule(KIND, _find)
