"""A Python kernel on one of torch's operators, which looks at the arguments and passes them on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import starmap
from threading import get_ident
from typing import Any

import torch

from distobs.probe.hooks import interrupts
from distobs.probe.hooks.patching import opaque
from distobs.probe.sources.base import Source
from distobs.probe.sources.collectives.waits import Issued, waits
from distobs.probe.sources.steps.clock import clock
from distobs.protocol.layout import WAIT

# The operation, whether the call waits for it, and whatever `take_back` needs. A bare tuple: the hot path.
Noted = tuple[Issued, bool, Any]


def make_kernel(
    source: Source,
    operator: Any,
    note: Callable[[tuple[Any, ...]], Noted | None],
    take_back: Callable[[Noted, Exception], None] | None = None,
) -> Callable[..., Any]:
    """`note` runs before the operator, and `take_back` if that raises.

    DDP calls operators from C++ in the middle of backward. A handler's exception there would leave it with half of
    its buckets reduced, so the operator always runs, and the exception is raised once C++ has returned.
    """
    redispatch = operator._handle.redispatch_boxed
    latest = waits.latest
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    @opaque
    @interrupts.sheltered
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            noted = None
            interruption = None
            waiting = False
            left = clock.phase
            earlier = latest.issued
            # Python looks for signals after a call, but not after a step of an iterator.
            issue = starmap(partial(redispatch, **kwargs) if kwargs else redispatch, [(keys & below, *args)])
            if source.on:
                noted = note(args)
            if noted is not None and noted[1] and left != WAIT and get_ident() == clock.thread:
                waiting = True
                waits.begin(noted[0])
        except BaseException as error:
            interruption = error
        if interruption is not None:
            issue = starmap(partial(redispatch, **kwargs), [(keys & below, *args)])
            try:
                if not interrupts.is_interruption(interruption):
                    source.fail(interruption)
                    interruption = None
                elif source.on and latest.issued is earlier:  # it was not counted, and the peers' will be
                    noted = note(args)
            except BaseException as error:
                interruption = error if interrupts.is_interruption(error) else interruption
        try:
            (result,) = issue
        except Exception as error:
            if noted is not None and take_back is not None:
                take_back(noted, error)
            raise
        finally:
            try:
                if waiting:
                    waits.end(left)
            except BaseException as error:
                interruption = error
                waits.end(left)
            if interruption is not None:
                interrupts.postpone(interruption)
                interruption = None  # its traceback holds this frame
        return result

    return kernel
