"""The pages, as the header and the overview list them."""

from __future__ import annotations

# Heading: (path, label, what it answers). The first heading's pages stand in the header, the others in its menu.
NAVIGATION: dict[str, list[tuple[str, str, str]]] = {
    "Find the cause": [
        ("stacks", "Stacks", "where each rank stands"),
        ("collectives", "Collectives", "where the ranks' operations part"),
        ("flame", "Flame graph", "a few seconds, sampled"),
        ("timeline", "Timeline", "the last steps, span by span"),
        ("compile", "Compile", "recompiles and graph breaks"),
    ],
    "Capture and control": [
        ("profile", "Profile", "torch.profiler traces"),
        ("dumper", "Dumper", "tensors of the running job"),
        ("knobs", "Knobs", "settings that change at run time"),
        ("metrics", "Metrics", "what Prometheus scrapes"),
    ],
    "torch's own sources": [
        ("pyspy_dump", "py-spy", "raw and native stacks"),
        ("fr_trace", "Flight recorder", "of gloo"),
        ("fr_trace_nccl", "NCCL", "its flight recorder"),
        ("torchcomms_fr_trace", "TorchComms", "its flight recorder"),
        ("fr_dump_file", "Dump to files", "each rank writes its flight recorder"),
        ("c10d_health_check", "c10d health", "of the back ends"),
        ("torchcomms_health_check", "Health", "of TorchComms"),
        ("wait_counters", "Wait counters", "time in torch's waits"),
        ("tcpstore", "TCPStore", "the store's keys"),
    ],
}
