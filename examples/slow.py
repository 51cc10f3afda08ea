"""Trains with DDP, several times more slowly than it could. docs/tutorial.md finds the reason and fixes it."""

import torch
import torch.distributed as dist
from stripes import Stripes, classifier
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def main():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(classifier())
    optimizer = torch.optim.Adam(model.parameters())
    data = Stripes(9600, read_seconds=0.004)
    loader = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))
    for images, labels in loader:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
