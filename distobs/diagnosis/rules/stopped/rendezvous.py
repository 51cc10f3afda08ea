"""job_stalled: every rank is in `init_process_group`, and they cannot meet there."""

from __future__ import annotations

from distobs.diagnosis.analysis.view import View, group_by
from distobs.diagnosis.rule import Cause, Facts, Rule
from distobs.diagnosis.rules.stopped.job_stalled import KIND
from distobs.diagnosis.wording import at, table, verb, where
from distobs.model.findings import Finding
from distobs.model.ranks import name_ranks
from distobs.model.snapshot import Joining

DIFFERENT_STORES = Cause(
    KIND, "rendezvous", "Give every rank the same MASTER_ADDR and MASTER_PORT: choose the port once, before they start."
)
NO_STORE = Cause(
    KIND, "rendezvous", "Check that MASTER_ADDR is rank 0's host, and that no firewall closes MASTER_PORT there."
)
NOT_THE_LAUNCHERS = Cause(
    KIND, "rendezvous", "Under torchrun no rank hosts a store: leave its MASTER_ADDR and MASTER_PORT as they are."
)
DIFFERENT_SECONDS = 3.0
UNCONNECTED_SECONDS = 6.0  # a client pauses between its tries, and a name may be slow to resolve


def _find(facts: Facts) -> list[Finding]:
    view = facts.view
    told = {state.rank: state.joining for state in view.living if state.joining and state.joining.store}
    if not told or len(told) < len(view.ranks) or view.snapshot.partial:
        return []
    everyone = sorted(told)
    waited = min(view.ranks[rank].idle for rank in everyone)
    unconnected = [rank for rank in everyone if told[rank].connected is False]
    # One host has many names, so only ports and files are compared.
    differ = len({each.store.rpartition(":")[2] for each in told.values()}) > 1
    ignored = next((each.launcher_store for each in told.values() if _ignores_its_launcher(each)), "")
    # Without rank 0 there is no store yet, and a rank that has not arrived is another rule's.
    is_whole = len(told) >= view.snapshot.world_size
    if differ and (is_whole or ignored):
        cause = DIFFERENT_STORES
        what = (
            "the ranks wait for stores on different ports" if _are_tcp(told) else "the ranks wait for different stores"
        )
    elif unconnected and (is_whole or ignored or 0 in unconnected):
        cause = NO_STORE
        what = f"{verb(unconnected, 'has', 'have')} no connection to the store at {told[unconnected[0]].store}"
    else:
        return []
    least = DIFFERENT_SECONDS if differ or ignored else UNCONNECTED_SECONDS
    if waited < view.patience(least):
        return []
    evidence = table(_rows(view, told))
    if ignored:
        cause = NOT_THE_LAUNCHERS
        evidence.append(f"torchrun hosts the job's store at {ignored}; the script has chosen another address.")
    return [
        cause.finding(
            critical=waited >= view.thresholds.hang_after,
            ranks=everyone,
            summary=f"The job cannot start: {what}.",
            evidence=evidence,
            where=where((everyone[0], view.stack(everyone[0]))),
            lost_share=1.0,
            seconds=waited,
        )
    ]


def _ignores_its_launcher(joining: Joining) -> bool:
    return joining.connected is False and joining.launcher_store not in ("", joining.store)


def _are_tcp(told: dict[int, Joining]) -> bool:
    return not any(each.store.startswith("file:") for each in told.values())


def _rows(view: View, told: dict[int, Joining]) -> list[tuple[str, str, str]]:
    def store(rank: int) -> str:
        return told[rank].store + (", not connected" if told[rank].connected is False else "")

    return [
        (name_ranks(part), store(part[0]), at(view.stack(part[0]))) for part in sorted(group_by(told, store), key=len)
    ]


RULE = Rule(KIND, _find, order=12)
