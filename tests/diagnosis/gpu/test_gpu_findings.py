"""What a GPU's health makes of a verdict, on written-out snapshots."""

import msgspec
import pytest

from distobs.aggregator.watch.episodes import Episodes
from distobs.diagnosis import diagnose
from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.gpu.evidence import with_gpu_evidence
from distobs.diagnosis.gpu.trouble import fatal_gpu_error
from distobs.diagnosis.rules.running import gpu_fault, straggler
from distobs.model.findings import Finding
from distobs.model.gpu_health import GpuErrors, GpuFigures, GpuHealth, Throttling
from distobs.model.snapshot import Ending, Error, LostNode, RankState, Snapshot
from distobs.protocol.validation import UnsoundError, check_state

UPTIME = 5000.0
WELL = GpuFigures(celsius=60, sm_hertz=1.9e9, max_sm_hertz=1.98e9, clock_reasons=())
HOT = Throttling(("hw_thermal", "hw_slowdown"), 40, 40, 3.45e8)
ABORTED = Ending(signal="SIGABRT", alone=True, age=5)


def error(what, ago=0.0, count=1):
    name, code = ("xid", what) if isinstance(what, int) else (what, 0)
    return GpuErrors(name, count, UPTIME - ago, code)


def rank(*errors, idle=0.0, ending=None, **gpu):
    return {"idle": idle, "ending": ending, "gpu": {"errors": list(errors), "figures": WELL} | gpu}


def job(*ranks, **fields):
    """Two ranks to a host."""
    states = {}
    for number, own in enumerate(ranks):
        gpu = GpuHealth(**{"uuid": f"GPU-{number}", "index": number % 2} | own["gpu"])
        place = {"host": f"node-{number // 2}", "node": str(number // 2)}
        progress = {"uptime": UPTIME, "steps": 100, "step_mode": "optimizer", "step_seconds": 1.0}
        states[number] = RankState(number, **place, **progress, **own | {"gpu": gpu})
    return Snapshot("run", fields.pop("world_size", len(ranks)), ranks=states, **fields)


def verdict(findings):
    return [(each.kind, each.cause, each.severity, each.ranks) for each in findings]


def found(kind, cause, ranks, severity="warning", summary="", **fields):
    return Finding(kind=kind, cause=cause, severity=severity, ranks=ranks, summary=summary, **fields)


def beside(finding, *ranks):
    """The findings, if the other rules have made that one."""
    view = View(job(*ranks))
    return with_gpu_evidence(view, [finding, *gpu_fault.findings_for(view, gpu_fault.faults(view))])


@pytest.mark.parametrize(
    ("what", "cause"),
    [
        *((code, "xid") for code in (79, 119, "lost", "reset_required")),
        *((code, "ecc") for code in (48, 64, 92, 94, 95, "ecc_uncorrected", "rows_uncorrected", "remap_failure")),
        *((code, "nvlink") for code in (74, 145, "nvlink_down", "nvlink_recovery")),
    ],
)
def test_a_fault_that_the_job_outlives_is_a_warning_with_its_host_and_gpu(what, cause):
    (finding,) = diagnose(job(rank(), rank(), rank(), rank(error(what, ago=60)))).findings
    assert verdict([finding]) == [("gpu_fault", cause, "warning", [3])]
    assert (finding.hosts, finding.lost_share) == (["node-1"], 0)
    assert finding.summary.startswith("Rank 3's GPU 1 on node-1 reported ")
    assert finding.evidence[0] == "Rank 3 has GPU 1 on node-1 (GPU-3)."


@pytest.mark.parametrize(
    "healthy",
    [
        *(rank(error(code)) for code in (13, 31, 43, 45, 63, 154, 999)),
        *(rank(error(name, count=10_000)) for name in ("ecc_corrected", "nvlink_crc", "nvlink_replay", "newer")),
        rank(error("ecc_uncorrected", count=0)),
        rank(error("nvlink_recovery", ago=901)),
        rank(figures=GpuFigures(remap_pending=True, remap_failed=True, nvlinks_up=0)),
        rank(silent_for=600, unreadable="NVML does not answer", figures=None),
        rank(error(79), presumed=True),
        rank(error(48), ending=Ending(code=0)),
        rank(throttling=Throttling(("hw_thermal",), 9, 9)),
        rank(throttling=Throttling(("hw_slowdown",), 600, 60)),
    ],
)
def test_what_healthy_gpus_report_is_no_finding(healthy):
    assert diagnose(job(rank(), healthy)).findings == []


def test_gpus_that_overheat_together_are_one_finding():
    (finding,) = diagnose(job(rank(), *[rank(throttling=HOT)] * 5)).findings
    assert (finding.cause, finding.ranks, finding.hosts) == (
        "throttled",
        [1, 2, 3, 4, 5],
        ["node-0", "node-1", "node-2"],
    )
    assert (
        finding.evidence[1]
        == "It has been throttled by heat for 40 s of the last 40 s, to 345 of 1980 MHz, and is at 60 °C."
    )
    assert len(finding.evidence) == 2 * gpu_fault.MAX_GPUS_TOLD


@pytest.mark.parametrize(
    ("sick", "severity"),
    [
        (rank(error(79, ago=9), idle=10), "critical"),
        (rank(error("lost", ago=9), idle=10), "critical"),
        (rank(error(79, ago=1), idle=1), "warning"),
        (rank(error(119, ago=9), idle=10), "warning"),  # it may be writing a checkpoint, on a GPU that has recovered
        (rank(error(79, ago=100), idle=10), "warning"),
    ],
)
def test_critical_takes_a_gpu_that_is_gone_and_a_rank_that_has_not_moved_since(sick, severity):
    findings = diagnose(job(rank(idle=sick["idle"]), sick)).findings
    assert [(each.severity, each.ranks) for each in findings if each.kind == "gpu_fault"] == [(severity, [1])]


def test_the_links_of_a_gpu_that_has_failed_do_not_make_its_neighbour_a_culprit():
    findings = diagnose(job(rank(error(74)), rank(error(79)), rank(error(74)))).findings
    assert verdict(findings) == [("gpu_fault", "xid", "warning", [1]), ("gpu_fault", "nvlink", "warning", [2])]


@pytest.mark.parametrize(
    ("dead", "reported"),
    [
        (rank(error(79, ago=0.2), ending=ABORTED), "Xid 79 (it has fallen off the bus)"),
        (rank(error("ecc_uncorrected", ago=-0.4), ending=ABORTED), "an uncorrectable ECC error"),
        (rank(error(119, ago=661), idle=660, ending=ABORTED), "Xid 119 (its system processor did not answer)"),
        (rank(error(48, ago=300), ending=ABORTED), None),
        (rank(error(31), ending=ABORTED), None),
        (rank(error(79)), None),
    ],
)
def test_a_death_is_the_gpus_only_if_the_hardware_failed_since_the_last_progress(dead, reported):
    assert fatal_gpu_error(job(dead).ranks[0]) == reported


def test_a_fault_is_evidence_in_the_death_that_it_caused_and_no_second_finding():
    (finding,) = diagnose(job(rank(), rank(error(63), error(48, ago=2, count=2), ending=ABORTED))).findings
    assert (finding.kind, finding.ranks, finding.hosts) == ("rank_died", [1], ["node-0"])
    assert finding.evidence[-3:] == [
        "Rank 1 has GPU 1 on node-0 (GPU-1).",
        "It reported Xid 48 (a double-bit ECC error) 2 times, the last 2.0 s before the rank ended.",
        "It reported Xid 63 (a row of memory was marked for remapping) as the rank ended.",
    ]


@pytest.mark.parametrize("gpu", [rank(error(45), error("ecc_corrected")), rank(error(31), presumed=True)])
def test_a_scripts_own_error_names_no_gpu(gpu):
    raised = Ending(code=1, error=Error("KeyError"), alone=True)
    (finding,) = diagnose(job(rank(), gpu | {"ending": raised})).findings
    assert "GPU" not in "".join(finding.lines())


@pytest.mark.parametrize(("kind", "cause"), [("rank_stuck", "device"), ("rank_died", "device_error")])
def test_a_finding_about_a_gpu_names_it_and_says_that_it_is_well_only_if_it_was_read(kind, cause):
    def evidence(culprit):
        return beside(found(kind, cause, [1]), rank(), culprit)[0].evidence

    assert evidence(rank()) == ["Rank 1 has GPU 1 on node-0 (GPU-1).", "NVML has reported no fault on this GPU."]
    assert evidence(rank(index=None, figures=None)) == ["Rank 1 has the GPU GPU-1 on node-0."]
    assert evidence(rank(silent_for=30, figures=None))[1:] == ["NVML has not answered queries about this GPU for 30 s."]


@pytest.mark.parametrize(
    ("cause", "reported", "expected"),
    [
        ("device", error(119, ago=9), [("rank_stuck", "device", "critical", [1])]),
        ("blocked", error(79, ago=9), [("rank_stuck", "blocked", "critical", [1])]),
        ("io", error(119, ago=9), [("rank_stuck", "io", "warning", [1])]),
        ("io", error(48, ago=900), [("rank_stuck", "io", "warning", [1]), ("gpu_fault", "ecc", "warning", [1])]),
    ],
)
def test_a_hang_takes_in_the_fault_that_it_began_with(cause, reported, expected):
    findings = beside(found("rank_stuck", cause, [1]), rank(idle=10), rank(reported, idle=10))
    assert verdict(findings) == expected
    assert f"Xid {reported.code}" in findings[0].evidence[1]


@pytest.mark.parametrize("severity", ["warning", "critical"])
def test_a_fault_names_the_culprit_of_a_stall_that_had_none(severity):
    stall = found("job_stalled", "transport", [0, 1, 2], severity, lost_share=1.0)
    (finding,) = beside(stall, rank(idle=10), rank(error(74, ago=9), idle=10), rank(idle=10))
    assert verdict([finding]) == [("gpu_fault", "nvlink", severity, [1])]
    assert (finding.waiting_ranks, finding.lost_share) == ([0, 2], 1)
    earlier = beside(stall, rank(idle=10), rank(error(74, ago=900), idle=10), rank(idle=10))
    assert [each.kind for each in earlier] == ["job_stalled", "gpu_fault"]


def test_of_two_faults_the_certain_one_has_stopped_the_job():
    stall = found("job_stalled", None, [0, 1], lost_share=1.0)
    findings = beside(stall, rank(error(94, ago=11), idle=10), rank(error(79, ago=9), error("lost"), idle=10))
    assert [(each.ranks, each.lost_share, each.waiting_ranks) for each in findings] == [([0], 0, []), ([1], 1, [0])]
    assert len([line for line in findings[1].evidence if "off the bus" in line]) == 1


def test_throttling_explains_a_rank_that_computes_slowly_but_not_one_that_waits_for_input():
    (slow,) = beside(found("straggler", "compute", [1]), rank(), rank(throttling=HOT))
    assert "throttled by heat" in slow.evidence[1]
    starved = beside(found("straggler", "input", [1]), rank(), rank(throttling=HOT))
    assert [each.kind for each in starved] == ["straggler", "gpu_fault"]


def test_a_low_clock_is_told_of_a_slow_gpu_and_not_of_a_slow_host():
    capped = rank(figures=GpuFigures(sm_hertz=1.1e9, max_sm_hertz=1.98e9, clock_reasons=("power_cap",)))
    (slow_gpu,) = beside(found("straggler", "compute", [1], advice=straggler.SLOW_GPU.advice), rank(), capped)
    assert slow_gpu.evidence[1] == "Its clock is at 1100 MHz (power_cap), and the typical rank's at 1900."
    assert beside(found("straggler", "compute", [1]), rank(), capped)[0].evidence == []


def test_a_silent_nodes_host_is_named_and_a_finding_without_hosts_still_decodes():
    (finding,) = diagnose(job(rank(), world_size=2, lost=[LostNode("node-9", [1], silent_for=60)])).findings
    assert (finding.kind, finding.hosts) == ("node_unreachable", ["node-9"])
    stored = b'{"kind": "deadlock", "severity": "critical", "ranks": [0], "summary": ""}'
    assert msgspec.json.decode(stored, type=Finding).hosts == []


def test_a_fault_that_another_finding_takes_in_is_not_said_to_have_cleared():
    def cleared(*later):
        episodes = Episodes()
        episodes.note([found("gpu_fault", "throttled", [1])])
        return len(episodes.clear(list(later)))

    assert cleared(found("straggler", "compute", [1])) == cleared(found("gpu_fault", "throttled", [1, 2])) == 0
    assert cleared() == cleared(found("straggler", "compute", [0])) == 1


def test_a_lasting_fault_does_not_make_a_straggler_come_and_go():
    episodes, fault, slow = Episodes(), found("gpu_fault", "ecc", [1]), found("straggler", "input", [0])
    episodes.note([slow, fault])
    assert episodes.held([fault]) == [slow]


def test_a_report_with_an_absurd_time_is_refused():
    with pytest.raises(UnsoundError):
        check_state(job(rank(error(79, ago=float("nan")))).ranks[0])
