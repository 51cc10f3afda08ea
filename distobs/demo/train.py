"""An ordinary DDP script, which does not import distobs, with a fault on request."""

import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 32
STEP_SECONDS = 0.05
FAULTY_RANK = 2
FAULTY_STEP = 40


class Points(Dataset[tuple[Tensor, Tensor]]):
    """Random points, and a function of them to learn."""

    def __init__(self, batches: int, delay: float) -> None:
        self.inputs = torch.randn(batches * BATCH_SIZE, 32)
        self.delay = delay

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if index % BATCH_SIZE == 0:
            time.sleep(self.delay)  # as if it read from a disk
        return self.inputs[index], self.inputs[index, :4].sum(0, keepdim=True).tanh()


class Busy(nn.Module):
    """Takes as long as a larger model would, and leaves the machine's cores free."""

    def forward(self, inputs: Tensor) -> Tensor:
        time.sleep(0.9 * STEP_SECONDS)
        return inputs


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, targets: Tensor, mask: Tensor
) -> Tensor:
    optimizer.zero_grad()
    loss: Tensor = ((model(inputs) - targets).square() * mask).sum() / mask.sum()
    loss.backward()
    optimizer.step()
    return loss.detach()


def main(seconds: float, fault: str) -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    own_fault = fault if rank == FAULTY_RANK else "none"
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), Busy(), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    timed_steps = int(seconds / STEP_SECONDS)
    steps = {"hang": FAULTY_STEP, "nan": 3 * FAULTY_STEP}.get(fault, timed_steps)
    if fault in ("straggler", "slow-input"):
        steps //= 3
    batches = steps - 1 if own_fault == "hang" else steps
    reads_slowly = own_fault == "straggler" or fault == "slow-input"
    data = Points(batches, 2 * STEP_SECONDS if reads_slowly else 0.0)

    for step, (inputs, targets) in enumerate(DataLoader(data, batch_size=BATCH_SIZE), 1):
        if step == FAULTY_STEP and own_fault == "crash":
            inputs = inputs[:, 1:]
        mask = torch.full_like(targets, 0.0 if step == FAULTY_STEP and own_fault == "nan" else 1.0)
        loss = train_step(model, optimizer, inputs, targets, mask)
        if rank == 0 and step % 20 == 0:
            print(f"step {step:4}/{steps}  loss {loss:.4f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    main(float(sys.argv[1]), sys.argv[2])
