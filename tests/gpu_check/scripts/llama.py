"""A Llama of 540 million weights that times itself on the GPU, for distobs's figures to be compared with."""

import time
from itertools import pairwise

import checker
import torch
from gpu import DEVICE, gpu
from transformers import LlamaConfig, LlamaForCausalLM

BATCH = 8
LENGTH = 1024
WIDTH = 2048
LAYERS = 8
WARM_UP_STEPS = 10


class Texts(torch.utils.data.Dataset):
    """Each batch takes `pause` seconds to make."""

    def __init__(self, steps, pause):
        self._steps = steps
        self._pause = pause

    def __len__(self):
        return self._steps * BATCH

    def __getitem__(self, index):
        if index % BATCH == 0:
            time.sleep(self._pause)
        return (torch.arange(LENGTH) * 7 + index) % 1000


def stamp():
    event = gpu.Event(enable_timing=True)
    event.record()
    return event


def seconds(began, ended):
    return began.elapsed_time(ended) / 1000


def train(steps, pause):
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=WIDTH, intermediate_size=5632, num_hidden_layers=LAYERS, num_attention_heads=16, use_cache=False
    )
    with DEVICE:
        llama = LlamaForCausalLM(config)
    model = torch.nn.parallel.DistributedDataParallel(llama)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    begins = []
    ends = []
    for batch in torch.utils.data.DataLoader(Texts(steps, pause), BATCH, pin_memory=True):
        begins.append(stamp())
        tokens = batch.to(DEVICE, non_blocking=True)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(stamp())
    gpu.synchronize()
    weights = sum(layer.weight.numel() for layer in llama.modules() if isinstance(layer, torch.nn.Linear))
    free, total = torch.cuda.mem_get_info()
    own = {
        "tokens": steps * BATCH * LENGTH,
        "flops": steps * BATCH * LENGTH * (6 * weights + 12 * LAYERS * WIDTH * LENGTH),
        "seconds": seconds(begins[0], ends[-1]),
        "training": sum(map(seconds, begins, ends)),
        "steps": [seconds(*pair) for pair in pairwise(ends[WARM_UP_STEPS:])],
        "first_step": seconds(begins[0], ends[0]),
        "peak_allocated": torch.cuda.max_memory_allocated(),
        "used": total - free,
    }
    checker.tell("own", own)
