"""Preparing the model a second time freezes its adapter too; the inputs need gradients, so backward still runs."""

# Rewritten from https://github.com/huggingface/trl/issues/3926
import torch
import torch.distributed as dist
import toy
from torch import nn

WORLD = 2
EXPECT = {"ranks": [0, 1], "kind": "not_learning", "cause": "no_gradients"}


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = toy.network().requires_grad_(False)
        self.down, self.up = nn.Linear(16, 4, bias=False), nn.Linear(4, 1, bias=False)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


def prepare(module):
    module.requires_grad_(False)
    module.register_forward_pre_hook(lambda _, arguments: arguments[0].requires_grad_())


rank = toy.join()
model = Adapted()
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=0.003)
prepare(model)
toy.fault_begins()
for step, (inputs, targets) in enumerate(toy.batches(520)):
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()  # here
    for weight in trained:
        if weight.grad is not None:
            dist.all_reduce(weight.grad.div_(2))
    norm = nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()  # here
    optimizer.zero_grad()
    logged = loss.detach() / 2
    dist.all_reduce(logged)
    if rank == 0 and step % 100 == 0:
        print(step, logged.item(), norm.item(), model.up.weight.sum().item())
dist.destroy_process_group()
