"""The job's figures are those that a real trainer logs. The scripts are in `frameworks/logged/`."""

import os
from pathlib import Path

import pytest

from distobs.agent.rank.file import RankFile
from distobs.agent.rank.learning import LearningRecord
from support.jobs import PATIENT, PYTHON_PATH, torchrun

SCRIPTS = Path(__file__).parents[2] / "frameworks" / "logged"
VARIABLES = {
    "PYTHONPATH": os.pathsep.join([PYTHON_PATH, str(SCRIPTS)]),
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DS_ACCELERATOR": "cpu",
    "DISTOBS_PEAK_FLOPS": "1 GFLOPS",
}


def agrees_with_its_log(launch, script, **variables):
    job = launch((SCRIPTS / f"{script}.py").read_text(), torchrun(2), prelude="", **VARIABLES, **variables)
    logged = job.reached("done")[0]
    job.metrics(lambda metrics: (metrics.value("job_steps", stat="min") or 0) >= logged["steps"])
    metrics = job.metrics()
    assert metrics.per_rank("steps_total") == [logged["steps"]] * 2
    assert metrics.value("job_trained_samples_total") == sum(metrics.per_rank("trained_samples_total"))
    assert metrics.value("job_trained_samples_total") == logged["samples"]
    assert metrics.value("job_tokens_total") == logged["tokens"]
    assert metrics.value("job_step_loss") == pytest.approx(logged["loss"], rel=1e-4)
    assert not job.warnings()
    return job, logged


@pytest.mark.parametrize(("stage", "more"), [(1, {}), (2, {"ZERO_FP16": "1"}), (3, {})], ids=["1", "2 in fp16", "3"])
def test_deepspeed_zero(launch, stage, more):
    job, logged = agrees_with_its_log(launch, "deepspeed_zero", ZERO_STAGE=str(stage), DISTOBS_STALL_AFTER="2", **more)
    assert bool(logged["skipped"]) == bool(more)
    (folder,) = job.agents().values()
    flops = sum(LearningRecord(RankFile(path), tuple).work().flops for path in folder.glob("*.rank"))
    assert flops == pytest.approx(logged["flops"])
    job.finding("rank_stuck", ranks=[1], step=logged["steps"] + 1)


@pytest.mark.parametrize("more", [{}, {"ZERO_STAGE": "2"}], ids=["ddp", "deepspeed"])
def test_trl(launch, more):
    agrees_with_its_log(launch, "trl_sft", **PATIENT, **more)


def test_lightning(launch):
    agrees_with_its_log(launch, "lightning_accumulation", **PATIENT)
