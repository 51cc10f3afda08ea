"""Healthy: a model-parallel chat. Rank 0 waits in input() for up to 10 s, and its peer waits for the prompt."""

# Rewritten from https://github.com/meta-llama/llama/issues/162
import os
import threading
import time

import torch
import torch.distributed as dist
import toy

WORLD = 2
EXPECT = {"at_most": "none"}
SETTINGS = {"DISTOBS_HANG_AFTER": "6", "DISTOBS_ABORT_AFTER": "1"}


def user(keyboard):
    for pause, text in [(2, "hello"), (5, "tell me more"), (10, "and then"), (4, "thanks"), (4, "quit")]:
        time.sleep(pause)
        os.write(keyboard, f"{text}\n".encode())


rank = toy.join()
model = toy.network().eval()
if rank == 0:
    terminal, keyboard = os.pipe()
    os.dup2(terminal, 0)
    threading.Thread(target=user, args=(keyboard,), daemon=True).start()
while True:
    prompts = [input("User: ") if rank == 0 else ""]
    dist.broadcast_object_list(prompts, 0)
    if prompts[0] == "quit":
        break
    state = torch.full((1, 16), len(prompts[0]) / 10)
    with torch.no_grad():
        for _ in range(5 * len(prompts[0])):
            logits = model(state)
            time.sleep(0.03)
            dist.all_reduce(logits)
            state = torch.cat([state[:, 1:], logits.tanh()], 1)
    if rank == 0:
        print("Model:", state.sum().item())
dist.destroy_process_group()
