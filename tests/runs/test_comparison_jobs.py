"""`distobs report --against` on real jobs. Their steps sleep, so that a crowded machine changes them little."""

import json
import os

from pytest import approx

from distobs.host import procfs
from support.jobs import PATIENT, torchrun

SCRIPT = """
    class Points(toy.Points):
        def __getitem__(self, index):
            time.sleep(float(os.environ["DECODING"]) / toy.BATCH)
            return self.inputs[index], self.inputs[index, :1]

    class Slow(nn.Module):
        def forward(self, inputs):
            time.sleep(0.2)
            return inputs

    toy.join()
    model, optimizer = toy.ddp(toy.network(Slow()))
    for batch in torch.utils.data.DataLoader(Points(int(os.environ["STEPS"])), batch_size=toy.BATCH):
        toy.train_step(model, optimizer, batch)
"""


def test_slower_input_trips_the_gate_at_its_line_and_a_second_run_of_the_script_does_not(launch, tmp_path):
    for run_id, steps, decoding in (("base", 26, 0), ("again", 22, 0), ("worse", 14, 0.2)):
        env = {"DISTOBS_RUN_ID": run_id, "STEPS": str(steps), "DECODING": str(decoding)}
        job = launch(SCRIPT, torchrun(2), folder=tmp_path, **env, **PATIENT)
        assert job.wait() == 0, job.log

    def against_base(run_id):
        """By their folders: an id would also match a live job of that name elsewhere on the machine."""
        return job.cli("report", tmp_path / "out" / run_id, "--against", tmp_path / "out" / "base", "--json")

    again = against_base("again")
    assert (again.returncode, json.loads(again.stdout)["verdict"]) == (0, "same"), again.stdout

    if procfs.read(os.getpid(), "schedstat"):
        assert all(point["cpu_wait"] >= 0 for point in json.loads(again.stdout)["history"])

    worse = against_base("worse")
    change = json.loads(worse.stdout)["changes"][0]
    assert (worse.returncode, change["cause"]) == (1, "input"), worse.stdout
    assert change["seconds_per_step"] == approx(0.2, rel=0.5)
    assert "DECODING" in change["where"][0]["text"]
