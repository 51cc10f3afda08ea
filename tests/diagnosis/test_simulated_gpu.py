"""A real job on a simulated GPU, which takes the probe's CUDA paths from its hooks to the metrics and the rules."""

from support.jobs import torchrun

SCRIPT = """
    import threading
    from support import simulated_gpu as gpu
    rank = toy.join()
    gpu.install()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    while True:
        if rank == 1 and os.path.exists("hang.gate"):
            threading.Event().wait()
        gpu.kernel(0.01)
        model(torch.ones(4)).backward()
        dist.all_reduce(gpu.on_gpu(torch.ones(8)))
        optimizer.step()
        gpu.synchronize()
"""


def test_device_steps_are_timed_and_a_rank_that_blocks_on_the_host_is_named(launch):
    job = launch(SCRIPT, torchrun(2))
    job.metrics(lambda metrics: [steps > 0 for steps in metrics.per_rank("device_timed_steps_total")] == [True, True])

    job.open_gate("hang")
    assert job.finding("rank_stuck", ranks=[1], waiting_ranks=[0])["cause"] == "blocked"
    assert not job.warnings()
