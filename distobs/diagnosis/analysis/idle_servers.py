"""Tells a server that is between requests, with its workers waiting for the next one, from a rank that hangs."""

from __future__ import annotations

import re
from enum import Enum, auto
from itertools import takewhile

from distobs.diagnosis.analysis.view import Issued, View
from distobs.diagnosis.analysis.wait_graph import WaitGraph
from distobs.diagnosis.wording import own_frames
from distobs.model.frames.origin import MACHINERY, library_path, origin
from distobs.model.snapshot import Frames, RankState

# Calls into the standard library that return when work arrives, as `FILE FUNCTION`.
_RECEIVING_FUNCTION = re.compile(
    r"(queue|multiprocessing/queues)\.py get"
    r"|multiprocessing/connection\.py (accept|poll|recv|recv_bytes|wait)"
    r"|socket\.py accept|selectors\.py select|socketserver\.py (handle_request|serve_forever)"
    r"|asyncio/\w+\.py (run|run_forever|run_until_complete)"
)
# Native ones, such as those of ZeroMQ and SimpleQueue, leave no frame and show only in the line's text.
_RECEIVING_LINE = re.compile(r"\.get\(\)|\.(accept|poll|recv\w*)\(|\b(input|select)\(|\bstdin\b")


class Idleness(Enum):
    NO = auto()
    POSSIBLE = auto()  # it stands where a server would idle, or waits as one would, but not both
    SHOWN = auto()


def idle_servers(view: View, graph: WaitGraph) -> dict[int, Idleness]:
    """For those of the awaited ranks that could be a server's, how idle each is."""
    candidates = {rank for rank in graph.roots() if rank in view.ranks and _is_outside_the_model(view, rank)}
    waiting = graph.waiting_for(candidates) if candidates else []
    if not waiting or any(may_train(view.ranks[rank]) or graph.is_victim(rank) for rank in waiting):
        return {}
    # Thousands of ranks may wait for the same ones at the same line, and one of them speaks for all.
    distinct = {(wait.blockers, wait.issued.site, wait.issued.call.peer): wait for wait in graph.waits.values()}
    awaited: dict[int, list[Issued]] = {}
    for wait in distinct.values():
        for rank in wait.blockers & candidates:
            awaited.setdefault(rank, []).append(wait.issued)
    return {rank: _idleness(view, rank, operations) for rank, operations in awaited.items()}


def _is_outside_the_model(view: View, rank: int) -> bool:
    state = view.ranks[rank]
    can_run = not (state.ending or state.stopped_for or view.is_gil_held(rank))
    return can_run and state.phase == "other" and not may_train(state)


def _idleness(view: View, rank: int, awaited: list[Issued]) -> Idleness:
    if not all(_recurs(view, issued) for issued in awaited):
        return Idleness.NO
    hands_out_work = all(_is_message_from(rank, issued) for issued in awaited)
    if hands_out_work and view.ranks[rank].between_calls:
        return Idleness.SHOWN
    between_requests = hands_out_work and not _is_inside_a_request(view, rank)
    receives = receives_work(view.stack(rank))
    if between_requests and receives and _can_be_fed(view, rank):
        return Idleness.SHOWN
    pauses = hands_out_work and view.is_asleep(rank)
    return Idleness.POSSIBLE if between_requests or pauses or (receives and _may_signal(awaited)) else Idleness.NO


def may_train(state: RankState) -> bool:
    has_optimizer = state.step_mode == "optimizer" or state.model is not None
    return has_optimizer or bool(state.phase_seconds.get("backward")) or "steps" in state.blind


def _recurs(view: View, issued: Issued) -> bool:
    """The script issues it again and again, unlike the operations of start-up."""
    return not issued.call.via and (view.is_routine(issued) or any(frame.loops for frame in issued.call.frames))


def _is_message_from(rank: int, issued: Issued) -> bool:
    return issued.call.op in ("broadcast", "scatter", "recv") and issued.call.peer == rank


def _may_signal(awaited: list[Issued]) -> bool:
    """Operations by which a rank can tell the others that there is work."""
    return all(issued.call.op in ("barrier", "broadcast", "scatter", "recv") for issued in awaited)


def _is_inside_a_request(view: View, rank: int) -> bool:
    """It stands further down in the source than its last operation, so its loop has not come round again."""
    history = [issued for issued in view.history(rank) if not issued.op.background]
    if not history:
        return False
    then = own_frames(history[-1].call.frames)[::-1]
    now = own_frames(view.stack(rank))[::-1]
    shares_a_loop = False
    for depth, (issued_at, stands_at) in enumerate(zip(then, now, strict=False)):
        if (issued_at.file, issued_at.function) != (stands_at.file, stands_at.function):
            return False
        shares_a_loop |= not set(issued_at.loops or ()).isdisjoint(stands_at.loops or ())
        if issued_at.line != stands_at.line:
            # Before the first request, the last operation is one of start-up, above the loop.
            has_entered_a_loop = not shares_a_loop and any(frame.loops for frame in now[depth:])
            return stands_at.line > issued_at.line and not has_entered_a_loop
    return False


def receives_work(stack: Frames) -> bool:
    """It waits for work, by its outermost call into the standard library: a download ends in the same inner ones."""
    inside = list(takewhile(lambda frame: origin(frame.file) == MACHINERY, stack))
    if inside:
        return bool(_RECEIVING_FUNCTION.fullmatch(f"{library_path(inside[-1].file)} {inside[-1].function}"))
    return bool(stack and _RECEIVING_LINE.search(stack[0].text))


def _can_be_fed(view: View, rank: int) -> bool:
    """False if it waits on a `queue.Queue`, and has no other thread to fill it."""
    in_queue = any(library_path(frame.file) == "queue.py" for frame in view.stack(rank)[:2])
    return not in_queue or bool(view.threads(rank, "other"))
