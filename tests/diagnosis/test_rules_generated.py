"""On simulated histories of gloo and NCCL: a correct one gives no finding, and one fault names its rank."""

from dataclasses import replace

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from distobs.diagnosis import diagnose
from distobs.model.snapshot import Ending, Error
from support.histories import STUCK_LINE, Instruction, programs, snapshot, time_out

examples = settings(max_examples=80)
# With two ranks there is no majority, and only their routines tell which one strayed.
with_ties = programs() | programs(grids=[(1, 2), (2, 1), (2, 2)])


def fault_site(data, program, collective=False):
    """A rank and one of its instructions, late enough for a routine and early enough to matter."""
    rank = data.draw(st.sampled_from(sorted(program.code)))
    code = program.code[rank]
    places = [i for i, each in enumerate(code) if 3 <= each.step <= 4 and not (collective and each.peer is not None)]
    return rank, data.draw(st.sampled_from([i for i in places if not (code[i].batched and code[i - 1].batched)]))


def only_finding(result):
    (finding,) = diagnose(result).findings
    return finding


@examples
@given(with_ties, st.integers(0, 60), st.sampled_from([0.005, 0.5, 300.0]), st.floats(0, 0.9))
def test_a_correct_history_gives_no_finding_at_any_moment_or_pace(program, rounds, pace, share_of_a_step):
    assert diagnose(snapshot(program, rounds, idle=pace * share_of_a_step, pace=pace)).findings == []


@examples
@given(with_ties, st.data(), st.booleans())
def test_a_stuck_host_is_named_through_all_groups_even_after_the_victims_are_aborted(program, data, timed_out):
    rank, at = fault_site(data, program)
    program.host_stops[rank] = at
    result = snapshot(program)
    if timed_out:
        time_out(result, program, spared={rank})
    finding = only_finding(result)
    assert (finding.kind, finding.cause, finding.ranks, finding.where[0].line) == (
        "rank_stuck",
        "blocked",
        [rank],
        STUCK_LINE,
    )
    assert finding.waiting_ranks == sorted(program.code.keys() - {rank})
    assert finding.severity == ("critical" if timed_out else "warning")


@examples
@given(programs(nccl=True), st.data(), st.booleans())
def test_a_hung_device_is_named_though_it_issued_what_its_peers_did(program, data, aborted):
    rank, at = fault_site(data, program)
    program.device_stops[rank] = at
    result = snapshot(program)
    if aborted:
        time_out(result, program, spared=set(data.draw(st.sampled_from([[], [rank]]))))
    finding = only_finding(result)
    assert (finding.kind, finding.cause, finding.ranks) == ("rank_stuck", "device", [rank])


@examples
@given(
    with_ties, st.data(), st.sampled_from([("shape", {"elements": 7}), ("dtype", {"dtype": "int64"})]), st.booleans()
)
def test_a_wrong_tensor_names_its_rank_whoever_is_aborted(program, data, fault, aborted):
    rank, at = fault_site(data, program, collective=True)
    wrong = program.code[rank][at] = replace(program.code[rank][at], **fault[1])
    result = snapshot(program)
    if aborted:
        result.ranks[data.draw(st.sampled_from(program.groups[wrong.group]))].ending = Ending(
            signal="SIGABRT", alone=True
        )
    finding = only_finding(result)
    assert (finding.kind, finding.cause, finding.ranks, finding.where[0].line) == (
        "collective_mismatch",
        fault[0],
        [rank],
        wrong.line,
    )


@examples
@given(with_ties, st.data())
def test_an_extra_collective_names_its_rank_and_line(program, data):
    rank, at = fault_site(data, program, collective=True)
    following = program.code[rank][at]
    program.code[rank].insert(at, Instruction("broadcast", following.group, 500, following.step))
    finding = only_finding(snapshot(program))
    assert (finding.kind, finding.cause, finding.ranks, finding.where[0].line) == (
        "collective_mismatch",
        "extra_collective",
        [rank],
        500,
    )


@examples
@given(with_ties, st.data())
def test_a_skipped_collective_names_its_rank_and_line_wherever_the_job_then_stops(program, data):
    rank, at = fault_site(data, program, collective=True)
    skipped = program.code[rank].pop(at)
    finding = only_finding(snapshot(program))
    assert (finding.kind, finding.cause, finding.ranks) == ("collective_mismatch", "skipped_collective", [rank])
    assert finding.where[0].line == skipped.line


@examples
@given(
    programs(),
    st.data(),
    st.sampled_from([Ending(signal="SIGKILL"), Ending(code=1, error=Error("ValueError")), Ending(signal="SIGSEGV")]),
)
def test_the_first_death_is_told_from_those_that_it_caused(program, data, ending):
    rank, at = fault_site(data, program)
    program.host_stops[rank] = at
    result = snapshot(program, idle=0.1)
    lost_peer = Error("RuntimeError", "[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    for state in result.ranks.values():
        # A victim's end may well be on record before the culprit's.
        state.ending = data.draw(
            st.sampled_from([Ending(code=1, error=lost_peer, age=1.2), Ending(signal="SIGTERM", age=0.5), None])
        )
    ending.age, result.ranks[rank].ending = 1.0, ending
    finding = only_finding(result)
    assert (finding.kind, finding.ranks) == ("rank_died", [rank])


@examples
@given(programs(), st.data())
def test_two_ranks_that_both_send_first_are_a_cycle_and_the_rest_are_victims(program, data):
    pair = sorted(data.draw(st.lists(st.sampled_from(sorted(program.code)), min_size=2, max_size=2, unique=True)))
    assume(all(each.peer is None for code in program.code.values() for each in code))
    for rank, peer in (pair, pair[::-1]):
        at = next(i for i, each in enumerate(program.code[rank]) if each.step == 4)
        program.code[rank][at:at] = [Instruction("send", "0", 500, 4, peer), Instruction("recv", "0", 501, 4, peer)]
    finding = only_finding(snapshot(program))
    assert (finding.kind, finding.cause, finding.ranks, finding.severity) == ("deadlock", "send_recv", pair, "critical")
    assert f"{pair[0]} -> {pair[1]} -> {pair[0]}" in finding.evidence[-1]


@examples
@given(programs(), st.data())
def test_one_rank_that_swaps_two_groups_is_a_deadlock(program, data):
    culprit = data.draw(st.sampled_from(sorted(program.code)))
    program.groups["twin"] = program.groups["0"]
    for rank, code in program.code.items():
        at = next(i for i, each in enumerate(code) if each.step == 4)
        both = [Instruction("all_reduce", "0", 500, 4), Instruction("all_reduce", "twin", 501, 4)]
        code[at:at] = both[:: -1 if rank == culprit else 1]
    finding = only_finding(snapshot(program))
    assert (finding.kind, finding.cause, finding.ranks) == ("deadlock", "group_order", [culprit])


@examples
@given(programs(nccl=True, pairs=False), st.integers(1, 6), st.booleans())
def test_an_operation_that_all_have_reached_and_none_completes_is_the_transports_fault(program, steps, aborted):
    program.completions_known = True
    result = snapshot(program, rounds=steps * sum(each.step == 0 for each in program.code[0]) - 1)
    if aborted:
        time_out(result, program, spared=set())
    finding = only_finding(result)
    assert (finding.kind, finding.cause, finding.ranks) == ("job_stalled", "transport", sorted(program.code))
