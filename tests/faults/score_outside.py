#!/usr/bin/env python3
"""Score `distobs doctor --pid` on jobs under plain torchrun: score_outside.py [--record FOLDER] [CASE.py ...].

A fault is examined once, after it has begun. It is `named` if the finding's ranks are exactly the culprits,
`suspected` if they include one, and `WRONG` if they are all innocent. A healthy case is examined again and again until
it ends, and may have no finding above its allowed severity. Exits 0 if no case is `WRONG` or `MISSED`.
"""

import argparse
import collections
import contextlib
import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from distobs.unwatched import attach

sys.path.insert(0, str(Path(__file__).resolve().parent))
import score
from record import scrub

HANGING = [
    "extra_barrier", "gil_held", "group_creation", "late_to_init", "loader_worker_stuck", "missing_log_key",
    "rank0_stopped", "send_before_recv", "swallowed_exception", "uneven_inputs", "validation_on_rank0",
]  # fmt: skip
HEALTHY = ["healthy_accumulation", "healthy_pipeline", "healthy_slow_checkpoint"]
LOOKS = 5  # some faults hang the job only many steps after they begin


class PlainJob(score.Job):
    def __init__(self, case):
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        self.clock = self.folder / "clock"
        for name, source in (("train.py", case.anonymous), ("toy.py", (score.HERE / "toy.py").read_text())):
            (self.folder / name).write_text(source)
        self.process = subprocess.Popen(
            ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", case.world, "train.py"],
            cwd=self.folder,
            env=os.environ | {"FAULT_CLOCK": str(self.clock), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def examinations(self, ready):
        deadline = time.time() + score.CASE_DEADLINE_S
        while self.process.poll() is None and time.time() < deadline:
            time.sleep(0.25)
            if ready():
                with contextlib.suppress(attach.OutsideError):  # no rank has started yet, or all have ended
                    yield attach.examine(self.process.pid)


def grade(case, finding):
    if finding["ranks"] == case.expect["ranks"]:
        return "named"
    return "suspected" if set(finding["ranks"]) & set(case.expect["ranks"]) else "WRONG"


def score_fault(case, job):
    for look, seen in enumerate(job.examinations(job.clock.exists), 1):
        if findings := msgspec.to_builtins(seen.diagnosis.findings):
            result = case.judge(findings, 0)
            same = result and case.expect.get("cause") in (None, findings[0]["cause"])
            detail = f"kind {bool(result)} cause {bool(same)} line {bool(result and result.line)}"
            return grade(case, findings[0]), f"{score.brief(findings[0])}; {detail}; {findings[0]['summary']}", seen
        if look == LOOKS:
            return "MISSED", f"{seen.diagnosis.status}: {seen.notes[0]}", seen
    return "ended", "the job did not hang", None


def score_healthy(case, job):
    statuses, healthy = collections.Counter(), None
    for seen in job.examinations(lambda: True):
        statuses[seen.diagnosis.status] += 1
        healthy = seen if seen.diagnosis.status == "healthy" and statuses["healthy"] <= 4 else healthy
        for finding in msgspec.to_builtins(seen.diagnosis.findings):
            if score.SEVERITY[finding["severity"]] > score.SEVERITY[case.expect["at_most"]]:
                return "WRONG", f"false alarm: {score.brief(finding)}; {finding['summary']}", seen
    return "quiet", str(dict(statuses)), healthy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path)
    parser.add_argument("--record", type=Path, help="keep each case's samples in this folder")
    options = parser.parse_args()
    grades = collections.Counter()
    for case in map(score.Case, options.cases or [score.HERE / f"{name}.py" for name in HANGING + HEALTHY]):
        with PlainJob(case) as job:
            result, detail, seen = (score_healthy if case.healthy else score_fault)(case, job)
            if options.record and seen:
                text = scrub(msgspec.json.encode(seen.observation).decode(), job.folder)
                (options.record / f"{case.name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
        grades[result] += 1
        print(f"{result:10}{case.name:28}{detail}", flush=True)
    print(", ".join(f"{name} {count}" for name, count in grades.items()))
    return 1 if grades["WRONG"] or grades["MISSED"] else 0


if __name__ == "__main__":
    sys.exit(main())
