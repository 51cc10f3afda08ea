"""The same training, in two workers of Ray Train."""

from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def each_worker():
    import torch.distributed as dist
    import toy

    model, optimizer = toy.ddp()
    for batch in toy.batches(60):
        toy.train_step(model, optimizer, batch)
    if dist.get_rank() == 1:
        raise KeyError("labels")
    dist.barrier()


scaling = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
TorchTrainer(each_worker, scaling_config=scaling, run_config=RunConfig(storage_path="/tmp/results")).fit()
