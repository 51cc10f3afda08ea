"""On request, copies what the script keeps in prometheus_client's registry, so that a scrape needs no GIL."""

from __future__ import annotations

import sys
from time import monotonic

from distobs.probe.attachment import attachment
from distobs.probe.shm.recorder import recorder
from distobs.probe.user_metrics import MAX_SERIES
from distobs.protocol import slots

COPY_SECONDS = 1.0
# The library's default collectors repeat what the agent reads from outside.
_LEFT_OUT = ("process_", "python_gc_", "python_info", "distobs_")


class RegistryBridge:
    """Owns the registry slot. Only the heartbeat thread uses it."""

    def __init__(self) -> None:
        self._due = 0.0

    def copy(self) -> None:
        registry = getattr(sys.modules.get("prometheus_client"), "REGISTRY", None)
        if registry is None or monotonic() < self._due:
            return
        self._due = monotonic() + COPY_SECONDS
        families: list[slots.CopiedFamily] = []
        series_left = MAX_SERIES
        complete = True
        for family in registry.collect():
            if f"{family.name}_info".startswith(_LEFT_OUT):
                continue
            samples = [
                (s.name, s.labels, repr(float(s.value))) for s in family.samples if not s.name.endswith("_created")
            ]
            if len(samples) > series_left:
                complete = False
                continue
            series_left -= len(samples)
            families.append(slots.CopiedFamily(family.name, family.type, family.documentation[:500], samples))
        while not recorder.publish(slots.REGISTRY, families):
            families.pop()
            complete = False
        if not complete:
            message = f"prometheus_client's registry has over {MAX_SERIES} series or 128 KiB; some are left out."
            attachment.warn("registry", message)
