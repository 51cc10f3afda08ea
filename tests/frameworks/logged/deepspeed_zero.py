"""DeepSpeed's engine with two parameter groups and accumulation. After the last step, rank 1 hangs."""

import csv
import os
import threading
from pathlib import Path

import deepspeed
import language
import torch

from support.steering import reached

STEPS, STAGE, HALF = 25, int(os.environ["ZERO_STAGE"]), "ZERO_FP16" in os.environ
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes half a minute to build
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for instructions that only make it faster
deepspeed.init_distributed("gloo")
model = language.Tiny()
groups = [{"params": [each for each in model.parameters() if each.dim() == size]} for size in (2, 1)]
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "torch_adam": True}},
    "zero_optimization": {"stage": STAGE, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
    "fp16": {"enabled": HALF, "initial_scale_power": 20},  # so large that the first steps overflow
    "csv_monitor": {"enabled": True, "output_path": "monitor", "job_name": "job"},
    "steps_per_print": 1,
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
torch.manual_seed(0)  # the ranks read the same rows, as the monitor has only rank 0's loss
for tokens in torch.utils.data.DataLoader(language.rows(1000), batch_size=4):
    loss = engine(tokens)
    if engine.global_steps == STEPS:
        logged = {"steps": STEPS, "samples": engine.global_samples, "skipped": engine.skipped_steps}
        logged["flops"] = engine.global_samples * language.LENGTH * language.FLOPS_OF_A_TOKEN
        if engine.global_rank == 0:
            (path,) = Path("monitor").rglob("*train_loss.csv")
            loss_row = list(csv.reader(path.read_text().splitlines()))[-1]
            reached("done", loss=float(loss_row[1]), tokens=engine.global_samples * language.LENGTH, **logged)
        else:
            threading.Event().wait()
    engine.backward(loss)
    engine.step()
    if engine.micro_steps == 20 and STAGE < 3:  # an evaluation that forgets no_grad()
        engine.eval()
        engine(tokens)
        engine.train()
