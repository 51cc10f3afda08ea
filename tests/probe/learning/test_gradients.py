"""The gradient norm that a real job computes, and its ranks' own gradients before they are reduced."""

import pytest

from support.jobs import PATIENT, Job, torchrun_of_release

SCRIPT = """
    import gc
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel
    from torch.nn.utils import clip_grad_norm_, get_total_norm

    rank = toy.join()
    from distobs.probe.shm.recorder import recorder
    from distobs.probe.sources.learning.gradients import NORM, SHARD_NORM, GradientChecks, gradients
    from distobs.probe.sources.numerics import numerics
    from distobs.probe.sources.steps.clock import clock
    from distobs.protocol import layout

    torch.manual_seed(rank)
    mesh = init_device_mesh("cpu", (2,))

    def exported():
        return [[recorder.cells[cell] for cell in metric._cells.values()] for metric in (NORM, SHARD_NORM)]

    def norm_of(model, compute, scale=lambda loss: loss):
        gc.collect()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scale(model(torch.randn(4, 16)).sum()).backward()
        before = recorder.cells[layout.NORM_RING]
        norm = compute(model, optimizer)
        added = recorder.cells[layout.NORM_RING] - before
        optimizer.step()
        whole = not hasattr(norm, "placements") or all(each.is_replicate() for each in norm.placements)
        local = norm.to_local() if hasattr(norm, "placements") else norm
        return bool(added) and exported()[0 if whole else 1] == [local.item()]

    def clip(model, _):
        return clip_grad_norm_(model.parameters(), 0.1)

    def of_gradients(model, _):
        return get_total_norm([each.grad for each in model.parameters()])

    def unscaled(model, optimizer):
        scaler.unscale_(optimizer)
        return clip(model, optimizer)

    scaler = torch.amp.GradScaler("cpu")
    norms = {
        "clipped": norm_of(toy.network(), clip),
        "total": norm_of(toy.network(), of_gradients),
        "double": norm_of(toy.network(), lambda model, _: get_total_norm(model[0].weight.grad.double())),
        "fsdp2": norm_of(fully_shard(toy.network(), mesh=mesh), of_gradients),
        "fsdp2 clipped": norm_of(fully_shard(toy.network(), mesh=mesh), clip),
        "of weights": norm_of(toy.network(), lambda model, _: get_total_norm(list(model.parameters()))),
        "still scaled": norm_of(toy.network(), clip, scaler.scale),
        "unscaled": norm_of(toy.network(), unscaled, scaler.scale),
    }

    def origin(model, reduce=False):
        gc.collect()
        numerics._forget_trouble()
        gradients.__dict__.update(GradientChecks().__dict__, on=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        began = clock.steps
        for step in range(1, 7):
            mask = torch.ones(4, 1) * (step != 4 or rank != 1)
            optimizer.zero_grad()
            (model(torch.randn(4, 16)) * mask).square().sum().sqrt().backward()
            dist.all_reduce(torch.ones(1))
            for parameter in model.parameters() if reduce else ():
                dist.all_reduce(parameter.grad)
            optimizer.step()
        return numerics._trouble.get("gradient_step", began) - began

    def smooth(width=32):
        return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 1))

    layered = smooth()
    fully_shard(layered[2], mesh=mesh)
    origins = {
        "ddp": origin(DistributedDataParallel(smooth())),
        "views of buckets": origin(DistributedDataParallel(smooth(), bucket_cap_mb=1e-4, gradient_as_bucket_view=True)),
        "a large bucket": origin(DistributedDataParallel(smooth(4000))),
        "fsdp2": origin(fully_shard(layered, mesh=mesh)),
        "by hand": origin(smooth(), reduce=True),
    }
    reached("done", rank=rank, norms=norms, origins=origins)
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("gradients"), SCRIPT, torchrun_of_release(2), **PATIENT)
    try:
        said = job.reached("done", 2)
        assert job.wait() == 0 and not job.warnings(), job.log
    finally:
        job.close()
    return sorted(said, key=lambda each: each["rank"])


def test_the_norm_is_exported_as_the_script_has_it_unless_it_is_of_something_else(ranks):
    for said in ranks:
        assert [way for way, exported in said["norms"].items() if not exported] == ["of weights", "still scaled"]


def test_the_rank_whose_gradients_go_bad_first_is_a_step_ahead_however_they_are_reduced(ranks):
    innocent, culprit = (said["origins"] for said in ranks)
    assert {way: (innocent[way], culprit[way]) for way in culprit} == dict.fromkeys(culprit, (5, 4))
