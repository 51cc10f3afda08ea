"""The agent's own log. It goes nowhere until `service.output.log_file` gives it a file."""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger("distobs.agent")
log.addHandler(logging.NullHandler())  # or Python would print warnings to the job's stderr
log.propagate = False


@contextlib.contextmanager
def tolerating(what: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Like `contextlib.suppress`, but the log gets the exception. `what` says what has gone wrong."""
    try:
        yield
    except kinds as error:
        log.info(what, exc_info=error)


def hint(path: str | None) -> str:
    """For the end of an internal error's message. `path` is the log's."""
    return f"The traceback is in {path}." if path else "For a traceback to report, set DISTOBS_LOG to a file."
