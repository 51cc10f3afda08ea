"""The probe's measure of its own cost, and what it gives up when that is too high."""

from support.jobs import torchrun

QUICKLY = """
    from distobs.probe.sources import overhead
    overhead.BEATS_PER_WINDOW, overhead.WINDOWS = 2, 2
    overhead.overhead._windows = type(overhead.overhead._windows)(maxlen=2)
"""


def test_a_flood_of_tiny_collectives_makes_the_probe_drop_their_lines_and_then_them(launch):
    source = """
    # The limits are lowered so that a busy machine passes them too.
    overhead.LIGHT_SHARE, overhead.OFF_SHARE, overhead.LEAST_OPERATIONS_PER_SECOND = 1e-5, 1e9, 1
    toy.join()
    total, count = torch.zeros(1, dtype=torch.int64), 0

    def hooked():
        return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")

    assert hooked()
    while hooked():
        dist.all_reduce(total.add_(1))
        count += 1
        if os.path.exists("off.gate"):
            overhead.OFF_SHARE = 1e-5
    dist.all_reduce(total, async_op=True).wait()
    reached("unhooked", right=total.item() == count)
    gate()
    """
    job = launch(QUICKLY + source, torchrun(1))
    metrics = job.metrics(lambda metrics: metrics.value("probe_light") == 1)
    assert metrics.value("probe_overhead_ratio") > 0 and metrics.value("source_up", source="collectives") == 1
    counted = metrics.value("collectives_total", op="all_reduce")
    job.metrics(lambda metrics: metrics.value("collectives_total", op="all_reduce") > counted)
    job.open_gate("off")
    assert job.reached("unhooked")[0]["right"]
    metrics = job.metrics(lambda metrics: metrics.value("source_up", source="collectives") == 0)
    assert not metrics.find("collectives_total")
    job.finish()
    lighter, off = job.warnings()
    assert "lines are no longer recorded" in lighter and "use doctor --pid" in off


def test_a_rank_that_has_gone_light_raises_no_alarm_and_is_still_named_with_its_line(launch):
    source = """
    rank = toy.join()
    if rank == 1:
        overhead.LIGHT_SHARE, overhead.OFF_SHARE, overhead.LEAST_OPERATIONS_PER_SECOND = 1e-6, 1e9, 0
    model, optimizer = toy.ddp()
    for batch in toy.batches():
        dist.all_reduce(toy.train_step(model, optimizer, batch))
        if rank == 1 and os.path.exists("stray.gate"):
            dist.barrier()
    """
    job = launch(QUICKLY + source, torchrun(3))
    steps = job.metrics(lambda metrics: metrics.per_rank("probe_light") == [0, 1, 0]).per_rank("steps_total")[0]
    job.metrics(lambda metrics: metrics.per_rank("steps_total")[0] > steps + 40)
    assert "CRITICAL" not in job.log
    job.open_gate("stray")
    finding = job.finding("collective_mismatch")
    assert finding["ranks"] == [1]
    job.until(lambda: any("barrier" in place["text"] for place in job.finding("collective_mismatch")["where"]))


def test_the_kernels_on_a_stand_in_device_and_their_removal_beside_a_thread_and_dynamo(launch):
    source = """
    import threading
    from distobs.probe.sources.collectives.source import collectives
    from distobs.probe.sources.collectives.waits import waits

    sys.modules["distobs.probe.sources.collectives.source"].is_cpu = lambda tensor: False
    toy.join()
    group, tensor = dist.new_group(), torch.ones(1)
    schemas = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    hooked = lambda name: torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "BackendSelect")
    unhooked = [name for name in schemas if not hooked(name)]

    awaited = []
    waits.begin = lambda issued: awaited.append(issued[1])
    for _ in range(2):
        dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
    del waits.begin

    collectives.leave("test")
    remove, waits.before_issue = waits.before_issue, None
    frames = torch._C._dynamo.eval_frame
    thread = threading.Thread(target=dist.group.WORLD.allreduce, args=([tensor],))
    sys.setswitchinterval(60)  # the thread lets go of the GIL for its call, and waits for it in the kernel
    thread.start()
    began = time.monotonic()
    while time.monotonic() < began + 0.1:
        pass
    seen = []
    frames.set_eval_frame(lambda frame, *_: seen.append(frame.f_code.co_name) or 1 / 0)
    remove()
    frames.set_eval_frame(None)
    sys.setswitchinterval(0.005)
    thread.join()
    reached("done", unhooked=unhooked, awaited=awaited, compiled=seen, removed=not hooked("allreduce_"))
    gate()
    """
    # Freed memory is overwritten at once, so that a use of it crashes.
    job = launch(source, torchrun(1), MALLOC_PERTURB_="165", GLIBC_TUNABLES="glibc.malloc.tcache_count=0")
    (said,) = job.reached("done")
    assert (said["unhooked"], said["awaited"]) == (["check_for_nan"], [1])
    assert said["removed"] and not said["compiled"]
    job.finish()
    assert "Traceback" not in job.log
