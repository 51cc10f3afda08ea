"""What declaring a rule is enough for, and the lists elsewhere that must keep up with the declarations."""

import re
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from distobs.diagnosis import diagnose, rules
from distobs.diagnosis.rule import Category, Cause, Kind, Rule
from distobs.diagnosis.rules import all_kinds, kind_of
from distobs.diagnosis.rules.running import environment_mismatch
from distobs.diagnosis.rules.stopped import job_stalled, node_unreachable, rank_died
from distobs.model.findings import Finding
from distobs.model.snapshot import Ending, LostNode, RankState, Snapshot

ROOT = Path(__file__).parents[2]
RULE_FILES = sorted((ROOT / "distobs" / "diagnosis" / "rules").glob("*/[a-z]*.py"))


def job(*ranks, **fields):
    states = {rank: RankState(rank, steps=100, **own) for rank, own in enumerate(ranks)}
    return Snapshot("run", len(ranks), ranks=states, **fields)


def kinds_found(snapshot):
    return [finding.kind for finding in diagnose(snapshot).findings]


@pytest.fixture
def add_rule():
    """Declares a rule that blames the ranks whose loss is zero, and lists it."""
    listed = list(rules.RULES)

    def add(category, order, critical=False, **fields):
        kind = Kind("zero_loss", "the loss is zero", category, order)
        cause = Cause(kind, "leaked_labels", "Keep the labels out of the inputs.")

        def find(facts):
            ranks = [rank for rank, state in facts.view.ranks.items() if state.loss == "0"]
            return [cause.finding(critical=critical, ranks=ranks, summary="No loss.", evidence=[])] if ranks else []

        rules.RULES.append(Rule(kind, find, **fields))

    yield add
    rules.RULES[:] = listed


def test_a_declaration_and_a_list_entry_add_a_kind(add_rule):
    add_rule(Category.WRONG_RESULTS, order=130)
    (finding,) = diagnose(job({}, {"loss": "0"})).findings
    assert (finding.kind, finding.cause, finding.ranks) == ("zero_loss", "leaked_labels", [1])
    assert finding.advice == "Keep the labels out of the inputs."
    assert kind_of(finding).title == "the loss is zero"
    assert kinds_found(job({}, {})) == []


@pytest.mark.parametrize(
    ("order", "listed"), [(299, ["zero_loss", "environment_mismatch"]), (301, ["environment_mismatch", "zero_loss"])]
)
def test_a_new_kind_is_listed_at_its_order(add_rule, order, listed):
    add_rule(Category.NOTICE, order)
    assert kinds_found(job({"setup": {"torch": "2.12"}}, {"setup": {"torch": "2.13"}, "loss": "0"})) == listed


@pytest.mark.parametrize(
    ("explained_by", "found"),
    [
        ((), ["rank_died", "zero_loss"]),
        ((environment_mismatch.KIND, Category.TREND), ["rank_died", "zero_loss"]),
        ((rank_died.KIND,), ["rank_died"]),
        ((Category.STOPPED,), ["rank_died"]),
    ],
)
def test_a_new_rule_is_silent_after_what_explains_it(add_rule, explained_by, found):
    add_rule(Category.WRONG_RESULTS, order=130, explained_by=explained_by)
    assert kinds_found(job({"loss": "0"}, {"ending": Ending(code=3)})) == found


def test_a_new_rule_replaces_the_findings_that_it_explains(add_rule):
    add_rule(Category.WRONG_RESULTS, order=130, explained_by=(Category.STOPPED,), explains=(node_unreachable.SILENT,))
    lost = [LostNode("node-1", [1], silent_for=60)]
    assert kinds_found(job({"loss": "0"}, lost=lost)) == ["zero_loss"]
    assert kinds_found(job({}, lost=lost)) == ["node_unreachable"]


@pytest.mark.parametrize(
    ("order", "found"), [(9, ["zero_loss"]), (10, ["rank_died", "zero_loss"]), (11, ["rank_died"])]
)
def test_of_the_rules_for_a_stopped_job_the_first_with_proof_ends_the_search(add_rule, order, found):
    add_rule(Category.STOPPED, order, critical=True)
    assert kinds_found(job({"loss": "0"}, {"ending": Ending(code=3)})) == found


def test_a_cause_without_advice_is_refused_when_it_is_declared():
    kind = Kind("zero_loss", "the loss is zero", Category.NOTICE, order=1)
    with pytest.raises(ValueError, match="leaked_labels of zero_loss needs advice"):
        Cause(kind, "leaked_labels", " ")
    assert kind.causes == []


def test_a_kind_of_another_release_has_its_name_for_a_title():
    assert kind_of(Finding(kind="newer", severity="warning", ranks=[], summary="")).title == "newer"


@pytest.mark.parametrize("path", RULE_FILES, ids=lambda path: path.stem)
def test_a_rules_file_is_listed_and_makes_findings_only_through_declared_causes(path):
    module = import_module(f"distobs.diagnosis.rules.{path.parent.name}.{path.stem}")
    assert not hasattr(module, "RULE") or module.RULE in rules.RULES
    assert not re.search(r"\bFinding\(|\.(kind|cause) = ", path.read_text())


def test_no_two_kinds_share_a_name_or_an_order():
    kinds = {rule.kind for rule in rules.RULES}
    assert len(kinds) == len(all_kinds()) == len({kind.order for kind in kinds})


@pytest.mark.parametrize("name", all_kinds())
def test_the_manual_has_a_section_for_each_kind_that_names_its_causes(name):
    sections = (ROOT / "docs" / "findings.md").read_text().split("\n## ")
    (section,) = [each for each in sections if f"`{name}`" in each.partition("\n")[0]]
    assert [cause.name for cause in all_kinds()[name].causes if cause.name and f"`{cause.name}`" not in section] == []


def test_the_prometheus_rules_list_the_kinds_as_they_are_declared():
    def names(*categories):
        return {name for name, kind in all_kinds().items() if kind.category in categories}

    def listed(pattern, file="recording.yaml"):
        groups = yaml.safe_load((ROOT / "dashboards" / "rules" / file).read_text())["groups"]
        text = "\n".join(rule["expr"] for group in groups for rule in group["rules"])
        return set("|".join(re.findall(pattern, text)).split("|"))

    hangs = names(Category.STOPPED) - {rank_died.KIND.name, node_unreachable.KIND.name}
    assert listed(r'"fault", "hang", "kind", "([^"]+)"') == hangs
    assert listed(r'kind!~"([^"]+)"') == names(Category.TREND, Category.NOTICE)
    assert listed(r'max_over_time\(distobs_finding\{kind=~"([^"]+)"') == names(Category.TREND)
    assert listed(r'cause!~"([^"]+)"') == {cause.name for cause in job_stalled.KIND.causes} - {None}
    has_own_alert = all_kinds().keys() - hangs - names(Category.NOTICE)
    assert listed(r'distobs_fault:info\{fault="([^"]+)"', "alerts.yaml") == {"hang", *has_own_alert}
