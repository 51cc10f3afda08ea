"""rank_died, as a last resort: the only ranks known to have failed were ended by the back end or the launcher."""

from __future__ import annotations

from distobs.diagnosis.analysis import endings
from distobs.diagnosis.rule import Cause, Facts, Rule
from distobs.diagnosis.rules.stopped import job_stalled
from distobs.diagnosis.rules.stopped.rank_died import KIND, death, earliest_first, ending_of
from distobs.model.findings import Finding

WATCHDOG = Cause(KIND, "watchdog", "No rank was seen to cause this. Check the network, and the nodes that are missing.")
LOST_PEER = Cause(KIND, "exception", WATCHDOG.advice)
# The end of the rank that began it may reach us later than those of its victims.
VICTIMS_ALONE_SECONDS = 3.0


def _find(facts: Facts) -> list[Finding]:
    victims = [state for state in earliest_first(facts.view.failed) if facts.graph.is_victim(state.rank)]
    dead = victims or facts.view.failed
    if not dead or (facts.view.living and ending_of(dead[0]).age < VICTIMS_ALONE_SECONDS):
        return []
    if not victims:
        return [death(facts.view, dead)]
    error = ending_of(victims[0]).error
    return [death(facts.view, victims, WATCHDOG if error is None or endings.timed_out(error) else LOST_PEER)]


RULE = Rule(KIND, _find, order=80, explained_by=(job_stalled.KIND,))
