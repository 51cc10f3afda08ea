"""Healthy: as in GRPO, the loss starts at zero and rises with its KL term for the whole run, while rewards improve."""

# Rewritten from https://github.com/huggingface/trl/issues/2703
import copy

import torch
import torch.distributed as dist
import toy
from torch import nn

WORLD = 2
EXPECT = {"at_most": "none"}

STEPS = 500
rank = toy.join()
model, _ = toy.ddp(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)))
reference = copy.deepcopy(model.module).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: min(1.0, count / 200))
torch.manual_seed(1 + rank)
for step, (prompts, _) in enumerate(toy.batches(STEPS)):
    scores = model(prompts).log_softmax(1)
    answers = torch.multinomial(scores.detach().exp(), 8, replacement=True)
    rewards = (answers == prompts[:, :4].argmax(1, keepdim=True)).float()
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    chosen = scores.gather(1, answers)
    gap = reference(prompts).log_softmax(1).gather(1, answers) - chosen
    loss = (0.04 * (gap.exp() - gap - 1) - (chosen - chosen.detach()).exp() * advantages).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if rank == 0 and step % 60 == 0:
        print(step, loss.item(), rewards.mean().item())
dist.destroy_process_group()
