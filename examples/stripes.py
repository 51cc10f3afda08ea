"""The data and the model that the tutorial's two scripts share: noisy stripes, which run either across or down."""

import time

import torch
from torch import nn
from torch.utils.data import Dataset

SIDE = 32


class Stripes(Dataset):
    def __init__(self, size, read_seconds=0.0):
        self.size = size
        self.read_seconds = read_seconds

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.read_seconds)  # stands for reading a file from network storage
        label = index % 2
        stripes = (torch.arange(SIDE) % 2).expand(SIDE, SIDE)
        image = torch.randn(SIDE, SIDE) + 0.5 * (stripes.T if label else stripes)
        return image.unsqueeze(0), label


def classifier():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 2),
    )
