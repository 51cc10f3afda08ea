"""The ranks' work adds up to the job's, and its MFU says how it was made."""

import math

import pytest

from distobs import config
from distobs.model.runs.work import Work, Workload
from distobs.model.snapshot import RankState
from distobs.runs.peaks import peak_flops
from distobs.runs.work import job_work

H100 = "NVIDIA H100 80GB HBM3"


def rank(samples=80, tokens=800, flops=1e15, loss="2.0", **workload):
    return RankState(
        0, steps=10, loss=loss and "0.5", work=Work(10, samples, tokens, flops, loss), workload=Workload(**workload)
    )


def counts(*states, world_size=None):
    work = job_work(states, world_size or len(states))
    return work.samples, work.tokens


def test_a_sample_counts_once_however_many_ranks_see_it():
    assert counts(rank(), rank(samples=40, tokens=400)) == (120, 1200)
    assert counts(*[rank(replicas=2)] * 8) == (160, 1600)
    assert counts(*[rank(replicas=2, context=2)] * 4) == (160, 3200)
    assert counts(rank(replicas=1), rank(samples=999, tokens=0, replicas=1)) == (80, 800)


def test_counts_that_could_fall_or_be_wrong_are_absent():
    starting = RankState(1, step_mode="optimizer")
    assert counts(rank(), world_size=2) == counts(rank(), rank(replicas=None)) == (None, None)
    assert counts(rank(replicas=1), starting) == counts(rank(), RankState(1, blind=["work"])) == (None, None)
    assert counts(rank(tokens=0)) == (80, None)
    assert counts(rank(), RankState(1, steps=10)) == (80, 800)  # a teacher's rank


def test_the_loss_is_the_mean_of_the_whole_steps():
    assert job_work([rank(), rank(loss="4.0"), rank(loss=None)], 3).loss == 3
    assert math.isnan(job_work([rank(), rank(loss="nan")], 2).loss)
    assert job_work([RankState(0, step_mode="optimizer", loss="0.5")], 1).loss is None


def test_mfu_says_how_it_was_made():
    work = job_work([rank(device=H100, has_attention=True)] * 2, 2)
    assert (work.flops, work.mfu.peak_flops) == (2e15, 989e12)
    assert all(words in work.mfu.method for words in ("Estimated", "attention", "989 TFLOP/s", H100))
    given = job_work([rank(device=H100, peak_flops=1e9)], 1).mfu
    assert given.peak_flops == 1e9 and "DISTOBS_PEAK_FLOPS" in given.method


@pytest.mark.parametrize("other", [rank(), rank(device="NVIDIA A100-SXM4-80GB"), rank(device=H100, flops=0)])
def test_mfu_is_absent_unless_all_ranks_have_flops_and_one_peak(other):
    assert job_work([rank(device=H100), other], 2).mfu is None


@pytest.mark.parametrize(
    ("device", "precision", "teraflops"),
    [
        ("NVIDIA H100 PCIe", "16-bit", 756),
        ("NVIDIA A100-SXM4-80GB", "tf32", 156),
        ("NVIDIA A10", "16-bit", 125),
        ("NVIDIA L40S", "16-bit", 362),
        ("NVIDIA GB200", "16-bit", 2500),
        ("Tesla V100-PCIE-32GB", "float32", 14),
        ("AMD Instinct MI300X", "float32", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "16-bit", None),
        ("NVIDIA RTX A4000", "16-bit", None),
    ],
)
def test_a_peak_is_found_by_whole_words(device, precision, teraflops):
    assert peak_flops(device, precision) == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize("text", ["989e12", "989T", "989 TFLOPS", "989tflop/s", "0.989 PFLOPS", "989_000_000_000_000"])
def test_the_peak_is_read_as_people_type_it(text):
    assert config.load({"DISTOBS_PEAK_FLOPS": text}).peak_flops == pytest.approx(989e12)


@pytest.mark.parametrize("text", ["989", "0", "-1e12", "nan", "inf", "fast", "T"])
def test_a_peak_that_cannot_be_meant_is_refused(text):
    with pytest.raises(config.SettingError, match="989e12"):
        config.load({"DISTOBS_PEAK_FLOPS": text})
