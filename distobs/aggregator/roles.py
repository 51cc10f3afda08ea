"""The part that a process plays for its job, and all that it does differently because of that."""

from __future__ import annotations

from distobs.aggregator.cluster.roster import Roster
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Snapshot
from distobs.model.text import plural


class Role:
    """The aggregator, in the agent of rank 0's node. The other roles say how they differ. None has any state."""

    sees_whole_job = True  # nodes report to it, so it judges the job, and exports the job's series and traces
    takes_changes = True  # of knobs, the dumper and captures
    has_node = True
    no_findings = "Nothing was found."

    def ranks(self, roster: Roster) -> list[int]:
        """Those that a request without `ranks` is about."""
        return list(range(roster.world_size))

    def is_ready(self, roster: Roster) -> bool:
        return bool(roster.members)

    def describe_ranks(self, snapshot: Snapshot) -> str:
        return plural(snapshot.world_size, "rank")

    def describe_end(self, how: str) -> str:
        return f"The job {how}"

    def bundle_suffix(self, node: str) -> str:
        return ""


class _StandaloneRole(Role):
    """`distobs serve`: an aggregator with no ranks of its own, which waits for jobs."""

    has_node = False

    def is_ready(self, roster: Roster) -> bool:
        return True


class _NodeRole(Role):
    """Any other agent. It knows only its own node, which it judges if it has lost the aggregator."""

    sees_whole_job = False
    takes_changes = False
    no_findings = "No verdict has come from the aggregator."

    def ranks(self, roster: Roster) -> list[int]:
        return sorted(rank for member in roster.members for rank in member.ranks)

    def describe_ranks(self, snapshot: Snapshot) -> str:
        return f"{name_ranks(snapshot.ranks)} of {snapshot.world_size}"

    def describe_end(self, how: str) -> str:
        return "This node's ranks ended"

    def bundle_suffix(self, node: str) -> str:
        """Several nodes may save their own views in one folder."""
        return f"-{node}"


AGGREGATOR = Role()
STANDALONE = _StandaloneRole()
NODE = _NodeRole()
