"""From a snapshot to findings. Pure functions, which any thread may call: no I/O, no clock, no torch.

`analysis` works out the facts, `rules` turns them into findings, and `engine` says which rule is asked when.
"""

from __future__ import annotations

from msgspec.structs import replace

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.engine import ask_rules
from distobs.diagnosis.rules import kind_of
from distobs.diagnosis.workers.errors import with_errors_as_endings
from distobs.model.findings import CRITICAL, Diagnosis, Finding
from distobs.model.snapshot import Snapshot


def diagnose(snapshot: Snapshot) -> Diagnosis:
    state = job_state(snapshot)
    findings = list(snapshot.proven) if state == "cancelled" else ask_rules(View(with_errors_as_endings(snapshot)))
    findings.sort(key=lambda finding: (finding.severity != CRITICAL, kind_of(finding).order))
    unseen = [rank for rank in range(snapshot.world_size) if rank not in snapshot.ranks]
    if findings:
        status = findings[0].severity
    else:
        status = "unknown" if unseen or not snapshot.ranks or state == "failed" else "healthy"
    return Diagnosis(
        run_id=snapshot.run_id,
        world_size=snapshot.world_size,
        status=status,
        findings=with_hosts(snapshot, findings),
        state=state,
        attempt=snapshot.attempt,
        unseen_ranks=unseen,
    )


def with_hosts(snapshot: Snapshot, findings: list[Finding]) -> list[Finding]:
    """A host that is not known is left out, as that of a rank which never started. Earlier findings stay the same."""
    lost = {rank: node.host for node in snapshot.lost for rank in node.ranks} if findings else {}

    def hosts(finding: Finding) -> list[str]:
        known = (snapshot.ranks[rank].host if rank in snapshot.ranks else lost.get(rank) for rank in finding.ranks)
        return list(dict.fromkeys(filter(None, known)))

    return [each if each.hosts or each in snapshot.proven else replace(each, hosts=hosts(each)) for each in findings]


def job_state(snapshot: Snapshot) -> str:
    states = snapshot.ranks.values()
    if endings.is_cancelled(snapshot):
        return "cancelled"
    if any(endings.failed(state.ending) for state in states):
        return "failed"
    if states and not any(state.alive for state in states):
        return "finished"
    return "running" if any(state.steps or state.membership in ("joined", "left") for state in states) else "starting"
