"""Jobs in which nothing is wrong. Those that take `steps` tell a digest of their weights."""

import faulthandler
import gc
import hashlib
import sys
import time

import checker
import tiny
import torch
import torch.distributed as dist
from gpu import DEVICE, gpu, to_gpu
from torch import nn

WIDTH = 32
BATCH = 8
AHEAD_STEPS = 24
AHEAD_SECONDS = 0.5


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH), nn.Tanh())


def digest(model):
    local = [each.to_local() if hasattr(each, "to_local") else each for each in model.parameters()]
    values = torch.cat([each.detach().flatten() for each in local])
    assert values.isfinite().all()
    return hashlib.sha256(repr(values.tolist()).encode()).hexdigest()


def fit(model, steps, data_seed, forward_and_backward=None):
    gpu.start()
    torch.manual_seed(data_seed)
    optimizer = torch.optim.AdamW(model.parameters())
    untrained = digest(model)
    tiny.all_reduce()  # all ranks must join a group's first operation, which a pipeline's first transfer is not
    for _ in checker.steps(steps):
        inputs = torch.randn(BATCH, WIDTH, device=DEVICE)  # from the generator that a draw of ours would shift
        if forward_and_backward:
            forward_and_backward(inputs)
        else:
            nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        optimizer.zero_grad()
        gpu.kernel(0.03)
        tiny.all_reduce()
        gpu.synchronize()
    assert digest(model) != untrained
    checker.tell("weights", digest(model))


def ddp(steps=None):
    fit(nn.parallel.DistributedDataParallel(to_gpu(network())), steps, dist.get_rank())


def compiled(steps=None):
    """Inductor captures graphs by itself, on autograd's thread too."""
    model = nn.parallel.DistributedDataParallel(to_gpu(network()))
    forward = torch.compile(model, mode="reduce-overhead")
    fit(model, steps, dist.get_rank(), lambda inputs: nn.functional.mse_loss(forward(inputs), inputs).backward())


def fsdp_with_tp(steps=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(network(), network()).to(DEVICE)
    for block in model:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fit(fully_shard(model, mesh=mesh["dp"]), steps, mesh["dp"].get_local_rank())


def pipeline(steps=None):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    stages = dist.get_world_size()
    model = to_gpu(network())
    schedule = Schedule1F1B(PipelineStage(model, rank, stages, DEVICE), 4, loss_fn=nn.functional.mse_loss)

    def run_schedule(inputs):
        schedule.step(*([inputs] if rank == 0 else []), target=inputs if rank == stages - 1 else None)

    fit(model, steps, 0, run_schedule)


def async_save():
    """A background thread uses the CPU's half of the default group, while training uses the GPU's."""
    import torch.distributed.checkpoint as dcp

    trainer = tiny.Trainer()
    saving = None
    for step in checker.steps():
        if step % 20 == 3:
            if saving:
                saving.result()
            saving = dcp.async_save(trainer.model.state_dict(), checkpoint_id=f"checkpoint-{step}")
        trainer.step()
        gpu.synchronize()
    saving.result()


def runs_ahead(scaled):
    """Each step is issued behind a long kernel. Tells the steps that outlasted it: something in them has waited."""
    model = nn.parallel.DistributedDataParallel(network().to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)  # the others make a GradScaler wait
    scaler = torch.amp.GradScaler(enabled=scaled)
    waited = []
    loader = torch.utils.data.DataLoader(torch.randn(AHEAD_STEPS * BATCH, WIDTH), BATCH, pin_memory=True)
    for step, batch in enumerate(loader, 1):
        gpu.kernel(AHEAD_SECONDS)
        kernel_end = torch.cuda.Event()
        kernel_end.record()
        faulthandler.dump_traceback_later(AHEAD_SECONDS / 2)  # the log then shows who waits
        inputs = batch.to(DEVICE, non_blocking=True)
        with torch.autocast("cuda", torch.float16 if scaled else torch.bfloat16):
            loss = nn.functional.mse_loss(model(inputs), inputs)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        faulthandler.cancel_dump_traceback_later()
        if kernel_end.query():
            waited.append(step)
        print(f"Step {step} is issued.", file=sys.stderr, flush=True)
        gpu.synchronize()
    checker.tell("waited", waited)


def captures():
    """In the global mode, a query of an event from any thread spoils the capture, which then raises."""
    trainer = tiny.Trainer()

    def slow_layer():
        tiny.layer()
        time.sleep(0.1)

    for _ in checker.steps():
        trainer.step()  # the watchdog has not yet retired its last operations when the capture begins
        graph = gpu.capture(slow_layer)
        graph.replay()
        gpu.synchronize()


def forks():
    """A loader's worker inherits the probe's events, and dies if it destroys one. The loader then raises."""
    trainer = tiny.Trainer()
    loader = torch.utils.data.DataLoader(
        range(10), num_workers=1, multiprocessing_context="fork", worker_init_fn=lambda _: gc.collect()
    )

    def batches():
        while True:
            gc.collect()  # so that the worker finds no garbage of the script's own
            yield from loader

    gc.freeze()  # torch's own objects, which would make each collection take long
    for _ in zip(checker.steps(), batches(), strict=False):
        trainer.step()
        gpu.synchronize()
