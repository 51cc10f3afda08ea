"""What one rank's end says: whether it failed, and whether of its own accord."""

from __future__ import annotations

import re

from distobs.diagnosis.analysis.device_errors import is_own_trouble, texts_of
from distobs.model.snapshot import Ending, Error, Snapshot

ASKED_TO_END = {"SIGTERM": 143, "SIGINT": 130, "SIGHUP": 129, "SIGQUIT": 131}
_PEER_TROUBLE = re.compile(
    r"^Dist(Backend|Network|Store)?Error\b"
    r"|^\w*(Runtime|Timeout)Error\b.*(gloo/transport|Gloo connect|NCCL "
    r"(error|communicator)|Connection (closed|reset) by"
    r"|monitoredBarrier|[Ss]ocket [Tt]imeout|wait timeout after|Timed out waiting|Operation timed out)",
    re.S,
)
TOGETHER_SECONDS = 2.0  # a framework ends the workers of a job one after the other, within this time
AT_ONCE_SECONDS = 0.5  # too soon for a driver to have heard of one's end, and to have ended the others
TIMEOUT_WORDS = re.compile(r"timed? ?out|monitoredBarrier", re.I)


def from_peer(error: Error | None) -> bool:
    """The back end reported that another rank went away or never came."""
    texts = texts_of(error)
    return any(map(_PEER_TROUBLE.search, texts)) and not any(map(is_own_trouble, texts))


def timed_out(error: Error | None) -> bool:
    if error is None or not from_peer(error):
        return False
    return bool(TIMEOUT_WORDS.search(" ".join((error.message, *error.causes))))


def interrupted(error: Error | None) -> bool:
    return error is not None and error.type in ("KeyboardInterrupt", "SignalException", "SIGTERMException")


def was_asked_to_end(ending: Ending) -> bool:
    if ending.mid_call and ending.signal != "SIGKILL":  # as by `ray.kill`, or when its driver has ended
        return True
    return interrupted(ending.error) or ending.signal in ASKED_TO_END or ending.code in ASKED_TO_END.values()


def failed(ending: Ending | None) -> bool:
    if ending is None or ending.detached:
        return False
    return ending.mid_call or (ending.code != 0 and (ending.gone or ending.error is not None))


def is_own_failure(ending: Ending | None) -> bool:
    """It was neither asked to end, nor let down by a peer."""
    return ending is not None and failed(ending) and not was_asked_to_end(ending) and not from_peer(ending.error)


def has_ended_a_call(snapshot: Snapshot) -> bool:
    """Whether some worker has been ended in the middle of one."""
    return any(state.ending and state.ending.mid_call for state in snapshot.ranks.values())


def is_cancelled(snapshot: Snapshot) -> bool:
    """Whether the job was asked to end. Ctrl-C and preemption reach all of a node's ranks; a `kill` of one does not."""
    if snapshot.cancelled:
        return True
    endings = [state.ending for state in snapshot.ranks.values() if state.ending and failed(state.ending)]
    own = [ending for ending in endings if not from_peer(ending.error)]
    if not own or not all(was_asked_to_end(ending) or ending.signal == "SIGKILL" for ending in own):
        return False
    first = max(endings, key=lambda ending: ending.age)
    if first.mid_call:
        return was_asked_to_end(first) and len(own) == len(endings) and _were_dismissed_together(snapshot, first)
    return was_asked_to_end(first) and (interrupted(first.error) or not any(ending.alone for ending in endings))


def _were_dismissed_together(snapshot: Snapshot, first: Ending) -> bool:
    """At about one time, and those in a call in one way. Else the others' end has followed from the first one's."""
    ends = [state.ending for state in snapshot.ranks.values()]
    if any(each and each.mid_call and not _is_alike(each, first) for each in ends):
        return False
    return all(each and each.gone and first.age - each.age <= TOGETHER_SECONDS for each in ends)


def _is_alike(ending: Ending, first: Ending) -> bool:
    """Ray both signals a worker and tells it to exit. One that is in Python code may see the signal first."""
    at_once = ending.dismissed_by == first.dismissed_by and first.age - ending.age <= AT_ONCE_SECONDS
    return at_once or ending.signal == first.signal
