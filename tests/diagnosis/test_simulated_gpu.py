"""Real jobs on a simulated GPU, which take the probe's CUDA paths from its hooks to the metrics and the rules."""

import subprocess

import pytest

from support.jobs import NO_STRAGGLERS, PATIENT, torchrun

START = """
    import threading
    from support import simulated_gpu as gpu
    rank = toy.join()
    pair, across = dist.new_group([0, 1]), dist.new_group([0, dist.get_world_size() - 1])
    gpu.install()
    model = torch.nn.Linear(4, 1)

    def all_reduce(group=None):
        dist.all_reduce(gpu.on_gpu(torch.ones(8)), group=group)

    def once(name):
        \"\"\"True one time on rank 1, after the test has opened that gate.\"\"\"
        is_due = rank == 1 and os.path.exists(f"{name}.gate") and not os.path.exists(f"{name}.taken")
        if is_due:
            open(f"{name}.taken", "w").close()
        return is_due
"""
TRAINING = (
    START
    + """
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    while True:
        if once("host"):
            gate("host_ends")
        if once("launch"):
            gpu.before_launch(lambda: gate("launch_ends"))
        if once("kernel"):
            gpu.kernel(1e5)
        if once("error"):
            gpu.fail("CUDA error: uncorrectable ECC error encountered")
        gpu.kernel(0.01)
        model(torch.ones(4)).backward()
        all_reduce()
        optimizer.step()
        gpu.synchronize()
"""
)


def has_stepped(job, ranks):
    job.metrics(lambda metrics: [steps > 20 for steps in metrics.per_rank("steps_total")] == [True] * ranks)


def lines_of(finding):
    return [place["text"] for place in finding["where"]]


def test_a_stuck_host_a_blocked_launch_and_a_hung_kernel_are_told_apart(launch):
    job = launch(TRAINING, torchrun(2), **NO_STRAGGLERS)
    job.metrics(lambda metrics: [steps > 0 for steps in metrics.per_rank("device_timed_steps_total")] == [True, True])

    for fault in ("host", "launch"):
        job.open_gate(fault)

        def at_its_line(line=f'gate("{fault}_ends")'):
            finding = job.finding("rank_stuck", cause="blocked", ranks=[1], waiting_ranks=[0])
            return any(line in text for text in lines_of(finding))

        job.until(at_its_line, fault)
        job.open_gate(f"{fault}_ends")

    job.open_gate("kernel")
    job.finding("rank_stuck", cause="device", ranks=[1], waiting_ranks=[0])
    assert not job.warnings() and "network" not in job.log
    events = job.get("/timeline?format=perfetto&steps=1").json()["traceEvents"]
    lasting = {(each["pid"] - 1, each["name"].split(":")[0]) for each in events if "distobs.ended" in each["args"]}
    assert {(0, "all_reduce"), (1, "culprit")} <= lasting and (1, "all_reduce") not in lasting


def test_a_host_that_holds_up_a_gpu_in_unseen_communication_is_named_and_no_gpu_is(launch):
    script = """
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    while True:
        if once("host"):
            gate("host_ends")
        if once("kernel"):
            gpu.kernel(1e5)
        model(torch.ones(4)).backward()
        gpu.kernel(0.01)
        if rank < 2:
            gpu.unseen_all_reduce(pair)
        if rank != 1:
            all_reduce(across)
        optimizer.step()
        gpu.synchronize()
    """
    job = launch(START + script, torchrun(3), **NO_STRAGGLERS)
    has_stepped(job, 3)
    job.open_gate("host")
    job.finding("rank_stuck", cause="blocked", ranks=[1], waiting_ranks=[0, 2])
    job.open_gate("host_ends")
    job.open_gate("kernel")
    job.finding("rank_stuck", cause=None, ranks=[0, 1], waiting_ranks=[2])
    assert "held up by the GPU" not in job.log


def test_a_server_that_hangs_in_a_replay_is_found_and_an_idle_one_is_not(launch):
    script = """
    graph = gpu.Graph()
    with gpu.capture(graph):
        gpu.kernel(0.01)
        gpu.unseen_all_reduce(pair)

    def serve(request):
        model(torch.ones(4))
        if request == "second" and rank == 1:
            gate("second_ends")
        if request == "third" and rank == 1:
            gpu.kernel(1e5)
        graph.replay()
        gpu.synchronize()

    for _ in range(30):
        serve("first")
    for request in ("second", "third"):
        gate(request)
        serve(request)
    """
    job = launch(START + script, torchrun(2), DISTOBS_HANG_AFTER="5", **NO_STRAGGLERS)
    has_stepped(job, 2)
    job.metrics(lambda metrics: min(metrics.per_rank("last_step_age_seconds")) > 7)
    assert job.get("/api/v1/diagnosis").json()["status"] == "healthy"

    job.open_gate("second")
    finding = job.finding("rank_stuck", cause="blocked", ranks=[1], waiting_ranks=[0], severity="critical")
    assert 'gate("second_ends")' in lines_of(finding)
    job.open_gate("second_ends")
    job.open_gate("third")
    job.finding("job_stalled", cause=None, ranks=[0, 1], severity="critical")


@pytest.mark.parametrize("read_from", ["its log", "the probe's own query"])
def test_a_gpus_error_is_its_ranks_death_though_the_watchdog_aborts_first(launch, read_from):
    if read_from == "its log":
        job = launch(TRAINING, torchrun(2), DISTOBS_DISABLE="cuda", **PATIENT)
    else:
        # Its stderr is a pipe. The watchdog aborts as soon as the probe has looked, which it does four times as often.
        script = TRAINING.replace(
            "    while True:",
            """    from distobs.probe.sources.cuda.source import cuda
    abort = os.abort
    os.abort = lambda: [time.sleep(0.01) for _ in iter(lambda: cuda.on, False)] + [time.sleep(0.1), abort()]
    while True:""",
        )
        job = launch(script, torchrun(2), prefix=["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | cat', "bash"], **PATIENT)
    has_stepped(job, 2)
    job.open_gate("error")
    assert job.wait() != 0
    doctor = subprocess.run(["distobs", "doctor", job.folder / "out"], env=job.env, capture_output=True, text=True)
    assert "Rank 1 failed with CUDA error: uncorrectable ECC error encountered" in doctor.stdout, job.log
    assert "network" not in doctor.stdout and not job.warnings()


def test_a_query_that_hangs_stops_neither_the_heartbeat_nor_the_diagnosis(launch):
    script = """
    from distobs.probe.shm.recorder import recorder
    from distobs.protocol.layout import HEARTBEAT
    query = gpu.Event.query

    def hanging(event):
        if rank == 0 and os.path.exists("host.taken") and sys._getframe(2).f_code.co_name == "_has_reached":
            beats = set()
            while len(beats) < 3:
                beats.add(recorder.cells[HEARTBEAT])
                time.sleep(0.1)
            reached("still_beating")
            threading.Event().wait()
        return query(event)

    gpu.Event.query = hanging
    """
    job = launch(TRAINING.replace("    optimizer =", script + "optimizer ="), torchrun(2), **NO_STRAGGLERS)
    has_stepped(job, 2)
    job.open_gate("host")
    job.reached("still_beating")
    job.finding("rank_stuck", cause="blocked", ranks=[1], waiting_ranks=[0])
