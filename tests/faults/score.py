#!/usr/bin/env python3
"""Score distobs on fault cases: score.py [CASE.py ...], with distobs and torchrun on PATH.

Each case runs under `distobs run` as an anonymous train.py. A fault passes when the first finding
has the expected kind and culprits, nothing was critical before the fault, and no finding since has
blamed only innocent ranks. Scored beside it: the cause (with the right severity, and no second
finding) and the line, where the case states them. The cause also takes the finding's words to match
the pattern `says`, and not `never_says`. A healthy case passes when it ends with status 0,
was seen healthy, and never had a finding above its allowed severity. A case's SETTINGS are
variables for its job. Exits 0 when all is right.
"""

import ast
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))
from support.ports import free_port
from support.tiers import slow_to_start

HERE = Path(__file__).resolve().parent
FAULT_DEADLINE_S = 45
CASE_DEADLINE_S = 150
SEVERITY = {"none": 0, "warning": 1, "critical": 2}
KIND_SEVERITY = {
    **dict.fromkeys(["rank_died", "collective_mismatch", "deadlock", "non_finite", "replica_divergence"], "critical"),
    **dict.fromkeys(["straggler", "recompile_storm"], "warning"),
}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Result:
    passed: bool
    note: str
    cause: bool = False
    line: bool = False
    seconds: float | None = None


def is_case(path):
    return bool(re.search(r"^EXPECT = ", path.read_text(), re.M))


class Case:
    def __init__(self, path):
        source = path.read_text()
        self.name = path.stem
        self.expect = ast.literal_eval(re.search(r"^EXPECT = (.*)", source, re.M)[1])
        self.world = (re.search(r"^WORLD = (\d+)", source, re.M) or [None, "3"])[1]
        self.settings = ast.literal_eval((re.search(r"^SETTINGS = (.*)", source, re.M) or [None, "{}"])[1])
        self.lines = {n for n, text in enumerate(source.splitlines(), 1) if text.endswith("# here")}
        self.anonymous = re.sub(r'\A""".*"""|^EXPECT = .*|  # here$', "", source, flags=re.M)
        self.healthy = "at_most" in self.expect

    def judge(self, findings, seconds):
        """The result if the first finding is the right one, else None."""
        finding = findings[0]
        kinds = self.expect["kind"] if isinstance(self.expect["kind"], list) else [self.expect["kind"]]
        if finding["kind"] not in kinds or sorted(finding["ranks"]) != self.expect["ranks"]:
            return None
        severity = self.expect.get("severity") or KIND_SEVERITY.get(finding["kind"], "any")
        cause = self.expect.get("cause") in (None, finding.get("cause"))
        cause &= severity in ("any", finding["severity"]) and len(findings) == 1
        words = " ".join([finding["summary"], *finding["evidence"], finding["advice"] or ""])
        cause &= bool(re.search(self.expect.get("says", ""), words))
        cause &= "never_says" not in self.expect or not re.search(self.expect["never_says"], words)
        frames = (finding.get("where") or [])[:8]
        line = not self.lines or any(f["file"].endswith("train.py") and f["line"] in self.lines for f in frames)
        return Result(True, finding.get("summary", ""), cause, line, seconds)


class Job:
    """A command under `distobs run`, on a free loopback port, with a folder of its own."""

    @slow_to_start
    def __init__(self, source, world="3", **env):
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        (self.folder / "train.py").write_text(source)
        (self.folder / "toy.py").write_text((HERE / "toy.py").read_text())
        self.clock, self.port = self.folder / "clock", free_port()
        settings = {"DISTOBS_PORT": str(self.port), "DISTOBS_BIND": "127.0.0.1", "DISTOBS_LINGER": "0"}
        settings |= {"DISTOBS_DIR": str(self.folder / "out"), "FAULT_CLOCK": str(self.clock), "OMP_NUM_THREADS": "1"}
        launch = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", world, "train.py"]
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                ["distobs", "run", "--", *launch],
                cwd=self.folder,
                env=os.environ | settings | env,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self._temporary.cleanup()

    def pids(self):
        """The processes of this job, known by the variable that only they inherit."""
        mark = f"FAULT_CLOCK={self.clock}".encode()
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if mark in (entry / "environ").read_bytes().split(b"\0"):
                    yield int(entry.name)
            except OSError:
                continue

    def get(self, path, timeout=3):
        try:
            with HTTP.open(f"http://127.0.0.1:{self.port}{path}", timeout=timeout) as reply:
                return reply.read().decode()
        except OSError:
            return None

    def diagnosis(self):
        text = self.get("/api/v1/diagnosis")
        if text is None and self.process.poll() is not None:
            command = ["distobs", "doctor", "--json", str(self.folder / "out")]
            text = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        return json.loads(text) if text and text.startswith("{") else {"status": "unknown", "findings": []}

    def since_fault(self):
        return time.time() - self.clock.stat().st_mtime if self.clock.exists() else None


def brief(finding):
    return f"{finding['severity']} {finding['kind']}/{finding.get('cause')} on {finding['ranks']}"


def score_healthy(case, job):
    deadline, seen_healthy = time.time() + CASE_DEADLINE_S, False
    while time.time() < deadline:
        status = job.process.poll()
        report = job.diagnosis()
        seen_healthy |= report["status"] == "healthy"
        for finding in report["findings"]:
            if SEVERITY[finding["severity"]] > SEVERITY[case.expect["at_most"]]:
                return Result(False, f"false alarm: {brief(finding)}")
        if status is not None:
            return Result(status == 0 and seen_healthy, f"exit {status}, seen healthy: {seen_healthy}")
        time.sleep(0.25)
    return Result(False, "did not end")


def score_fault(case, job):
    deadline, best = time.time() + CASE_DEADLINE_S, Result(False, "no finding")
    while time.time() < deadline and (job.since_fault() or 0) < FAULT_DEADLINE_S:
        ended = job.process.poll() is not None
        findings = job.diagnosis()["findings"]
        for finding in findings:
            innocent = not set(finding["ranks"]) & set(case.expect["ranks"])
            began = job.since_fault() is not None
            if (began and innocent) or (not began and finding["severity"] == "critical"):
                return Result(False, f"false blame: {brief(finding)}")
        if findings and job.since_fault() is not None:
            result = case.judge(findings, job.since_fault())
            if result and result.cause and result.line:
                return result
            if not best.passed:
                best = result or Result(False, f"said {brief(findings[0])}")
        if ended:
            break
        time.sleep(0.25)
    return best


def main(paths):
    paths = paths or [path for path in sorted(HERE.glob("*.py")) if is_case(path)]
    faults, healthy = [], []
    for case in map(Case, paths):
        with Job(case.anonymous, case.world, **case.settings) as job:
            result = (score_healthy if case.healthy else score_fault)(case, job)
        (healthy if case.healthy else faults).append(result)
        detail = (
            f"{result.seconds:4.1f} s  cause {result.cause}  line {result.line}  " if result.seconds is not None else ""
        )
        print(f"{'pass' if result.passed else 'FAIL'}  {case.name:26}{detail}{result.note[:100]}", flush=True)
    times = sorted(r.seconds for r in faults if r.passed)
    speed = f", median {times[len(times) // 2]:.1f} s, slowest {times[-1]:.1f} s" if times else ""
    print(
        f"culprit {sum(r.passed for r in faults)}/{len(faults)}, cause {sum(r.cause for r in faults)}/{len(faults)}, "
        f"line {sum(r.line for r in faults)}/{len(faults)}{speed}; healthy {sum(r.passed for r in healthy)}/{len(healthy)}"
    )
    return 0 if all(r.cause and r.line for r in faults) and all(r.passed for r in healthy) else 1


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
