"""Jobs in which rank 1 fails. A line that a finding must name is marked `# here`."""

import itertools
import math
import time

import checker
import tiny
import torch
import torch.distributed as dist
from gpu import gpu, ones, to_gpu

CULPRIT = 1
FAULT_STEP = 10
LONG_SECONDS = 600


def in_synchronize(loss):
    gpu.synchronize()


def in_item(loss):
    loss.item()


def in_empty_cache(loss):
    gpu.empty_cache()


def in_a_full_queue(loss):
    """The host runs ahead until a launch blocks."""


def strikes(step):
    if step != FAULT_STEP or dist.get_rank() != CULPRIT:
        return False
    checker.tell("fault")
    return True


def train(step_function, waits=None):
    """`waits` says, by rank, where it waits for its GPU from the step of the fault on."""
    wait = globals()[(waits or {}).get(str(dist.get_rank()), "in_synchronize")]
    for step in itertools.count(1):
        loss = step_function(step)
        (wait if step >= FAULT_STEP else in_synchronize)(loss)


def train_until(fault, waits=None):
    trainer = tiny.Trainer()

    def train_step(step):
        if strikes(step):
            fault()
        return trainer.step()

    train(train_step, waits)


def sleep():
    time.sleep(LONG_SECONDS)  # here


def host_asleep(waits=None):
    train_until(sleep, waits)


def long_kernel(waits):
    train_until(lambda: gpu.kernel(LONG_SECONDS), waits)


def illegal_access():
    train_until(gpu.access_illegally)


def out_of_memory():
    train_until(gpu.run_out_of_memory)


def not_a_number(in_gradient):
    """DDP spreads it to every rank's weights in the same step."""
    model = torch.nn.parallel.DistributedDataParallel(to_gpu(torch.nn.Linear(4, 4)))
    gpu.start()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def train_step(step):
        factor = math.nan if strikes(step) else 1.0
        outputs = model(ones(2, 4))
        if in_gradient:
            outputs.register_hook(lambda gradient: gradient * factor)
        (outputs.square().sum() * (1.0 if in_gradient else factor)).backward()
        optimizer.step()
        optimizer.zero_grad()
        gpu.kernel(0.03)

    train(train_step)


def skipped_collective(waits):
    """Rank 1 goes on to another group. In the same one, NCCL would pair unlike operations, with undefined results."""
    replicas = dist.new_group()
    trainer = tiny.Trainer()

    def reduce_gradients(step):
        if not strikes(step):
            dist.all_reduce(ones(8), group=replicas)  # here

    train(lambda step: trainer.step(reduce_gradients=lambda: reduce_gradients(step)), waits)


def engine_backward():
    """Backward is started as Megatron-LM does, and rank 1 sleeps in it, on autograd's thread."""
    layers = itertools.count(2)

    def backward_layer():
        if strikes(next(layers) / 2):
            sleep()
        tiny.layer()

    def backward(loss):
        torch.autograd.Variable._execution_engine.run_backward(
            tensors=(loss,), grad_tensors=(torch.ones_like(loss),), keep_graph=False, create_graph=False, inputs=(),
            allow_unreachable=True, accumulate_grad=True,
        )  # fmt: skip

    trainer = tiny.Trainer(backward=backward_layer)
    train(lambda _: trainer.step(backward))


def first_send():
    """NCCL connects two ranks inside their first transfer, so rank 0 blocks in a call that should return at once."""
    trainer = tiny.Trainer()

    def train_step(step):
        if strikes(step):
            sleep()
        if step == FAULT_STEP and dist.get_rank() == 0:
            dist.isend(ones(8), CULPRIT)
        return trainer.step()

    train(train_step)


def hang_in_replay():
    """All communication is in a graph, whose replays pass neither torch.distributed nor its recorder."""
    trainer = tiny.Trainer(forward=lambda: graph.replay(), backward=lambda: graph.replay())
    tiny.layer()  # NCCL makes its communicator outside the capture
    graph = gpu.capture(tiny.layer)

    def train_step(step):
        if strikes(step):
            sleep()
        return trainer.step(reduce_gradients=graph.replay)

    train(train_step)
