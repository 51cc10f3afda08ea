"""The compile report and its page at sizes that no test job reaches."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distobs.probe.sources.compile import dynamo_messages
from distobs.probe.sources.compile import report as compile_report
from distobs.probe.sources.compile.phases import STAGES, Phase, nest
from distobs.probe.sources.compile.report import Compilation, FunctionPlace, ReportBuilder
from distobs.protocol import layout, slots
from distobs.web.pages.compile import summarise


@pytest.fixture
def report_of(monkeypatch):
    published = []
    monkeypatch.setattr(compile_report.recorder, "publish", lambda slot, document: published.append(document) or True)

    def make(compilations):
        report = ReportBuilder()
        report.publish()
        for each in compilations:
            report.add(each)
        return json.loads(json.dumps(published[-1]))

    return make


def compiled(name="f", guard=None, folder="/a"):
    kind, failed = ("recompile", {"condition": guard, "where": None}) if guard else ("first", None)
    return Compilation("0/0", kind, FunctionPlace(f"{folder}/model.py", 3, name), 0, 1.0, {"dynamo": 1.0}, guard=failed)


def test_thousands_of_ranks_make_a_few_groups(report_of):
    reports = {
        rank: report_of([compiled(folder=f"/node{rank // 8}"), compiled(guard=f"size {rank}", folder=f"/node{rank // 8}")])
        for rank in range(4096)
    }  # fmt: skip
    reports |= {rank: report_of([compiled(), *[compiled(guard="size")] * rank]) for rank in range(2, 22)}
    reports[99] = report_of([])
    (function,) = summarise(reports, {})["functions"]
    assert function["differing_ranks"] == [*range(2, 22), 99]
    assert [len(group["ranks"]) for group in function["groups"]] == [1, 1, 1, 1, 1, 4075]
    assert function["groups"][0]["ranks"] == [21]
    assert (function["ungrouped_ranks"], function["never_compiled_ranks"]) == ([*range(2, 17)], [99])


def test_a_full_report_keeps_the_costly_function_and_says_that_others_are_missing(report_of):
    full = report_of([*(compiled(f"f{n}") for n in range(1100)), *(compiled("f900", f"{n}é" * 60) for n in range(50))])
    assert len(json.dumps(full, separators=(",", ":"))) < slots.COMPILE_REPORT.size - layout.SLOT_HEADER.size
    assert (full["compilations"], full["whole"], full["functions"][0]["name"]) == (1150, False, "f900")
    data = summarise({0: full, 1: report_of([compiled("f1099")])}, {})
    assert (data["incomplete_ranks"], len(data["functions"])) == ([0], 100)
    (cut,) = [
        each for each in summarise({0: full | {"functions": []}, 1: full}, {})["functions"] if each["name"] == "f900"
    ]
    assert (cut["differing_ranks"], cut["unknown_ranks"]) == ([], [0])


def test_compilations_that_torch_did_not_report_are_not_called_none(report_of):
    (verdict,) = summarise({0: report_of([]) | {"unreported": 1}}, {})["verdict"]
    assert "log_compilation_metrics is off" in verdict


moments = st.floats(-0.5, 1.5)


@given(st.lists(st.builds(Phase, st.sampled_from([*STAGES, "minor"]), moments, moments), max_size=80))
def test_phases_nest_and_add_up_whatever_the_wall_clock_does(phases):
    fitted, stages = nest(phases, 1.0, "dynamo")
    assert sum(stages.values()) == pytest.approx(1.0)
    assert all(0 < phase.began < phase.ended < 1 for phase in fitted)
    assert not any(one.began <= other.began < one.ended < other.ended for one in fitted for other in fitted)


def test_a_secret_in_a_guard_is_masked():
    condition = dynamo_messages.guard("0/0: url == 'https://me:hunter2@host/'    # f(url)")["condition"]
    assert condition.startswith("url == ")
    assert "hunter2" not in condition
