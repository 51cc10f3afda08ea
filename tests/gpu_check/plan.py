"""The cases, in the table's order."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gpu_check import figures, judges
from gpu_check.judges import Verdict

ASLEEP = Verdict("rank_stuck", "blocked", names_line=True)
# Where ranks 0 and 2 wait for their GPU.
SYNC_AND_QUEUE = {"waits": {0: "in_synchronize", 2: "in_a_full_queue"}}
ITEM_AND_CACHE = {"waits": {0: "in_item", 2: "in_empty_cache"}}
# The host makes a batch in less time than the GPU takes for a step, and in more.
HIDDEN_INPUT = {"steps": 120, "pause": 0.02}
SLOW_INPUT = {"steps": 50, "pause": 0.2}


@dataclass(frozen=True)
class Case:
    name: str
    function: str  # in scripts/
    judge: Callable
    arguments: dict = field(default_factory=dict)
    joining: dict = field(default_factory=dict)  # the arguments of `gpu.join`
    variables: dict = field(default_factory=dict)
    ranks: int = 3
    seconds: float = 100  # for all of it
    verdict_seconds: float = 30  # from the fault
    alone: bool = False  # no other job may use the GPU meanwhile
    always_torchrun: bool = False  # the real GPU's launcher, which one case keeps in use on the simulator
    skipped: str = ""  # why it cannot run on this machine


def plan(machine):
    def only_real(case, reason):
        return case if machine.is_real else replace(case, skipped=f"the simulator {reason}")

    def not_on_old_simulator(case):
        return replace(case, skipped=machine.simulator_lacks)

    def with_device_id(case):
        eager = replace(case, name=f"{case.name}-device-id", joining={"device_id": True})
        return [case, only_real(eager, "has no communicator to make early")]

    def with_each_wait(name, verdict):
        case = Case(name, f"faults.{name.replace('-', '_')}", verdict, SYNC_AND_QUEUE)
        other = replace(case, name=f"{name}-item", arguments=ITEM_AND_CACHE)
        return [case, only_real(other, "has no item() or empty_cache() that waits")]

    # A mesh of two dimensions takes four ranks.
    fsdp = Case("fsdp2-tp", "healthy.fsdp_with_tp", judges.same_weights, ranks=4, seconds=140)
    training = [
        *with_device_id(Case("ddp", "healthy.ddp", judges.same_weights, seconds=140)),
        *with_device_id(not_on_old_simulator(fsdp)),
        *with_device_id(not_on_old_simulator(Case("pipeline", "healthy.pipeline", judges.same_weights, seconds=140))),
        only_real(Case("compiled", "healthy.compiled", judges.same_weights, seconds=180), "runs no compiled kernels"),
        Case("tools", "healthy.ddp", judges.same_weights_with_tools, seconds=140),
    ]
    ahead = Case("runs-ahead", "healthy.runs_ahead", judges.no_wait_for_the_gpu, {"scaled": False}, ranks=1)
    nan = Case("nan-loss", "faults.not_a_number", Verdict("non_finite"), {"in_gradient": False})
    ahead = only_real(ahead, "keeps its tensors on the host")
    training += [ahead, replace(ahead, name="runs-ahead-fp16", arguments={"scaled": True})]
    nccl2 = Case("nccl2", "faults.host_asleep", ASLEEP, variables={"TORCH_DIST_USE_NCCL2": "1"})
    if not machine.has_nccl2:
        nccl2 = replace(nccl2, skipped="this torch has no nccl2")
    report = Case("report", "llama.train", figures.with_the_cost_of_a_step, HIDDEN_INPUT, ranks=1, alone=True)
    if not machine.has_transformers:
        report = replace(report, skipped="this Python has no transformers")
    report = only_real(report, "computes nothing")
    # The real watchdog sleeps for a minute between the timeout and its abort.
    timeout = {"timeout": 20 if machine.is_real else 8}
    on_the_gpu = [
        *with_each_wait("host-asleep", replace(ASLEEP, is_sample=True)),
        *with_each_wait("long-kernel", Verdict("rank_stuck", "device")),
        *with_each_wait("skipped-collective", Verdict("collective_mismatch", "skipped_collective", names_line=True)),
        nan,
        replace(nan, name="nan-gradient", arguments={"in_gradient": True}),
        Case("engine-backward", "faults.engine_backward", ASLEEP),
        Case("async-save", "healthy.async_save", judges.no_alarm, joining={"backend": "cpu:gloo,cuda:nccl"}),
        *with_device_id(Case("first-send", "faults.first_send", ASLEEP)),
        Case("out-of-memory", "faults.out_of_memory", Verdict("rank_died", "out_of_memory", says="out of memory")),
        Case(
            "watchdog",
            "faults.host_asleep",
            Verdict("rank_stuck", names_line=True, after_deaths=True),
            joining=timeout,
            seconds=200,
            verdict_seconds=140 if machine.is_real else 40,
        ),
        not_on_old_simulator(Case("captures", "healthy.captures", judges.no_harm_from_dumps)),
        Case("hang-in-replay", "faults.hang_in_replay", Verdict("rank_stuck", names_line=True)),
        Case("fork", "healthy.forks", judges.no_alarm),
        only_real(nccl2, "models only ProcessGroupNCCL"),
        Case("cost", "cost.measure", judges.costs, ranks=1, seconds=70, alone=True),
        report,
        replace(report, name="report-slow-input", judge=figures.as_the_script_measures, arguments=SLOW_INPUT),
        # The driver reports the fault as an Xid to every job on the GPU. It comes last, in case the GPU minds.
        Case(
            "illegal-access",
            "faults.illegal_access",
            Verdict("rank_died", "device_error", says="illegal memory access"),
            seconds=70,
            alone=machine.is_real,
            always_torchrun=True,
        ),
    ]
    return training + on_the_gpu
