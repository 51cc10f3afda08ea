"""Which passes are evaluation, in one real job with several kinds of loop."""

import pytest

from support.jobs import PATIENT, Job

SCRIPT = """
    from distobs.probe.shm.recorder import recorder
    from distobs.protocol import layout

    class Wrapper(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, inputs):
            return self.module(inputs)

    network, teacher, average = (nn.Linear(2, 1) for _ in range(3))
    model = Wrapper(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def infer(module):
        with torch.no_grad():
            module(torch.ones(1, 2))

    def in_eval_mode():
        network.eval()
        infer(model)
        network.train()

    def count(between, every=1):
        before = recorder.cells[layout.EVALUATIONS]
        for step in range(1, 21):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
            if step % every == 0:
                between()
        return recorder.cells[layout.EVALUATIONS] - before

    counts = {"plain": count(lambda: None)}
    counts["the inner model in eval mode, after every step"] = count(in_eval_mode)
    count(lambda: None)
    counts["no_grad alone"] = count(lambda: infer(model), every=5)
    counts["a moving average"] = count(lambda: infer(average), every=5)
    counts["a teacher"] = count(lambda: infer(teacher))
    counts["a transform"] = count(lambda: infer(nn.Dropout()), every=5)
    network.eval()
    counts["a reference pass of a model that trains in eval mode"] = count(lambda: infer(model))
    reached("counted", **counts)
"""


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("asides"), SCRIPT, **PATIENT)
    try:
        yield job.reached("counted")[0]
    finally:
        job.close()


@pytest.mark.parametrize(
    ("loop", "evaluations"),
    [
        ("plain", 0),
        ("the inner model in eval mode, after every step", 20),
        ("no_grad alone", 4),
        ("a moving average", 4),
        ("a transform", 0),
        # The first pass of these cannot be known to come in every step.
        ("a teacher", 1),
        ("a reference pass of a model that trains in eval mode", 1),
    ],
)
def test_evaluations_are_told_from_passes_that_belong_to_training(counted, loop, evaluations):
    assert counted[loop] == evaluations
