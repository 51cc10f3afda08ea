"""What counts as right. A judge runs a case's jobs, and returns a note for the table or raises WrongResultError."""

import contextlib
import json
import linecache
import shutil
import threading
import time
from collections import Counter
from dataclasses import dataclass

from distobs.aggregator.incidents import bundle
from distobs.model.snapshot import GIL_HELD_SECONDS
from gpu_check import fixtures
from gpu_check.job import Job, WrongResultError

CULPRIT = 1
SETTLE_SECONDS = 3  # a right verdict must last this long
HEALTHY_SECONDS = 6  # of training, in which no finding may come
HEALTHY_STEPS = 10
PAGES = (
    "/metrics",
    "/report?format=json",
    "/collectives?format=json",
    "/stacks?format=json",
    "/wait_counters?format=json",
    "/fr_trace_nccl?format=json",
    "/flame?duration=1&format=json",
    "/profile?duration=1&format=json",
)


def require(condition, reason):
    if not condition:
        raise WrongResultError(reason)


def brief(finding):
    cause = f"/{finding['cause']}" if finding.get("cause") else ""
    return f"{finding['kind']}{cause} on {finding['ranks']}"


def check_probe(job):
    """A source that has failed makes no alarm and changes no weight either."""
    for rank in job.ranks():
        require(not rank.get("sources_off"), f"rank {rank['rank']} has sources off: {rank.get('sources_off')}")
    for line in job.log.splitlines():
        is_failure = "internal error" in line or ("distobs: warning" in line and "Error" in line)
        require(not is_failure, line.strip())


def save_bundle(job):
    """Returns its snapshot."""
    status, content = job.get("/api/v1/incident")
    require(status == 200, f"/api/v1/incident answered {status}")
    path = job.trial.kept / "incident.zip"
    path.write_bytes(content)
    return bundle.read(path).snapshot


# Faults


@dataclass(frozen=True)
class Verdict:
    """The one finding that a fault on rank 1 must get."""

    kind: str
    cause: str | None = None  # None admits any
    says: str = ""
    names_line: bool = False
    after_deaths: bool = False  # it counts only once the culprit's peers are gone
    is_sample: bool = False  # RAS and NVML are asked too

    def flaw(self, findings):
        """Why these are not right yet, or None. One that blames another rank is wrong for good."""
        for finding in findings:
            require(finding["ranks"] == [CULPRIT], f"blamed the innocent: {brief(finding)}")
        if len(findings) != 1:
            return f"said {', '.join(map(brief, findings)) or 'nothing'}"
        (finding,) = findings
        if finding["kind"] != self.kind or self.cause not in (None, finding.get("cause")):
            return f"said {brief(finding)}"
        if self.says not in " ".join([finding["summary"], *finding["evidence"]]):
            return f"{brief(finding)} does not say {self.says!r}"
        lines = [linecache.getline(place["file"], place["line"]).rstrip() for place in finding["where"]]
        if self.names_line and not any(line.endswith("# here") for line in lines):
            return f"{brief(finding)} does not name the line"
        if self.after_deaths and finding["severity"] != "critical":
            return f"{brief(finding)} is only a warning"
        return None

    def __call__(self, trial):
        nvml = fixtures.nvml_variables(trial.machine, trial.folder) if self.is_sample else None
        with Job(trial, more_variables=nvml) as job:
            for _ in job.polls("the fault"):
                if job.told("fault"):
                    break
            try:
                note = self._await(job)
            finally:
                snapshot = save_evidence(job)
                if self.is_sample and trial.machine.is_real:
                    fixtures.save_ras(job.ras_port, trial.kept)
                dump = None if nvml is None else fixtures.save_nvml(nvml, trial.kept)
            check_probe(job)
            if waits := trial.case.arguments.get("waits"):
                require(snapshot, "the job has ended")
                note += "; " + "; ".join(check_victim(snapshot, int(rank), wait) for rank, wait in waits.items())
            if dump:
                require(
                    snapshot and all(state.gpu for state in snapshot.ranks.values()), "the agent found no GPU in NVML"
                )
                trial.figures["nvml"] = sum(call["seconds"] for call in dump["gpus"][0]["calls"]) * 1e6
            return note

    def _await(self, job):
        began = time.monotonic()
        right_since = None
        flaw = "the agent does not answer"
        try:
            for _ in job.polls("the right verdict"):
                has_ended = job.has_ended
                if (findings := job.findings()) is None:
                    continue
                (job.trial.kept / "findings.json").write_text(json.dumps(findings, indent=1))
                flaw = self.flaw(findings)
                if self.after_deaths and not has_ended and _peers_live(job):
                    flaw = flaw or "the watchdog has ended no rank"
                right_since = None if flaw else right_since or time.monotonic()
                if right_since and (has_ended or time.monotonic() - right_since > SETTLE_SECONDS):
                    return f"{brief(findings[0])} in {right_since - began:.1f} s"
                require(right_since or time.monotonic() - began < job.trial.case.verdict_seconds, "no right verdict")
        except WrongResultError as error:
            raise WrongResultError(f"{error} ({flaw})" if flaw else str(error)) from None


def save_evidence(job):
    """Returns a snapshot, unless the job has ended or is ending."""
    for number, path in enumerate(sorted((job.folder / "out").rglob("*.zip"))):
        shutil.copy(path, job.trial.kept / f"saved-incident-{number}.zip")
    with contextlib.suppress(WrongResultError):
        snapshot = save_bundle(job)
        fixtures.save_recorders(job)
        return snapshot
    return None


def _peers_live(job):
    ranks = job.ranks()
    return not ranks or any(rank["up"] for rank in ranks if rank["rank"] != CULPRIT)


def check_victim(snapshot, rank, wait):
    """It is where the case says, and the probe's thread still gets the GIL there."""
    stacks = snapshot.details[rank].stacks if rank in snapshot.details else None
    require(stacks and stacks.training_frames, f"rank {rank} has no stack: {stacks and stacks.error}")
    place = wait.replace("_", " ")
    if wait == "in_a_full_queue":
        is_there = snapshot.ranks[rank].steps > snapshot.ranks[CULPRIT].steps + 1
    else:
        is_there = any(frame.function == wait for frame in stacks.training_frames)
    require(is_there, f"rank {rank} is not {place}, but at {stacks.training_frames[0].function}")
    require(stacks.gil_age < GIL_HELD_SECONDS, f"the heartbeat of rank {rank} stopped {place}")
    return f"beats {place}" + (f" at {stacks.cpu:.0%} CPU" if stacks.cpu is not None else "")


# Healthy jobs


def forbid_findings(job):
    for finding in job.findings() or []:
        save_evidence(job)
        raise WrongResultError(f"{brief(finding)} in a healthy job: {finding['summary']}")


def watch_healthy(job, meanwhile=None):
    """Lets it train for a while, and then end."""
    training_since = None
    for _ in job.polls("enough steps"):
        forbid_findings(job)
        steps = min((rank.get("steps", 0) for rank in job.ranks()), default=0)
        if steps:
            training_since = training_since or time.monotonic()
        if steps >= HEALTHY_STEPS and time.monotonic() - training_since > HEALTHY_SECONDS:
            break
    if meanwhile:
        meanwhile(job)
    check_probe(job)
    snapshot = save_bundle(job)
    fixtures.save_recorders(job)
    job.ask_to_end()
    for _ in job.polls("a clean exit"):
        if job.process.poll() == 0:
            break
        forbid_findings(job)
    alarms = [line for line in job.log.splitlines() if "distobs: WARNING" in line or "distobs: CRITICAL" in line]
    require(not alarms, f"in a healthy job: {alarms and alarms[0]}")
    check_probe(job)
    return snapshot


def no_alarm(trial):
    with Job(trial) as job:
        watch_healthy(job)
        return f"no finding in {job.told('steps')[0]} steps"


def same_weights(trial, meanwhile=None):
    with Job(trial) as job:
        snapshot = watch_healthy(job, meanwhile)
    steps = job.told("steps")[0]
    with Job(trial, watched=False, steps=steps) as plain:
        plain.wait_for_success()
    weights = plain.told("weights")
    require(len(weights) == trial.case.ranks and job.told("weights") == weights, f"other weights after {steps} steps")
    readers = "/".join(sorted({detail.stacks.source for detail in snapshot.details.values() if detail.stacks}))
    note = f"no finding; same weights after {steps} steps; stacks by {readers or 'nothing'}"
    return note if trial.machine.is_real else f"{note}; the model's own operations on gloo"


def use_tools(job):
    """All that a user can ask of a job that trains."""
    for path in PAGES:
        status, body = job.get(path)
        (job.trial.kept / f"page-{path[1:].partition('?')[0]}.txt").write_bytes(body)
        require(status == 200, f"{path} answered {status}")
    job.command("knob", "set", "--force", "unread", "1")
    job.command("dump", "--steps", "2", "--grads")
    require(list(job.folder.glob("dumps/**/*.pt")), "the capture wrote no tensor")
    status, trace = job.get("/ranks/0/profile.json")
    require(status == 200, "the profile has no trace")
    if job.trial.machine.is_real:
        require(any(event.get("cat") == "kernel" for event in json.loads(trace)["traceEvents"]), "no kernel is traced")


def same_weights_with_tools(trial):
    return same_weights(trial, use_tools)


def no_wait_for_the_gpu(trial):
    """The first steps wait in any job: CUDA loads each kernel at its first use."""
    with Job(trial, watched=False) as plain:
        plain.wait_for_success()
    with Job(trial) as job:
        job.wait_for_success()
    check_probe(job)
    usual = plain.told("waited")[0]
    added = sorted(set(job.told("waited")[0]) - set(usual))
    require(len(usual) <= 3, f"even without distobs, the host waits in steps {usual}")
    require(not added, f"the host waits in steps {added}, and without distobs only in {usual}")
    return f"the host waits in no step but {usual}, as without distobs"


def no_harm_from_dumps(trial):
    answers = Counter()
    done = threading.Event()

    def force_dumps():
        while not done.wait(0.02):
            status, body = fixtures.dump_recorder(job, CULPRIT)
            answers["made" if status == 200 else "refused" if b"captur" in body else "failed"] += 1

    with Job(trial) as job:
        forcer = threading.Thread(target=force_dumps)
        forcer.start()
        try:
            watch_healthy(job)
        finally:
            done.set()
            forcer.join()
    require(answers["made"], "no dump was made")
    return f"{job.told('steps')[0]} captures; {answers['made']} dumps made, {answers['refused']} refused during one"


def costs(trial):
    """Leaves the microseconds of each call, without and with distobs, in the trial's figures."""
    for name, watched in (("without", False), ("with", True)):
        with Job(trial, watched) as job:
            for _ in job.polls("the figures"):
                if job.told("cost") and (not watched or any(each.get("steps") for each in job.ranks())):
                    break
            if watched:
                check_probe(job)
            trial.figures[name] = job.told("cost")[0]
    return "measured"
