"""The one reading of flight-recorder entries, on generated ones in NCCL's form."""

import pytest

from distobs.model.flight_recorder import (
    EntryRing,
    OpName,
    checksums,
    count_incomplete,
    is_finished,
    list_entries,
    omits_finished,
    parse_name,
    signature,
)
from support.recorders import Recorder


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("gloo:all_reduce", OpName("gloo", "all_reduce")),
        ("nccl:all_reduce_barrier", OpName("nccl", "barrier")),
        ("nccl:_reduce_scatter_base", OpName("nccl", "reduce_scatter")),
        ("nccl:send 0->3", OpName("nccl", "send", peer=3)),
        ("nccl:recv 2<-1", OpName("nccl", "recv", peer=1)),
        ("nccl:send", OpName("nccl", "send")),
        ("nccl:coalesced", OpName("nccl", "coalesced")),
        ("nccl:_broadcast_oop", OpName("nccl", "broadcast", uneven=True, is_part=True)),
        ("nccl:ALLGATHER_coalesced", OpName("nccl", "all_gather", uneven=True)),
        ("", OpName("", "collective")),
    ],
)
def test_a_profiling_name_gives_the_operation_and_its_peer(text, name):
    assert parse_name(text) == name


@pytest.mark.parametrize(
    ("op", "sizes", "agree"),
    [
        ("all_reduce", [[6]], True),
        ("all_reduce", [[7]], False),
        ("all_gather", [[7]], False),
        ("all_to_all", [[7]], True),
        ("_broadcast_oop", [[7]], True),
    ],
)
def test_ranks_must_agree_on_the_number_of_elements_unless_the_operation_is_uneven(op, sizes, agree):
    one = {"profiling_name": f"nccl:{op}", "input_sizes": [[2, 3]], "input_dtypes": ["Float"]}
    other = one | {"input_sizes": sizes}
    assert (signature(one) == signature(other)) is agree
    assert (checksums([one]) == checksums([other])) is agree


def test_retired_means_finished_only_on_the_host():
    entry = {"state": "scheduled", "retired": True}
    assert is_finished(entry, on_host=True)
    assert not is_finished(entry, on_host=False)


def test_a_batch_is_as_far_as_its_closing_entry_in_a_running_job_and_in_a_dump():
    recorder = Recorder(2, {"1": [2, 6]})
    recorder.batch(("send", 6), ("recv", 6), group="1")
    recorder.state = "scheduled"
    recorder.batch(("send", 6), group="1")
    assert count_incomplete(recorder.entries, {"1#2": [2, 6]}) == {"1#2": 0, "1#2 send 6 0": 1, "1#2 recv 6 0": 0}
    ring = EntryRing(recorder.entries)
    states = {pair: [ring.state(at)["state"] for at in places] for pair, places in ring.groups["1"].transfers.items()}
    assert states == {("send", 1): ["completed", "scheduled"], ("recv", 1): ["completed"]}


def test_a_listed_entry_keeps_the_words_of_torch():
    recorder = Recorder(0, {"0": [0, 1]})
    recorder.collective()
    recorder.state = "scheduled"
    recorder.transfer("send", 1)
    assert list_entries(recorder.dump()) == [
        ("0", "default_pg", 1, "nccl:all_reduce", "Float[8]", False, True, ("all_reduce", 8, "float32")),
        ("0", "default_pg", 1, "nccl:send 0->1", "Float[8]", True, False, ("send", 8, "float32")),
    ]


def test_a_dump_of_active_entries_is_told_from_a_whole_one():
    status = {"0": {"last_completed_collective": "4"}}
    assert omits_finished({"pg_status": status, "entries": [{"retired": False}]})
    assert not omits_finished({"pg_status": status, "entries": [{"retired": True}]})
    assert not omits_finished({"pg_status": {"0": {"last_completed_collective": "-1"}}})
