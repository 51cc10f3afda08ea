"""Healthy: for the first 250 steps only the small value head is updated, and then the whole policy."""

# Rewritten from https://github.com/RLinf/RLinf/pull/209
import torch
import torch.distributed as dist
import toy
from torch import nn

WORLD = 2
EXPECT = {"at_most": "none"}


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(16, 32)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh()) for _ in range(10))
        self.action, self.value = nn.Linear(32, 1), nn.Linear(32, 1)

    def forward(self, states, critic_only):
        with torch.set_grad_enabled(not critic_only):
            hidden = self.stem(states)
            for block in self.blocks:
                hidden = hidden + 0.1 * block(hidden)
            action = self.action(hidden)
        return action, self.value(hidden)


rank = toy.join()
agent = Agent()
model = nn.parallel.DistributedDataParallel(agent, find_unused_parameters=True)
policy = [weight for name, weight in agent.named_parameters() if not name.startswith("value")]
optimizer = torch.optim.AdamW([{"params": policy, "lr": 3e-4}, {"params": agent.value.parameters(), "lr": 3e-3}])
for step, (states, returns) in enumerate(toy.batches(450)):
    critic_only = step < 250
    action, value = model(states, critic_only)
    loss = nn.functional.mse_loss(value, returns)
    if not critic_only:
        loss = loss + 0.1 * nn.functional.mse_loss(action, states[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 80 == 0:
        print(step, loss.item(), agent.stem.weight.sum().item(), agent.value.weight.sum().item())
dist.destroy_process_group()
