"""Findings over time: said once, cleared once, and no second counted twice."""

from types import SimpleNamespace

import pytest

from distobs.aggregator.watch import episodes
from distobs.model.findings import Finding


@pytest.fixture
def look(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(episodes, "time", clock)
    known = episodes.Episodes()

    def at(now, *findings):
        clock.now = now
        current = known.held(list(findings)) + list(findings)
        passed, news = known.clear(current), known.note(current)
        return [each.finding.kind for each in passed], [each.finding.severity for each in news]

    at.lost = known.lost_seconds
    return at


def finding(kind, cause, seconds, severity="warning", share=1.0):
    return Finding(kind=kind, cause=cause, severity=severity, ranks=[1], summary="", seconds=seconds, lost_share=share)


def test_a_hang_is_news_when_it_appears_and_turns_critical_and_costs_its_whole_length(look):
    assert look(103, finding("rank_stuck", "io", 3)) == ([], ["warning"])
    assert look(110, finding("rank_stuck", "io", 10)) == ([], [])
    assert look(120, finding("rank_stuck", "io", 20, "critical")) == ([], ["critical"])
    assert look(121) == (["rank_stuck"], [])
    assert look(203, finding("rank_stuck", "io", 3)) == ([], ["warning"])
    assert look.lost == {"io": 23}


def test_a_hang_that_is_explained_better_has_not_cleared(look):
    look(103, finding("rank_stuck", "io", 3))
    assert look(105, finding("deadlock", "send_recv", 5, "critical")) == ([], ["critical"])
    assert look.lost == {"io": 3, "send_recv": 2}


def test_a_straggler_costs_its_share_and_does_not_flap(look):
    look(112, finding("straggler", "gc", 12, share=0.5))
    assert look.lost == {"gc": 6}
    assert look(114) == look(116, finding("straggler", "gc", 12, share=0.5)) == ([], [])
    assert look(127) == (["straggler"], [])
