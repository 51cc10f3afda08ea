"""How a rank has ended, from what it wrote, its crash report and its exit status."""

from __future__ import annotations

import os
import signal
import time
from typing import TYPE_CHECKING

from distobs.agent import stacks
from distobs.model.snapshot import Ending
from distobs.protocol import layout

if TYPE_CHECKING:
    from distobs.agent.rank.rank import Rank

_A_MOMENT = 0.5


def announced(rank: Rank, for_good: bool) -> Ending | None:
    said = rank.file.slot("ending")
    if not said:
        return None
    if not said.get("orderly") and not said.get("detached") and said["at"] < rank.cells[layout.PROGRESS_AT]:
        return None  # it carried on afterwards
    if not for_good and "code" in said and not said.get("orderly"):
        return None  # a call to exit can be caught
    return Ending(
        gone=False,
        code=said.get("code"),
        error=rank.error(said.get("error")),
        exit_frames=rank.frames(said.get("exit_frames")),
        called_exit=said.get("called_exit", False),
        orderly=said.get("orderly", False),
        detached=said.get("detached", False),
        age=time.monotonic() - said["at"],
    )


def at_death(rank: Rank, status: int | None, alone: bool, out_of_memory: bool) -> Ending:
    ending = announced(rank, for_good=True) or Ending()
    ending.gone, ending.alone = True, alone
    if not ending.detached:
        add_status(ending, status)
        ending.out_of_memory = out_of_memory and ending.signal in ("SIGKILL", None) and ending.code is None
        crash_signal, crash_frames = stacks.crash(rank)
        ending.exit_frames = crash_frames or ending.exit_frames
        if crash_signal and status is None:
            ending.code, ending.signal = None, crash_signal
    return ending


def date_unseen(found_dead: list[Rank]) -> None:
    """The order in which ranks were found dead says nothing. Those that left no trace follow the first that did."""
    traced, silent = [], []
    for rank in found_dead:
        if said := announced(rank, for_good=True):
            traced += [time.monotonic() - said.age] if said.error or said.code else []
        elif stacks.crash(rank)[0]:
            rank.date_death(rank.last_sign_at)
            traced.append(rank.last_sign_at)
        else:
            silent.append(rank)
    for rank in silent if traced else ():
        rank.date_death(min(min(traced) + _A_MOMENT, time.monotonic()))


def add_status(ending: Ending, status: int | None) -> None:
    if status is not None and os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        ending.code, ending.signal = None, signal.Signals(number).name if number < signal.SIGRTMIN else str(number)
    elif status is not None:
        ending.code = os.WEXITSTATUS(status)
    elif ending.code is None and ending.error is not None:
        ending.code = 1
    elif ending.code is None and ending.orderly:
        ending.code = 0
