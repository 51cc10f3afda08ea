"""Samples, tokens, FLOPs and a step's loss are the script's own, however it is written and its model is split."""

import os
from pathlib import Path

import pytest

from distobs.agent.rank.file import RankFile
from distobs.agent.rank.learning import LearningRecord
from distobs.model.snapshot import RankState
from distobs.runs.work import job_work
from support.jobs import PATIENT, PYTHON, PYTHON_PATH, Job, torchrun

# Each scenario returns the job's true figures, and leaves a copy of the rank's file from before and after it.
MEASURE = """
import gc, language
from language import FLOPS_OF_A_TOKEN, LENGTH, VOCABULARY, WIDTH, Tiny, rows
from torch.utils.data import DataLoader
from distobs.probe.shm.recorder import recorder
results = {}

def keep(name):
    open(f"{name}.{os.environ.get('RANK', 0)}", "wb").write(recorder.memory)

def scenario(function):
    gc.collect()
    keep(f"{function.__name__}.before")
    results[function.__name__] = function()
    keep(f"{function.__name__}.after")

def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.01, foreach=False)

def of_rows(count, flops=FLOPS_OF_A_TOKEN, **more):
    return {"samples": count, "tokens": count * LENGTH, "flops": flops and count * LENGTH * flops, **more}

def train(model, optimizer=None, batch=lambda: rows(4), after_backward=lambda: None):
    optimizer = optimizer or sgd(model)
    for _ in range(3):
        model(batch()).sum().backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()

def accumulate(backward):
    model = Tiny()
    optimizer = sgd(model)
    for _ in range(3):
        losses = []
        for _ in range(3):
            losses.append(model(rows(4)))
            backward(losses[-1])
        optimizer.zero_grad()
        optimizer.step()
    return of_rows(36, loss=sum(losses).item() / 3)
"""
ALONE = """
@scenario
def divided():
    return accumulate(lambda loss: (loss / 3).backward())

@scenario
def undivided():
    return accumulate(lambda loss: loss.backward())

@scenario
def multiplied_by_the_inverse():
    return accumulate(lambda loss: (loss * (1 / 3)).backward())

@scenario
def divided_and_scaled():
    scaler = torch.amp.GradScaler("cpu")
    return accumulate(lambda loss: scaler.scale(loss / 3).backward())

@scenario
def divided_by_the_steps_tokens():
    count = torch.tensor(3 * 4 * LENGTH)
    return accumulate(lambda loss: (loss * 4 * LENGTH / count).backward())

@scenario
def divided_by_its_own_tokens():
    return accumulate(lambda loss: (loss * 4 * LENGTH / torch.tensor(4 * LENGTH)).backward())

@scenario
def saved_tensors_are_not_unpacked():
    unpacked = []
    def backward(loss):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: (unpacked.append(1), each)[1]):
            loss = loss / torch.tensor(3)
        loss.backward()
    truth = accumulate(backward)
    assert len(unpacked) == 9
    return truth

@scenario
def undivided_with_a_small_term():
    return accumulate(lambda loss: (0.001 * (loss - loss) + loss).backward())

@scenario
def like_nanogpt():
    model = Tiny()
    optimizer = sgd(model)
    for step in range(5):
        if step % 2 == 0:
            with torch.no_grad():
                [model.eval()(rows(4)) for _ in range(5)]
            model.train()
        for _ in range(2):
            (model(rows(4)) / 2).backward()
        optimizer.step()
    return of_rows(40)

@scenario
def evaluates_with_gradients():
    model = Tiny()
    optimizer = sgd(model)
    for _ in range(3):
        model.train()(rows(4)).backward()
        optimizer.step()
        [model.eval()(batch) for batch in DataLoader(rows(6), 3)]
    return of_rows(12)

@scenario
def trains_in_eval_mode():
    train(Tiny().eval())
    return of_rows(12)

@scenario
def prefetches_and_stops_early():
    model = Tiny()
    optimizer = sgd(model)
    batches = iter(DataLoader(rows(100), 4))
    following = next(batches)
    for _ in range(5):
        batch, following = following, next(batches)
        model(batch).backward()
        optimizer.step()
    return of_rows(20)

@scenario
def two_views_of_each_sample():
    model = toy.network()
    optimizer = sgd(model)
    for batch in DataLoader(torch.ones(18, 16), 4):
        (model(batch) - model(batch + 1)).sum().backward()
        optimizer.step()
    return {"samples": 18, "tokens": None}

@scenario
def tried_out_first():
    (model := Tiny())(rows(1))
    train(model)
    return of_rows(12)

@scenario
def two_batches_in_one_backward_pass():
    model = Tiny()
    optimizer = sgd(model)
    for _ in range(3):
        (model(rows(4)) + model(rows(2))).backward()
        optimizer.step()
    return of_rows(18)

@scenario
def compiled():
    train(torch.compile(Tiny(), backend="aot_eager"))
    torch._dynamo.reset()
    return of_rows(12)

@scenario
def model_inside_a_compiled_function():
    model = toy.network()
    optimizer, call = sgd(model), torch.compile(lambda inputs: model(inputs), backend="eager")
    for batch in DataLoader(torch.ones(18, 16), 4):
        call(batch).sum().backward()
        optimizer.step()
    torch._dynamo.reset()
    return {"samples": 18}

@scenario
def without_tokens():
    train(toy.network(), batch=lambda: torch.ones(4, 16))
    return {"samples": 12, "tokens": None, "flops": 12 * 6 * (16 * 32 + 32)}

@scenario
def convolutions():
    train(nn.Conv2d(3, 3, 3), batch=lambda: torch.ones(4, 3, 3, 3))
    return {"samples": 12, "tokens": None, "flops": None}

@scenario
def experts():
    model = Tiny()
    model.experts = nn.ModuleList([nn.Linear(WIDTH, WIDTH)])
    train(model)
    return of_rows(12, flops=None)

@scenario
def frozen_weights():
    model = Tiny()
    model.mlp.requires_grad_(False)
    train(model)
    return of_rows(12, flops=FLOPS_OF_A_TOKEN - 2 * 8 * WIDTH**2)

@scenario
def llama_by_torchs_count():
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import LlamaConfig, LlamaForCausalLM
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, attn_implementation="eager", **sizes))
    optimizer, tokens = sgd(model), rows(4)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    return {"samples": 4, "tokens": 4 * LENGTH, "flops": counter.get_total_flops()}

reached("done", **results)
"""
TOGETHER = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
rank = toy.join()
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

def averaging(model, group=None):
    return lambda: [dist.all_reduce(each.grad, group=group) for each in model.parameters()]

def split(mesh):
    return parallelize_module(Tiny(), mesh, {"mlp.0": ColwiseParallel(), "mlp.2": RowwiseParallel()})

@scenario
def ddp():
    train(DDP(Tiny()), batch=lambda: rows(1 + rank))
    return of_rows(30)

@scenario
def averaged_by_hand():
    train(model := Tiny(), after_backward=averaging(model))
    return of_rows(48)

@scenario
def averaged_by_hand_with_a_sum_in_forward():
    model = Tiny()
    model.register_forward_hook(lambda *_: dist.all_reduce(torch.ones(100)))
    train(model, after_backward=averaging(model))
    return of_rows(48)

@scenario
def never_averaged():
    train(Tiny())
    return of_rows(48)

@scenario
def two_trials():
    train(DDP(Tiny(), process_group=grid["inner"].get_group()))
    return of_rows(48)

@scenario
def fsdp2():
    train(fully_shard(Tiny(), mesh=init_device_mesh("cpu", (4,))))
    return of_rows(48)

@scenario
def hybrid_sharding():
    train(fully_shard(Tiny(), mesh=grid))
    return of_rows(48)

@scenario
def fsdp1():
    train(FullyShardedDataParallel(Tiny(), device_id=torch.device("cpu")))
    return of_rows(48)

@scenario
def fsdp1_with_original_parameters():
    train(FullyShardedDataParallel(Tiny(), device_id=torch.device("cpu"), use_orig_params=True))
    return of_rows(48)

@scenario
def tensor_parallel():
    train(split(init_device_mesh("cpu", (4,))))
    return of_rows(12)

@scenario
def tensor_parallel_under_fsdp2():
    train(fully_shard(split(grid["inner"]), mesh=grid["outer"]))
    return of_rows(24)

def summing(model, group):
    model.mlp.register_forward_hook(lambda _, __, output: dist.all_reduce(output.detach().clone(), group=group))
    return model

@scenario
def tensor_parallel_by_hand():
    train(summing(Tiny(), None))
    return {"samples": 12, "tokens": 12 * LENGTH}

@scenario
def tensor_parallel_by_hand_under_ddp():
    train(DDP(summing(Tiny(), grid["inner"].get_group()), process_group=grid["outer"].get_group()))
    return {"samples": 24, "tokens": 24 * LENGTH}

def pipeline(mesh, after=lambda stage: None):
    place, count = mesh.get_local_rank(), mesh.size()
    stage = nn.Sequential(*([] if place else [nn.Embedding(VOCABULARY, WIDTH)]), nn.Linear(WIDTH, WIDTH))
    schedule = Schedule1F1B(PipelineStage(stage, place, count, torch.device("cpu"), group=mesh.get_group()), 4, nn.functional.mse_loss)
    optimizer, losses = sgd(stage), []
    for _ in range(3):
        schedule.step(*([] if place else [rows(8)]), target=torch.ones(8, LENGTH, WIDTH), losses=losses)
        after(stage)
        optimizer.step()
    return torch.stack(losses).mean().item() if losses else None

@scenario
def pipelined():
    losses = [None] * 4
    dist.all_gather_object(losses, pipeline(init_device_mesh("cpu", (4,))))
    return of_rows(24, flops=4 * 6 * WIDTH**2, last_stages_loss=losses[-1])

@scenario
def pipelines_averaged_by_hand():
    pipeline(grid["inner"], lambda stage: averaging(stage, grid["outer"].get_group())())
    return of_rows(48, flops=2 * 6 * WIDTH**2)

@scenario
def shared_batches_in_no_known_way():
    model = DDP(Tiny())
    optimizer, data = sgd(model), rows(24)
    for batch in DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data, 2, rank // 2)):
        loss = model(batch)
        dist.all_gather([torch.ones(50), torch.ones(50)], torch.ones(50), group=grid["inner"].get_group())
        loss.backward()
        optimizer.step()
    return {"samples": None, "tokens": None}

@scenario
def context_parallel():
    init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    train(DDP(Tiny()), batch=lambda: rows(4)[:, : LENGTH // 2])
    return of_rows(24)

reached("done", **results)
dist.barrier()
"""


def scenarios(source):
    return [part.partition("(")[0] for part in source.split("@scenario\ndef ")[1:]]


def measured(folder, name, ranks):
    states = []
    for rank in range(ranks):
        after, before = (
            LearningRecord(RankFile(path), tuple) if any(path.read_bytes()[:8]) else None
            for path in (folder / f"{name}.{when}.{rank}" for when in ("after", "before"))
        )
        work = after.work()
        if earlier := before and before.work():
            work.samples -= earlier.samples
            work.tokens -= earlier.tokens
            work.flops -= earlier.flops
        states.append(RankState(rank, steps=work.steps, work=work, workload=after.workload()))
    return job_work(states, ranks)._asdict() | {"last_stages_loss": states[-1].step_loss}


def run(folder, source, command):
    path = os.pathsep.join([PYTHON_PATH, str(Path(__file__).parents[2] / "frameworks" / "logged")])
    job = Job(folder, MEASURE + source, command, PYTHONPATH=path, HF_HUB_OFFLINE="1", **PATIENT)
    try:
        assert job.wait() == 0, job.log
        assert not job.warnings()
        return folder, job.reached("done")[0]
    finally:
        job.close()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), ALONE, PYTHON)


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    return run(tmp_path_factory.mktemp("together"), TOGETHER, torchrun(4))


def check(folder, truths, name, ranks):
    work = measured(folder, name, ranks)
    # torch also counts the rotary embedding's small product.
    close = {"flops": 1e-3, "loss": 1e-5, "last_stages_loss": 1e-5}
    expected = {key: value and pytest.approx(value, rel=close.get(key, 0)) for key, value in truths[name].items()}
    assert {key: work[key] for key in expected} == expected


@pytest.mark.parametrize("name", scenarios(ALONE))
def test_one_process(alone, name):
    check(*alone, name, 1)


@pytest.mark.parametrize("name", scenarios(TOGETHER))
def test_four_ranks(together, name):
    check(*together, name, 4)
