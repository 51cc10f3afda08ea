"""What a rank that is in `init_process_group` has been told by its script, and what by its launcher."""

from __future__ import annotations

import time

from distobs.agent.rank.rank import Rank
from distobs.host import launchers, procfs
from distobs.model.masking.secrets import mask_text
from distobs.model.snapshot import Joining
from distobs.protocol import layout

MAX_CLAIMANTS = 8
_CONNECTING_SECONDS = 2.0  # most ranks have joined by then, and their sockets are never looked at


def joining(rank: Rank) -> Joining | None:
    if rank.cells[layout.MEMBERSHIP] != layout.JOINING:
        return None
    environ = rank.process.environ  # as it was at the start, whatever the script has set since
    launched = launchers.launched_position(environ)
    store = rank.identity["store"]
    claimants = [rank, *(rival for rival in rank.rivals if not rival.gone and rival.identity["store"] == store)]
    return Joining(
        store=mask_text(store, rank.secrets)[:300],
        world_size=rank.identity["world_size"],
        connected=_is_connected(rank),
        launcher_store=launchers.store_address(environ)[:300] if launchers.launcher_hosts_store(environ) else "",
        launched=launched.world_size if launched else None,
        claimants=[(each.process.pid, _launched_as(each)) for each in claimants[:MAX_CLAIMANTS]],
    )


def _launched_as(rank: Rank) -> int | None:
    launched = launchers.launched_position(rank.process.environ)
    return launched.rank if launched else None


def _is_connected(rank: Rank) -> bool | None:
    """A master has a socket for each rank of the job, so the kernel's table is not read again once this is known."""
    store = rank.identity["store"]
    if rank.connected_store == store:
        return True
    port = store.rpartition(":")[2]
    is_tcp = not store.startswith("file:") and port.isascii() and port.isdigit() and len(port) <= 5
    if not is_tcp or rank.gone or time.monotonic() - rank.cells[layout.PROGRESS_AT] < _CONNECTING_SECONDS:
        return None
    connected = procfs.is_connected_to(rank.process.pid, int(port))
    if connected:
        rank.connected_store = store
    return connected
