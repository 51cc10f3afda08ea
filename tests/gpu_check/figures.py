"""Judges the report and the metrics of a real training by what its script has measured itself."""

import json
import statistics

from prometheus_client.parser import text_string_to_metric_families

from distobs.runs import peaks
from gpu_check.job import Job
from gpu_check.judges import check_probe, require

TOLERANCE = 0.05  # of the figure; for a category's seconds, of the loop's


def _watch(job):
    """Returns the highest value that each metric has had."""
    highest = {}
    for _ in job.polls("a clean exit", pause=1):
        if job.process.poll() == 0:
            return highest
        status, body = job.get("/metrics")
        if status == 200 and not job.told("own"):
            (job.trial.kept / "metrics.txt").write_bytes(body)
            for family in text_string_to_metric_families(body.decode()):
                for sample in family.samples:
                    highest[sample.name] = max(sample.value, highest.get(sample.name, sample.value))
    return highest


def compare(own, report, metrics, peak):
    """Returns each figure beside the script's. `peak` is the GPU's FLOPs per second, or None."""
    notes = []

    def agree(name, found, expected, scale=None):
        require(found is not None, f"{name} is absent")
        notes.append(f"{name} {found:.3g} ({expected:.3g})")
        require(abs(found - expected) <= TOLERANCE * (scale or expected), "; ".join(notes))

    require(not report["findings"], f"in a healthy job: {report['findings']}")
    require(report["tokens"] == own["tokens"], f"{report['tokens']} tokens, not {own['tokens']}")
    agree("training", report["seconds"]["training"], own["training"], own["seconds"])
    agree("input", report["seconds"]["input"], own["seconds"] - own["training"], own["seconds"])
    if peak:
        agree("MFU", report["mfu"], own["flops"] / own["seconds"] / peak)
    agree("peak bytes", metrics.get("distobs_cuda_peak_allocated_bytes"), own["peak_allocated"])
    agree("NVML's bytes", metrics.get("distobs_gpu_memory_used_bytes"), own["used"])
    return "; ".join(notes)


def as_the_script_measures(trial):
    with Job(trial) as job:
        metrics = _watch(job)
    check_probe(job)
    own = job.told("own")[0]
    report = job.report()
    (trial.kept / "figures.json").write_text(json.dumps({"script": own, "report": report}, indent=1))
    for path in (job.folder / "out").rglob("run.json"):
        (trial.kept / path.name).write_bytes(path.read_bytes())
    note = compare(own, report, metrics, peaks.peak_flops(trial.machine.gpu or "", "16-bit"))
    return f"{note}; a step {_milliseconds(own)}"


def with_the_cost_of_a_step(trial):
    with Job(trial, watched=False) as plain:
        plain.wait_for_success()
    own = plain.told("own")[0]
    (trial.kept / "figures-without-distobs.json").write_text(json.dumps(own, indent=1))
    return f"{as_the_script_measures(trial)}, and {_milliseconds(own)} without distobs"


def _milliseconds(own):
    return f"{statistics.mean(own['steps']) * 1000:.2f} ms"
