"""The dumper and `distobs diff` together, on a real model and on real sharded jobs."""

import copy
import json
import os

import pytest
import torch
from click.testing import CliRunner

from distobs.cli.main import main
from distobs.dumper.core import Dumper
from support.jobs import Job, torchrun
from support.tiers import slow_to_start

MODEL = "distilbert/distilgpt2"
SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from distobs.dumper.core import Dumper

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(33), nn.Linear(33, 64), nn.Linear(64, 33)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

def train(name, shard=lambda model: None):
    torch.manual_seed(0)
    model = Model()
    shard(model)
    dumper = Dumper(environ={})
    dumper.configure(enable=True, dir=".", exp_name=name, enable_output_console=False, non_intrusive_mode="all",
                     enable_model_value=True, enable_model_grad=True)
    dumper.register_non_intrusive_dumper(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(4, 33)).square().mean().backward()
        dumper.dump_model(model)
        optimizer.step()
        dumper.step()
    dumper.close()
    return model

def tensor_parallel(model):
    for layer in model.layers:
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

def faulty(model):
    tensor_parallel(model)
    with torch.no_grad():
        model.layers[1].down.weight.to_local().mul_(1.01 if dist.get_rank() == 1 else 1)

def fsdp(model):
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)

if "RANK" not in os.environ:
    whole = train("one")
    os.mkdir("theirs-one")
    torch.save({"value": whole.layers[0].up.weight, "meta": {}}, "theirs-one/step=0___rank=0___dump_index=1___name=w.pt")
else:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    weight = train("tp", tensor_parallel).layers[0].up.weight
    train("faulty", faulty)
    train("fsdp", fsdp)
    # SGLang saves a DTensor as it is.
    os.makedirs("theirs-tp", exist_ok=True)
    torch.save({"value": weight, "meta": {}}, f"theirs-tp/step=0___rank={dist.get_rank()}___dump_index=1___name=w.pt")
    dist.destroy_process_group()
"""


def diff(*arguments):
    result = CliRunner().invoke(main, ["diff", *map(str, arguments), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture(scope="module")
@slow_to_start
def gpt2_runs(tmp_path_factory):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{MODEL} cannot be had: {error}")
    folder, changed = tmp_path_factory.mktemp("gpt2"), copy.deepcopy(model)
    with torch.no_grad():
        changed.transformer.h[3].mlp.c_fc.weight.mul_(1.001)
    for name, each in (("first", model), ("again", model), ("changed", changed)):
        for stats_only in (False, True):
            dumper = Dumper(environ={})
            dumper.configure(enable=True, dir=str(folder), exp_name=name + "-stats" * stats_only, stats_only=stats_only)
            dumper.configure(non_intrusive_mode="all", enable_output_console=False)
            hooks = dumper.register_non_intrusive_dumper(each)
            with torch.no_grad():
                each(**tokenizer("The first tensor that differs is", return_tensors="pt"))
            hooks.remove()
            dumper.close()
    return folder


@pytest.mark.parametrize(("a", "b"), [("", ""), ("-stats", "-stats"), ("", "-stats")])
def test_a_slightly_changed_layer_of_distilgpt2_is_traced_and_a_rerun_passes(gpt2_runs, a, b):
    code, same = diff(gpt2_runs / f"first{a}", gpt2_runs / f"again{b}")
    assert code == 0 and same["compared"] > 100
    code, found = diff(gpt2_runs / f"first{a}", gpt2_runs / f"changed{b}")
    first = found["first_divergence"]
    assert (code, first["module"], first["layer"], first["step"]) == (1, "transformer.h.3.mlp.c_fc", "3", 0)
    assert first["name"].endswith(".output") and first["agreed_before"] > 50


@pytest.fixture(scope="module")
def sharded_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for command in ({}, {"command": torchrun(2)}):
        job = Job(folder, SHARDED, watched=False, **command)
        try:
            assert job.wait() == 0, job.log
        finally:
            job.close()
    return folder


@pytest.mark.parametrize(("a", "b"), [("one", "tp"), ("tp", "one"), ("one", "fsdp"), ("tp", "fsdp")])
def test_a_sharded_run_agrees_with_one_rank(sharded_runs, a, b):
    code, found = diff(sharded_runs / a, sharded_runs / b)
    assert code == 0, [tensor for tensor in found["tensors"] if tensor["status"] not in ("identical", "close")][:3]
    joined = {tensor["kind"] for tensor in found["tensors"] if [0, 1] in (tensor["ranks_a"], tensor["ranks_b"])}
    assert found["compared"] > 100 and joined >= {"param", "param_grad"}


def test_a_fault_in_one_ranks_shard_is_traced(sharded_runs):
    runs = sharded_runs / "one", sharded_runs / "faulty"
    code, found = diff(*runs)
    assert (code, found["first_divergence"]["module"]) == (1, "layers.1.down")
    weight = diff(*runs, "--filter", "^param__")[1]["first_divergence"]
    assert (weight["name"], weight["worst"]["rank"]) == ("param__layers.1.down.weight", 1)


def test_the_replicated_parameters_of_a_tensor_parallel_run_agree(sharded_runs):
    code, found = diff(sharded_runs / "tp", "--across-ranks", "--filter", "^param__")
    assert code == 0
    assert {tensor["name"].split(".", 2)[2] for tensor in found["tensors"]} == {"norm.weight", "norm.bias", "down.bias"}


def test_a_dtensor_that_was_saved_as_it_is_is_put_together_too(sharded_runs):
    code, found = diff(sharded_runs / "theirs-one", sharded_runs / "theirs-tp")
    assert (code, found["tensors"][0]["ranks_b"]) == (0, [0, 1])


def test_the_dumpers_layouts_and_modes_agree_with_each_other(tmp_path):
    def run(name, older=False, loss=0.5, **settings):
        dumper = Dumper(environ={})
        settings |= {"partial_name" if older else "exp_name": name}
        dumper.configure(
            enable=True, dir=str(tmp_path / name), enable_grad=True, enable_output_console=False, **settings
        )
        for step in range(2):
            if older:
                dumper.on_forward_pass_start()
            x = torch.ones(3, requires_grad=True)
            for layer in range(2):
                dumper.set_ctx(layer_id=layer)
                dumper.dump("../a___b", x := x * (step + 2), shape=(1, 2), rank="mine")
            dumper.set_ctx(layer_id=None)
            dumper.dump("loss", loss)
            x.sum().backward()
            if not older:
                dumper.step()
        dumper.close()
        return tmp_path / name

    plain, bare = run("plain"), run("bare")
    next(bare.glob("*/*.jsonl")).unlink()
    rounded = run("rounded", loss=0.5 + 1e-8, stats_only=True)
    for other in (bare, rounded, run("older", True), run("older-stats", True, stats_only=True)):
        for code, found in (diff(plain, other), diff(other, plain)):
            assert (code, found["compared"]) == (0, 10), other
    assert diff(rounded, run("worse", loss=0.6, stats_only=True))[1]["first_divergence"]["name"] == "loss"
