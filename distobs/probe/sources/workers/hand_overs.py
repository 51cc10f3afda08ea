"""The places at which a worker hands over a call's result or exception.

Python has no cheap way to hear that a function has ended. But a worker that outlives a call must tell somebody how it
went, and does so from its `except` block, through one of a few functions.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from distobs.probe.hooks.patching import wrap
from distobs.probe.hooks.stand_ins import listen

# Module, class and method. `format_exc`, `print_exc` and `logging.exception` all make a TracebackException.
_OF_ERRORS = (("traceback", "TracebackException", "__init__"), ("concurrent.futures._base", "Future", "set_exception"))
# These are called before the driver can know that the call has ended, and so before it can end the worker.
_OF_RESULTS = (
    ("concurrent.futures._base", "Future", "set_result"),
    ("multiprocessing.connection", "Connection", "_send_bytes"),  # a pool has bound the public methods long before
    ("multiprocessing.queues", "Queue", "put"),
    ("ray._private.worker", "Worker", "record_task_log_end"),
)
_OF_STARTS = (("ray._private.worker", "Worker", "record_task_log_start"),)


def install(on_start: Callable[[], None], on_result: Callable[[], None], on_error: Callable[[], None]) -> None:
    """Only in modules that are loaded: a worker has imported those that its dispatcher uses."""
    for places, listener in ((_OF_STARTS, on_start), (_OF_RESULTS, on_result), (_OF_ERRORS, on_error)):
        for module, class_name, method in places:
            owner = vars(sys.modules[module]).get(class_name) if module in sys.modules else None
            if owner is not None and method in vars(owner):
                _call_first(listener, owner, method)
    listen(lambda caller, arguments: on_error(), (threading, "excepthook"), (threading, "__excepthook__"))


def _call_first(listener: Callable[[], None], owner: type, method: str) -> None:
    tracing = torch.compiler.is_dynamo_compiling

    def listening(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not tracing():
                listener()
            return original(*args, **kwargs)

        return call

    wrap(owner, method, listening)
