"""Steps, forward passes and collectives are counted exactly, however the script is written."""

import pytest

from support.jobs import Job, torchrun

# Each scenario notes how far the rank's counters moved while it ran.
MEASURE = """
import contextlib, gc
from distobs.protocol import layout
from distobs.probe.shm.recorder import recorder
results = {}

def counters():
    names = {"steps": layout.STEPS, "forwards": layout.FORWARDS, "samples": layout.SAMPLES, "epochs": layout.EPOCHS}
    names |= {op: layout.OP_COUNTS + at for at, op in enumerate(layout.COLLECTIVES)}
    names |= {f"{op} bytes": layout.OP_BYTES + at for at, op in enumerate(layout.COLLECTIVES)}
    return {name: recorder.cells[cell] for name, cell in (names | {"wait": layout.PHASE_SECONDS + layout.WAIT}).items()}

def scenario(function):
    gc.collect()
    before = counters()
    function()
    results[function.__name__] = {name: value - before[name] for name, value in counters().items()}
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()

def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.01)

def train(model, optimizer, steps=3):
    for _ in range(steps):
        nn.MSELoss()(model(torch.ones(4, 16)), torch.ones(4, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
"""
ALONE = """
@scenario
def inference():
    model = toy.network().requires_grad_(False)
    with torch.inference_mode():
        for _ in range(3):
            model(torch.ones(4, 16))

torch.optim.SGD([nn.Parameter(torch.ones(1))])

@scenario
def eager():
    train(model := toy.network(), sgd(model))

@scenario
def accumulation():
    model = toy.network()
    optimizer = sgd(model)
    for micro in range(12):
        model(torch.ones(4, 16)).sum().backward()
        if micro % 4 == 3:
            optimizer.step()

@scenario
def compiled():
    train(torch.compile(model := toy.network(), backend="aot_eager"), sgd(model))

@scenario
def compiled_in_place():
    (model := toy.network()).compile(backend="aot_eager")
    train(model, sgd(model))

@scenario
def compiled_function():
    model = toy.network()
    train(torch.compile(lambda inputs: model(inputs), backend="aot_eager"), sgd(model))

@scenario
def compiled_optimizer():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(3):
        model(torch.ones(4, 16)).sum().backward()
        step()

@scenario
def transform_and_teacher_first():
    transform, teacher, model = nn.Dropout(), toy.network(), toy.network()
    optimizer = sgd(model)
    for _ in range(3):
        inputs = transform(torch.ones(4, 16))
        with torch.no_grad():
            targets = teacher(inputs) + teacher(inputs)
        (model(inputs) - targets).sum().backward()
        optimizer.step()

@scenario
def checkpointing():
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(nn.Sequential):
        def forward(self, inputs):
            return checkpoint(self[0], inputs, use_reentrant=False)

    train(model := Checkpointed(toy.network()), sgd(model))

@scenario
def two_optimizers():
    model = toy.network()
    optimizers = [sgd(model[0]), sgd(model[2])]
    for _ in range(3):
        model(torch.ones(4, 16)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()

@scenario
def closure():
    model = toy.network()
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.step(lambda: model(torch.ones(4, 16)).sum().backward())

@scenario
def scaler_skips():
    model, scaler = toy.network(), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    for factor in (1.0, float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(4, 16)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

@scenario
def short_last_batch():
    model = toy.network()
    optimizer = sgd(model)
    for batch in torch.utils.data.DataLoader([{"x": torch.ones(16)}] * 10, batch_size=4):
        model(batch["x"]).sum().backward()
        optimizer.step()

@scenario
def batches_drawn_ahead():
    model = toy.network()
    optimizer = sgd(model)
    train(model, optimizer, 1)
    statistics, evaluation, training = (torch.utils.data.DataLoader(torch.ones(48, 16), 4) for _ in range(3))
    for _ in range(2):
        list(statistics)
        [model(batch) for batch in evaluation]
        batches = iter(training)
        while ahead := [batch for _, batch in zip(range(6), batches)]:
            for batch in ahead:
                model(batch).sum().backward()
            optimizer.step()

reached("done", **results)
"""
TOGETHER = """
import torch.distributed._functional_collectives as functional
from torch.distributed.fsdp import fully_shard
rank = toy.join()

@scenario
def ddp():
    train(*toy.ddp())

@scenario
def compiled_ddp():
    model, optimizer = toy.ddp()
    train(torch.compile(model, backend="aot_eager"), optimizer)

@scenario
def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer
    model, _ = toy.ddp()
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))

@scenario
def fsdp2():
    train(model := fully_shard(toy.network()), sgd(model))

@scenario
def compiled_collective():
    summed = torch.compile(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 1, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        assert summed(torch.ones(5)).tolist() == [3.0] * 5

@scenario
def batched_pairs():
    ops = [dist.P2POp(dist.isend, torch.ones(2), 1 - rank), dist.P2POp(dist.irecv, torch.ones(2), 1 - rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()

reached("done", **results)
dist.barrier()
"""


def run(folder, source, *command):
    job = Job(folder, MEASURE + source, *command)
    try:
        assert job.wait() == 0, job.log
        assert not job.warnings()
        assert "CRITICAL" not in job.log
        return job.reached("done")[0]
    finally:
        job.close()


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), ALONE) | run(
        tmp_path_factory.mktemp("together"), TOGETHER, torchrun(2)
    )


@pytest.mark.parametrize(
    ("scenario", "steps", "forwards"),
    [
        ("inference", 3, 3),
        ("eager", 3, 3),
        ("accumulation", 3, 12),
        ("compiled", 3, 3),
        ("compiled_in_place", 3, 3),
        ("compiled_function", 3, 0),
        ("compiled_optimizer", 3, 3),
        ("transform_and_teacher_first", 3, 3),
        ("checkpointing", 3, 3),
        ("two_optimizers", 3, 3),
        ("closure", 3, 3),
        ("scaler_skips", 3, 3),
        ("ddp", 3, 3),
        ("compiled_ddp", 3, 3),
        ("zero", 3, 3),
        ("fsdp2", 3, 3),
    ],
)
def test_steps_and_forward_passes(counted, scenario, steps, forwards):
    assert (counted[scenario]["steps"], counted[scenario]["forwards"]) == (steps, forwards)


def test_samples_come_from_the_loader_or_else_the_models_input(counted):
    assert (counted["eager"]["samples"], counted["short_last_batch"]["samples"]) == (12, 10)
    assert counted["transform_and_teacher_first"]["samples"] == 12


def test_a_loader_that_is_drawn_a_step_ahead_is_the_one_that_trains(counted):
    assert (counted["batches_drawn_ahead"]["steps"], counted["batches_drawn_ahead"]["epochs"]) == (5, 2)


def test_collectives_of_ddp_fsdp2_compiled_code_and_pairs(counted):
    assert counted["ddp"]["all_reduce"] == 3
    assert (counted["fsdp2"]["all_gather"], counted["fsdp2"]["reduce_scatter"]) == (3, 3)
    assert (counted["compiled_collective"]["all_reduce"], counted["compiled_collective"]["all_reduce bytes"]) == (3, 60)
    assert (counted["batched_pairs"]["send"], counted["batched_pairs"]["recv bytes"]) == (1, 8)
    assert all(counted[name]["wait"] > 0 for name in ("ddp", "fsdp2", "compiled_collective", "batched_pairs"))


def test_an_explicit_step_replaces_the_optimizers(launch):
    job = launch("""
        import distobs
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            for _ in range(3):
                model(torch.ones(4, 16)).sum().backward()
                optimizer.step()
            distobs.step()
        reached("done")
        gate()
    """)
    job.reached("done")
    metrics = job.metrics(lambda metrics: metrics.find("steps_total"))
    assert (metrics.value("steps_total"), metrics.value("step_duration_seconds_count")) == (4, 4)


def test_own_metrics_and_the_scripts_registry_are_exported(launch):
    source = """
        import distobs, prometheus_client
        tokens = distobs.counter("tokens", "Tokens seen.")
        tokens.inc(5, split='a"\\n')
        distobs.start(registry=True)
        tokens.inc(torch.tensor(2), split='a"\\n')
        tokens.inc(-1)
        distobs.histogram("length", buckets=[10, 100]).observe(50)
        prometheus_client.Counter("kept", "Kept by the script.", ["rank"]).labels("x").inc(3)
        for number in range(2000):
            distobs.gauge("wide").set(number, number=number)
        reached("done")
        gate()
    """
    job = launch(source, watched=False)
    job.reached("done")
    metrics = job.metrics(lambda metrics: metrics.find("kept_total"))
    assert metrics.value("tokens_total", rank=0, split='a"\n') == 7
    assert metrics.by("le", "length_bucket") == {"10.0": 0, "100.0": 1, "+Inf": 1}
    assert metrics.value("kept_total", rank=0, exported_rank="x") == 3
    assert len(metrics.find("wide")) == 1000 - 5
    assert metrics.value("user_updates_dropped_total") == 2000 - 995 + 1
    assert len(job.warnings()) == 2


@pytest.mark.quick
def test_an_optimizer_and_scheduler_made_before_start_are_counted(launch):
    source = """
        import distobs
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        distobs.start()
        for _ in range(3):
            for _ in range(2):
                model(torch.ones(4, 16)).sum().backward()
            optimizer.step()
            scheduler.step()
        reached("done")
        gate()
    """
    job = launch(source, watched=False)
    job.reached("done")
    metrics = job.metrics(lambda metrics: metrics.find("steps_total"))
    assert [metrics.value(name) for name in ("steps_total", "forward_passes_total", "learning_rate")] == [3, 6, 0.125]


def test_the_model_is_described_once_in_a_step_also_if_the_first_loss_is_nan(launch):
    """At the second optimizer step nothing has been reduced since the first, which says nothing about the job."""
    job = launch(
        """
        import distobs
        from distobs.probe.attachment import attachment
        toy.join()
        model, optimizer = toy.ddp()
        described = []
        for _ in range(4):
            (model(torch.ones(4, 16)).sum() * float("nan")).backward()
            optimizer.step()
            optimizer.step()
            distobs.step()
            described.append(attachment.identity["model"])
        reached("done", first=described[0], last=described[-1])
        gate()
        """,
        torchrun(1),
    )
    (done,) = job.reached("done")
    assert (done["first"]["replica_group"], len(done["first"]["frames"])) == ("0", 1)
    assert done["last"]["reduces_gradients"]
