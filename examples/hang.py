"""Trains with DDP, and hangs after the first epoch. docs/tutorial.md finds the reason and fixes it."""

import torch
import torch.distributed as dist
from stripes import Stripes, classifier
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


@torch.no_grad()
def accuracy(model):
    images, labels = next(iter(DataLoader(Stripes(64), batch_size=64)))
    model.eval()
    predicted = model(images).argmax(dim=1)
    model.train()
    return (predicted == labels).float().mean().item()


def main():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(classifier())
    optimizer = torch.optim.Adam(model.parameters())
    data = Stripes(2048, read_seconds=0.004)
    sampler = DistributedSampler(data)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(data, batch_size=8, sampler=sampler):
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: accuracy {accuracy(model):.0%}")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
