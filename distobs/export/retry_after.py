"""HTTP's Retry-After header, which collectors and webhooks both send."""

from __future__ import annotations

import contextlib
import time
from email.utils import mktime_tz, parsedate_tz


def retry_after(header: str) -> float:
    """The seconds that it asks for, as a count or as a date. 0 if it asks for none."""
    seconds = 0.0
    try:
        seconds = float(header)
    except ValueError:
        with contextlib.suppress(ValueError, OverflowError):
            if date := parsedate_tz(header):
                seconds = mktime_tz(date) - time.time()
    return seconds if seconds > 0 else 0.0
