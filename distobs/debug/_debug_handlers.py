"""Stand-ins for torch's built-in handlers. The agent serves their pages itself; listing one enables its dump."""

from __future__ import annotations

from distobs.debug._frontend import DebugHandler, NavLink, Route


class _BuiltIn(DebugHandler):
    _dump = ""

    def routes(self) -> list[Route]:
        return []

    def nav_links(self) -> list[NavLink]:
        return []

    def dump_filename(self) -> str:
        return self._dump or super().dump_filename()


class IndexHandler(_BuiltIn):
    pass


class StacksHandler(_BuiltIn):
    _dump = "stacks"


class PySpyHandler(_BuiltIn):
    _dump = "pyspy_dump"


class FlightRecorderHandler(_BuiltIn):
    _dump = "fr_trace"


class TorchCommsFlightRecorderHandler(_BuiltIn):
    _dump = "torchcomms_fr_trace"


class TorchCommsHealthCheckHandler(_BuiltIn):
    _dump = "torchcomms_health_check"


class C10dHealthCheckHandler(_BuiltIn):
    _dump = "c10d_health_check"


class ProfilerHandler(_BuiltIn):
    pass


class WaitCountersHandler(_BuiltIn):
    _dump = "wait_counters"


class TCPStoreHandler(_BuiltIn):
    _dump = "tcpstore"


_ALL = tuple(_BuiltIn.__subclasses__())
DUMP_NAMES = [kind._dump for kind in _ALL if kind._dump]


def default_handlers() -> list[DebugHandler]:
    return [kind() for kind in _ALL]


def is_built_in(handler: object) -> bool:
    """One of these or of torch's own, but no subclass that the script has made."""
    return type(handler).__module__ in (__name__, "torch.distributed.debug._debug_handlers")
