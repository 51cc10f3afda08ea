"""Runs distobs on real jobs whose ranks share one GPU, or the simulated one. Exits with 1 on a wrong result."""

import argparse
import fnmatch
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_check.machine import Machine
from gpu_check.plan import plan
from gpu_check.report import FAILED, NOT_RUN, Report
from gpu_check.trial import Trial, interrupted

CORES_PER_JOB = 3
MOST_JOBS = 4  # each one's hung kernels take their turns on the GPU too
SHOWN_LINES = 25


def parse():
    jobs = min(MOST_JOBS, max(2, len(os.sched_getaffinity(0)) // CORES_PER_JOB))
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns; by default all")
    parser.add_argument("--gpu", choices=["real", "simulated"], help="by default the real one, if torch finds one")
    parser.add_argument("--out", type=Path, default=os.environ.get("GPU_CHECK_OUT") or "build/gpu-check")
    parser.add_argument("--jobs", type=int, default=jobs, help="how many run side by side (here: %(default)s)")
    parser.add_argument("--seconds", type=float, default=540, help="for all cases (%(default)s)")
    parser.add_argument("--python", default=sys.executable, help=argparse.SUPPRESS)
    parser.add_argument("--python-path", default="", help=argparse.SUPPRESS)
    return parser.parse_args()


def choose(cases, patterns):
    names = [case.name for case in cases]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            sys.exit(f"No case is named {pattern}. There are: {' '.join(names)}")
    return [case for case in cases if any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns)]


def run_all(trials, report, jobs, deadline):
    """Those that need the GPU to themselves come last, and their time is set aside for them."""

    def run(trial, deadline):
        row = trial.run(deadline)
        report.add(trial, row)
        lines = [str(row)]
        if row.result == FAILED and (log := trial.kept / "log.txt").exists():
            lines += [f"    | {line[:200]}" for line in log.read_text(errors="replace").splitlines()[-SHOWN_LINES:]]
        if row.result != NOT_RUN:
            print("\n".join(lines), file=sys.stderr, flush=True)

    alone = [trial for trial in trials if trial.case.alone]
    together = sorted((trial for trial in trials if not trial.case.alone), key=lambda trial: -trial.case.seconds)
    wanted = sum(trial.case.seconds for trial in alone if not trial.case.skipped)
    set_aside = min(wanted, (deadline - time.monotonic()) / 3)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda trial: run(trial, deadline - set_aside), together))
    for trial in alone:
        run(trial, deadline)


def main():
    began = time.monotonic()
    options = parse()
    try:
        machine = Machine.find(options.python, options.python_path, simulate=options.gpu == "simulated")
    except subprocess.SubprocessError:
        sys.exit(
            f"{options.python} cannot import torch. Name another, as in `make gpu-check PYTHON=/opt/env/bin/python`."
        )
    if options.gpu == "real" and not machine.is_real:
        sys.exit(f"torch {machine.torch} in {options.python} finds no GPU with NCCL.")
    print(machine, file=sys.stderr, flush=True)
    cases = choose(plan(machine), options.cases)
    report = Report(options.out, machine, cases)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ranks abort, and a core with CUDA's mappings is huge
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        trials = [Trial(case, machine, Path(scratch)) for case in cases]
        run_all(trials, report, max(1, options.jobs), began + options.seconds)
    report.add_fixtures()
    print(f"\n{report}\nIt took {time.monotonic() - began:.0f} s. Logs and fixtures: {report.folder / 'cases.zip'}")
    return 1 if report.has_failed else 0


if __name__ == "__main__":
    sys.exit(main())
