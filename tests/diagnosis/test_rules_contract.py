"""The arguments that ranks must agree on, on simulated ranks."""

import pytest
from msgspec.structs import replace

from distobs.diagnosis import diagnose
from distobs.diagnosis.triage.suspicion import suspicion
from distobs.model.channel_names import BALANCE_MODULUS
from distobs.model.snapshot import Ending, Frame, Mark, Splits
from support.histories import STEPS, Instruction, Program, snapshot

LAST = 6  # the number of the operation that every rank has just issued


def issuing(op, size=3):
    code = [Instruction(op, "0", 10, step) for step in range(STEPS)]
    ranks = range(size)
    return snapshot(
        Program({"0": list(ranks)}, dict.fromkeys(ranks, code), False, dict.fromkeys(ranks, 0)),
        rounds=LAST - 1,
        idle=2.0,
    )


def change(result, rank, only_last=True, background=False, **fields):
    detail = result.details[rank]
    number = len(detail.calls) + 1
    detail.calls[number] = replace(detail.calls[detail.ops[-1].call], **fields)
    first = len(detail.ops) - 1 if only_last else 0
    detail.ops[first:] = [replace(op, call=number, background=background) for op in detail.ops[first:]]


def verdict(result):
    return [(finding.kind, finding.cause, finding.ranks) for finding in diagnose(result).findings]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("op", "usual", "odd", "cause"),
    [
        ("all_reduce", {"reduction": "SUM"}, {"reduction": "MAX"}, "reduce_op"),
        ("broadcast", {"peer": 0}, {"peer": 1}, "root"),
    ],
)
def test_the_rank_that_changes_an_argument_is_named(op, usual, odd, cause, size):
    result = issuing(op, size)
    for rank in range(size):
        change(result, rank, only_last=False, **usual)
    assert not verdict(result)
    change(result, 1, **odd)
    assert verdict(result) == [("collective_mismatch", cause, [1])]


def test_a_reduction_that_is_not_known_differs_from_none():
    result = issuing("all_reduce")
    change(result, 1, reduction="MAX")
    assert not verdict(result)


def exchanging(changes, earlier=True):
    """Each rank sends each 4 elements. `changes` has new lists of sends or receives for the last exchange."""
    result = issuing("all_to_all")
    for rank, detail in result.details.items():
        detail.splits = [Splits("0", seq, [4] * 3, [4] * 3) for seq in range(1 if earlier else LAST, LAST + 1)]
        detail.splits[-1] = replace(detail.splits[-1], **changes.get(rank, {}))
    return result


@pytest.mark.parametrize(
    ("changes", "earlier", "culprits"),
    [
        ({1: {"sends": [4, 4, 7]}}, True, [1]),
        ({2: {"receives": [4, 7, 4]}}, True, [2]),
        ({2: {"receives": [7, 7, 4]}}, False, [2]),
        ({2: {"receives": [4, 7, 4]}}, False, [1]),
        ({1: {"sends": [4, 4, 7]}, 2: {"receives": [4, 7, 4]}}, True, None),
    ],
    ids=["the sender changed", "the receiver changed", "it is in every pair", "else the sender", "ragged, and right"],
)
def test_split_sizes_must_fit_in_every_pair(changes, earlier, culprits):
    expected = [("collective_mismatch", "split_sizes", culprits)] if culprits else []
    assert verdict(exchanging(changes, earlier)) == expected


def test_balances_that_do_not_cancel_have_the_details_fetched():
    def uneven(*balances):
        result = issuing("all_to_all")
        for rank, balance in enumerate(balances):
            result.ranks[rank].marks = [Mark(4, balances={"0": balance % BALANCE_MODULUS})]
        return suspicion(result).uneven

    assert (uneven(5, -2, -3), uneven(5, -2), uneven(5, -2, -4)) == ((), (), ("0",))


def test_an_abort_inside_a_collective_is_no_crash_of_that_rank():
    result = issuing("all_to_all")
    result.ranks[2].ending = Ending(signal="SIGABRT", age=1)
    assert verdict(result) == [("collective_mismatch", None, [0, 1, 2])]
    result.ranks[2].ending.exit_frames = (Frame("/src/train.py", 10, "main"),)
    assert verdict(result) == [("rank_died", "signal", [2])]
    result.ranks[2] = replace(result.ranks[2], waiting=None, phase="other", ending=Ending(signal="SIGABRT", age=1))
    assert verdict(result) == [("rank_died", "signal", [2])]


def test_two_threads_are_blamed_only_where_one_rank_uses_the_group_from_both():
    result = issuing("all_reduce")
    change(result, 1, background=True, op="all_gather")
    assert verdict(result) == [("collective_mismatch", "two_threads", [1])]
    result.details[1].ops = [replace(op, background=True) for op in result.details[1].ops]
    assert verdict(result)[0][1] != "two_threads"


@pytest.mark.parametrize("via", ["", "DDP", "FSDP", "DTensor", "checkpoint"])
def test_only_users_of_ddp_are_told_to_call_its_module(via):
    result = issuing("all_reduce")
    change(result, 1, op="broadcast", via=via, frames=(Frame("/src/train.py", 5, "main", guard="if rank == 1"),))
    (finding,) = diagnose(result).findings
    assert (finding.cause, "model.module" in finding.advice) == ("extra_collective", via == "DDP")
