"""The one list of the probe's sources. It imports none of them, so the settings and the agent can read it too."""

from typing import NamedTuple


class ListedSource(NamedTuple):
    """What must be known of a source before its module is imported. Its class declares the rest."""

    name: str
    module: str  # below distobs.probe.sources
    imports_torch: bool = True
    while_dormant: bool = False  # on before the process is known to be a rank; only for a source that merely watches
    optional: bool = True  # DISTOBS_DISABLE can name it, and it has a `source_up` series


# They are turned on in this order, those without torch first.
SOURCES = (
    ListedSource("groups", "groups", while_dormant=True, optional=False),
    ListedSource("steps", "steps.source", while_dormant=True),
    ListedSource("collectives", "collectives.source"),
    ListedSource("gc", "gc_pauses", imports_torch=False),
    ListedSource("numerics", "numerics", while_dormant=True),
    ListedSource("updates", "learning.updates"),
    ListedSource("batches", "learning.batches"),
    ListedSource("gradients", "learning.gradients", while_dormant=True),
    ListedSource("work", "work.source", while_dormant=True),
    ListedSource("compile", "compile.source", while_dormant=True),
    ListedSource("cuda", "cuda.source", while_dormant=True),
    ListedSource("exits", "exits", imports_torch=False),
    ListedSource("workers", "workers.source"),
    ListedSource("handlers", "handlers.source"),
    ListedSource("knobs", "justknobs", while_dormant=True),
    ListedSource("checkpoints", "accounting.checkpoints", while_dormant=True),
    ListedSource("lines", "accounting.lines", imports_torch=False),
    ListedSource("overhead", "overhead"),
)
OPTIONAL_SOURCES = tuple(source.name for source in SOURCES if source.optional)
