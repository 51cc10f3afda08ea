"""Tells a rank that is at work outside its steps, as when it evaluates or saves, from one that is stuck."""

from __future__ import annotations

import re
from collections.abc import Sequence

from distobs.diagnosis.analysis.unseen_waits import SPINNING_SHARE
from distobs.diagnosis.analysis.view import Issued, View

CHECKPOINTING = re.compile(r"/torch/(serialization\.py|distributed/checkpoint/)|/safetensors/")
WRITING_BYTES = 8 << 10  # a second; more than a loop that logs while it polls
SAVED_BYTES = 4000  # more than a traceback
SAVING_SECONDS = 20.0  # one write, fsync or upload shows no progress until it returns
NEAR_TIMEOUT = 2 / 3
_PREFETCHED_BATCHES = 3


def is_writing(view: View, rank: int) -> bool:
    """Bytes go out, or are being prepared in checkpointing code. A write that hangs is neither."""
    state = view.ranks[rank]
    if state.ending or state.stopped_for or state.phase != "other":
        return False
    if state.writing and state.writing.thread >= WRITING_BYTES:
        return True
    stacks = view.detail(rank).stacks
    if stacks is None or not _is_in_checkpointing_code(view, rank):
        return False
    # A rank that waits for its GPU spins too.
    prepares = (stacks.cpu or 0) >= SPINNING_SHARE and not state.gpu_has_work and not state.waiting
    return prepares or (
        state.writing is not None and (state.writing.thread > 0 or state.writing.process >= WRITING_BYTES)
    )


def may_be_saving(view: View, rank: int) -> bool:
    """It is in checkpointing code, or has written a file since its last step."""
    state = view.ranks[rank]
    if state.writing is None or state.phase != "other":  # a bundle from before writes were measured keeps its verdict
        return False
    return state.writing.since_step >= SAVED_BYTES or _is_in_checkpointing_code(view, rank)


def _is_in_checkpointing_code(view: View, rank: int) -> bool:
    return any(CHECKPOINTING.search(frame.file) for frame in view.stack(rank))


def runs_its_model(view: View, rank: int, awaited: Sequence[Issued]) -> bool:
    """It keeps making forward passes, and not on training batches that it drops while its peers wait in their step."""
    state = view.ranks[rank]
    if state.ending or state.stopped_for or state.forward_age is None:
        return False
    drops_batches = any(
        view.is_routine(each) and state.steps <= each.op.step and state.batch > each.op.batch + _PREFETCHED_BATCHES
        for each in awaited[:1]
    )
    return not drops_batches and state.forward_age < view.stall_seconds(view.pace_of(rank))


def timeout_of(view: View, awaited: Sequence[Issued]) -> float | None:
    """After how long the back end gives up on the first of these operations."""
    channels = ((each.rank, view.channel(each)) for each in awaited)
    groups = (view.ranks[rank].groups.get(channel.group) for rank, channel in channels if channel)
    return min((group.timeout for group in groups if group and group.timeout), default=None)
