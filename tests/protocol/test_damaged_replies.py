"""A real job's answers to the aggregator, damaged field by field. One node's bad answer costs only its own ranks."""

import asyncio
import json

import msgspec
import pytest
from fuzz import replies, trees

from distobs.protocol import control

FLAME, SPANS = "/flame?duration=1&focus=0", "/timeline?format=otlp"


@pytest.fixture(scope="module")
def seeds():
    return {trees.decode(seed)["asker"]: seed for seed in replies.seeds()}


def page(tree, asker):
    case = msgspec.msgpack.decode(trees.encode(tree), type=replies.Case)
    response = asyncio.run(replies.ask(replies.job_of(case), asker))
    assert response.status == 200
    return response


@pytest.mark.parametrize("asker", ["/compile", "/knobs", "/dumper", FLAME, SPANS])
def test_a_page_is_served_whatever_a_field_holds(seeds, asker):
    for place in range(len(trees.fields(trees.decode(seeds[asker])["results"][1]))):
        for damage in ("left out", None, [], -1):
            tree = trees.decode(seeds[asker])
            node, key = trees.fields(tree["results"][1])[place][0]
            if damage == "left out":
                del node[key]
            else:
                node[key] = damage
            page(tree, asker)


@pytest.mark.parametrize(
    ("asker", "slot", "field"),
    [("/compile", "compile_report", "functions"), ("/knobs", "knobs", "rows"), ("/dumper", "dumper", "captures")],
)
def test_the_rank_whose_report_cannot_be_read_is_named(seeds, asker, slot, field):
    tree = trees.decode(seeds[asker])
    assert json.loads(page(tree, f"{asker}?format=json").body)["failed"] == []
    del tree["results"][1][f"slot {slot}"][1][field][0][0 if slot == "knobs" else "name"]
    (failed,) = json.loads(page(tree, f"{asker}?format=json").body)["failed"]
    assert (failed["rank"], failed["reason"]) == (1, "error")
    assert "cannot be read" in failed["message"] and f"$.{field}[0]" in failed["message"]


def test_a_node_cannot_answer_for_anothers_rank(seeds):
    tree = trees.decode(seeds["/knobs"])
    tree["results"][1]["slot knobs"] = tree["results"][0]["slot knobs"]
    (failed,) = json.loads(page(tree, "/knobs?format=json").body)["failed"]
    assert (failed["rank"], "not asked" in failed["message"]) == (1, True)


def test_a_change_is_called_off_if_a_ranks_position_cannot_be_read(seeds):
    tree = trees.decode(seeds["change"])
    tree["results"][1]["control"][1]["body"] = b'{"steps": 3}'
    job = replies.job_of(msgspec.msgpack.decode(trees.encode(tree), type=replies.Case))

    async def propose():
        return await job.coordinator.propose(control.KNOB, {}, "a change", now=True)

    change = asyncio.run(propose())
    assert (change.state, change.ranks, "cannot be read" in change.message) == ("called_off", [1], True)
