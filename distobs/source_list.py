"""The one list of the probe's sources. It imports none of them, so the settings and the agent can read it too."""

from typing import NamedTuple


class ListedSource(NamedTuple):
    """What must be known of a source before its module is imported. Its class declares the rest."""

    name: str
    module: str  # below distobs.probe.sources
    imports_torch: bool = True
    optional: bool = True  # DISTOBS_DISABLE can name it, and it has a `source_up` series


# They are turned on in this order, those without torch first.
SOURCES = (
    ListedSource("groups", "groups", optional=False),
    ListedSource("steps", "steps.source"),
    ListedSource("collectives", "collectives.source"),
    ListedSource("gc", "gc_pauses", imports_torch=False),
    ListedSource("numerics", "numerics"),
    ListedSource("compile", "compile.source"),
    ListedSource("cuda", "cuda"),
    ListedSource("exits", "exits", imports_torch=False),
    ListedSource("handlers", "handlers.source"),
    ListedSource("knobs", "justknobs"),
    ListedSource("overhead", "overhead"),
)
OPTIONAL_SOURCES = tuple(source.name for source in SOURCES if source.optional)
