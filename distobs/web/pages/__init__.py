"""The pages of torch.distributed.debug, and our own. Each can be HTML, JSON or the text of a periodic dump."""

from __future__ import annotations

from functools import partial

from distobs.web.pages import collectives, compile, flame, profile, stacks
from distobs.web.pages.page import Page
from distobs.web.pages.torch_sources import flight_recorder, handlers, health, store

_ACTIVE = flight_recorder.ONLY_ACTIVE

PAGES: dict[str, Page] = {
    "stacks": Page("Stacks", stacks.stacks, ("raw",), most_ranks=None),
    "collectives": Page("Collectives", collectives.collectives, most_ranks=None),
    "flame": Page("Flame graph", flame.flame, ("duration", "focus", "full"), most_ranks=None),
    "pyspy_dump": Page("py-spy", handlers.pyspy, ("native", "subprocesses", "nonblocking")),
    "fr_trace": Page("Flight recorder", flight_recorder.backend_tables, ("backend",)),
    "fr_trace_json": Page("Flight recorder, raw", flight_recorder.backend_documents, ("backend",)),
    "fr_dump_file": Page("Flight recorder, written to files", flight_recorder.dump_file, ("backend",), most_ranks=None),
    "fr_trace_nccl": Page("NCCL flight recorder", partial(flight_recorder.tables, "dump_nccl_trace_json", _ACTIVE)),
    "fr_trace_nccl_json": Page(
        "NCCL flight recorder, raw", partial(handlers.documents, "dump_nccl_trace_json", _ACTIVE)
    ),
    "torchcomms_fr_trace": Page(
        "TorchComms flight recorder", partial(flight_recorder.tables, "torchcomms_fr_trace_json", _ACTIVE)
    ),
    "torchcomms_fr_trace_json": Page(
        "TorchComms flight recorder, raw", partial(handlers.documents, "torchcomms_fr_trace_json", _ACTIVE)
    ),
    "torchcomms_health_check": Page("TorchComms health", health.torchcomms, may_dump=True),
    "c10d_health_check": Page("c10d health", health.c10d, may_dump=True),
    "profile": Page("Profile", profile.profile, ("duration",), most_ranks=profile.MAX_RANKS),
    "compile": Page("Compile", compile.compilations, most_ranks=None),
    "wait_counters": Page("Wait counters", handlers.wait_counters),
    "tcpstore": Page("TCPStore", store.store, most_ranks=1),
}
