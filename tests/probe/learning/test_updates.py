"""What the probe says of an optimizer's steps, in one real job that trains in many ways. It looks at every step."""

import pytest

from support.jobs import PATIENT, RELEASE_PYTHON, Job

SCRIPT = """
    import collections, copy, gc, math
    import distobs
    from distobs.probe.hooks.readback import readback
    from distobs.probe.shm.recorder import recorder
    from distobs.probe.sources.learning import updates
    from distobs.probe.sources.steps.clock import clock
    from distobs.protocol import slots

    distobs.start()
    updates.LOOK_SECONDS = updates.DOUBT_SECONDS = 0
    updates.LOOKS_SHARE = math.inf
    said, publish, queue = {}, recorder.publish, collections.deque()
    recorder.publish = lambda slot, document: said.update({slot: document}) or publish(slot, document)

    def read_late(tensor, then):
        queue.append((clock.steps + 2, then, tensor.tolist()))

    def deliver():
        while queue and queue[0][0] <= clock.steps:
            _, then, value = queue.popleft()
            then(value)

    def loss_of(model):
        return model(torch.randn(4, 16)).square().mean()

    def usual(model, optimizer, loss=loss_of):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    def stale(model, optimizer):
        other = copy.deepcopy(model)
        return lambda: usual(other, optimizer)

    def replaced_midway(model, optimizer):
        usual(model, optimizer)
        other = copy.deepcopy(model)
        return lambda: (other.zero_grad(), loss_of(other).backward(), optimizer.step())

    def frozen(model, optimizer):
        model.requires_grad_(False)
        return lambda: usual(model, optimizer, lambda model: loss_of(model).requires_grad_())

    def cleared(model, optimizer):
        return lambda: (loss_of(model).backward(), optimizer.zero_grad(), optimizer.step())

    def zeroed(model, optimizer):
        return lambda: (loss_of(model).backward(), optimizer.zero_grad(set_to_none=False), optimizer.step())

    def no_backward(model, optimizer):
        return lambda: (loss_of(model), optimizer.step())

    def detached(model, optimizer):
        return lambda: usual(model, optimizer, lambda model: loss_of(model).detach().requires_grad_())

    def rounded(model, optimizer):
        return lambda: usual(model, optimizer, lambda model: (100 * loss_of(model) + 1).round())

    def no_rate(model, optimizer):
        optimizer.param_groups[0]["lr"] = 0.0
        return lambda: usual(model, optimizer)

    def vanished_rate(model, optimizer):
        optimizer.param_groups[0]["lr"] = torch.tensor(1e-20)
        return lambda: usual(model, optimizer)

    def scaled(model, optimizer, factor=math.nan):
        scaler = torch.amp.GradScaler("cpu")

        def step():
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()

        return step

    def fused(model, _):
        return scaled(model, torch.optim.Adam(model.parameters(), fused=True))

    def fused_and_calibrated(model, _):
        return scaled(model, torch.optim.Adam(model.parameters(), fused=True), 1e36)

    def calibrated(model, optimizer):
        return scaled(model, optimizer, 1e36)

    def closure(model, optimizer):
        return lambda: (optimizer.zero_grad(), optimizer.step(lambda: loss_of(model).backward()))

    def by_hand(model, optimizer):
        def step():
            loss_of(model).backward()
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
            optimizer.zero_grad()
            optimizer.step()

        return step

    def one_row(*_):
        model = nn.Embedding(5000, 7)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        return lambda: usual(model, optimizer, lambda model: model(torch.tensor([3])).sum())

    def sparse(*_):
        model = nn.Embedding(50, 7, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        return lambda: usual(model, optimizer, lambda model: model(torch.tensor([3])).sum())

    def beside_another(model, optimizer):
        optimizer.param_groups[0]["lr"] = 0.0
        weight = torch.ones(3, requires_grad=True)
        other = torch.optim.SGD([weight], lr=0.1)
        return lambda: (usual(model, optimizer, lambda model: loss_of(model) + weight.sum()), other.step())

    def rare_rewards(model, optimizer):
        return lambda: usual(model, optimizer, lambda model: loss_of(model) * (clock.steps % 4 == 0) + 1)

    def past_the_margin(model, optimizer):
        began = clock.steps
        return lambda: usual(model, optimizer, lambda model: loss_of(model) * (clock.steps < began + 6))

    def on_the_input(*_):
        model, image = nn.Linear(16, 1), torch.ones(16, requires_grad=True)
        optimizer = torch.optim.SGD([image], lr=0.1)
        return lambda: usual(model, optimizer, lambda model: model(image).sum())

    def outcome(make):
        gc.collect()  # the previous optimizer
        queue.clear()
        updates.updates.__dict__.update(updates.Updates().__dict__, on=True)
        model = toy.network()
        step = make(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        for _ in range(30):
            step()
        idle = said[slots.UPDATES].get("idle")
        return idle if idle and idle["steps"] >= 10 else None

    at_once = {name: outcome(globals()[name]) for name in WAYS}
    readback.read = read_late
    clock.after_step[deliver] = None
    reached("done", at_once=at_once, late={name: outcome(globals()[name]) for name in WAYS})
"""
IDLE = {
    "stale": "stale", "replaced_midway": "stale", "frozen": "frozen", "cleared": "cleared", "zeroed": "cleared",
    "no_backward": "no_backward", "detached": "unreached", "rounded": "zero", "no_rate": "rate", "vanished_rate": "rate",
    "scaled": "skipped", "fused": "skipped",
}  # fmt: skip
LEARNING = [
    "calibrated", "fused_and_calibrated", "closure", "by_hand", "one_row", "sparse", "beside_another", "rare_rewards",
    "past_the_margin", "on_the_input",
]  # fmt: skip


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    script = f"    WAYS = {[*IDLE, *LEARNING]}{SCRIPT}"
    job = Job(tmp_path_factory.mktemp("updates"), script, [RELEASE_PYTHON, "train.py"], **PATIENT)
    try:
        (said,) = job.reached("done")
        assert job.wait() == 0 and not job.warnings(), job.log
    finally:
        job.close()
    return said


@pytest.mark.parametrize("values", ["at_once", "late"])
def test_each_way_of_not_learning_has_its_reason_also_if_values_come_late_as_from_a_gpu(outcomes, values):
    assert {name: idle and idle["reason"] for name, idle in outcomes[values].items() if name in IDLE} == IDLE


@pytest.mark.parametrize("values", ["at_once", "late"])
def test_unusual_ways_of_learning_are_not_idle(outcomes, values):
    assert [name for name in LEARNING if outcomes[values][name]] == []


def test_only_a_model_with_gradients_beside_an_optimizer_without_is_proof(outcomes):
    stale, replaced = outcomes["at_once"]["stale"], outcomes["at_once"]["replaced_midway"]
    assert (stale["parameter"], stale["model_has_gradients"], replaced["model_has_gradients"]) == (
        "0.weight",
        True,
        False,
    )


def test_the_scale_is_followed_down(outcomes):
    idle = outcomes["at_once"]["scaled"]
    assert (idle["first_scale"], idle["scale"]) == (2.0**16, 2.0**-13)
