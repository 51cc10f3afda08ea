"""Records of runs that never took place, whose figures add up as a real one's do."""

import random

from distobs.model.findings import Finding, Place
from distobs.model.runs.record import Attempt, Culprit, Line, Mfu, PastFinding, Point, RunRecord, Traits
from distobs.runs import store

STARTED = 1_790_000_000.0
START_UP = {"launch": 1.2, "imports": 4.1, "rendezvous": 0.6, "setup": 3.1}
STEP = {"compute": 0.1, "communication": 0.004, "script": 0.001}
BATCH, LENGTH = 16, 128
LOADING = [
    Line(file="/src/data.py", line=17, function="__getitem__", text="image = decode(path)", share=0.86, samples=430,
         inside="open (PIL/Image.py)", worker=True),
    Line(file="/src/train.py", line=58, function="main", text="for batch in loader:", share=0.99, samples=495),
]  # fmt: skip


def record(run_id="brave-otter-4821", state="finished", points=20, steps=10, started=STARTED, hosts=None, **step):
    """Each point has that many `steps`. The other keywords are a step's seconds in a part, as in `input=0.05`."""
    hosts = hosts or ["gpu-0", "gpu-1"]
    made = RunRecord(
        writer="distobs 0.1.0",
        run_id=run_id,
        state=state,
        started=started,
        updated=started,
        world_size=8 * len(hosts),
        traits=Traits(loader_workers=2, reductions_per_step=1.0),
        mfu=Mfu(peak_flops=989e12, method="6 FLOPs for each of 124M parameters and each token, over an H100's peak."),
        host_count=len(hosts),
        hosts=hosts,
        command=["python", "train.py", "--config", "configs/base.yaml", "--api-key", "***"],
        versions={"Python": "3.11.9", "torch": "2.13.0", "NCCL": "2.27.3", "default dtype": "torch.float32"},
        variables={"OMP_NUM_THREADS": "1", "NCCL_DEBUG": "WARN", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"},
        lines={
            "input": list(LOADING),
            "checkpoint": [
                Line(file="/src/train.py", line=71, function="main", text="torch.save(state, path)", share=1)
            ],
        },
    )
    return with_attempt(made, points, steps, **step)


def with_attempt(made, points=20, steps=10, repeated=0, **step):
    """Adds an attempt, which does the last `repeated` steps again."""
    noise = random.Random(f"{made.run_id} {len(made.attempts)}")
    seconds = {"restart": 12.0} if made.attempts else dict(START_UP)
    attempt = Attempt(key=str(len(made.attempts)), started=made.updated, state=made.state, world_size=made.world_size)
    at = made.updated - made.started + sum(seconds.values())
    count = made.history[-1].step - repeated if made.history else 0
    for _ in range(points):
        spent = {part: round(steps * each * noise.uniform(0.97, 1.03), 4) for part, each in (STEP | step).items()}
        at, count, attempt.steps = at + sum(spent.values()), count + steps, attempt.steps + steps
        for part, each in spent.items():
            part = "repeated" if attempt.steps <= repeated else part
            seconds[part] = round(seconds.get(part, 0) + each, 4)
        loss = round(2 + 20 / count**0.5 + noise.uniform(0, 0.1), 4)
        samples = steps * BATCH
        made.history.append(
            Point(
                at=round(at, 3),
                step=count,
                steps=steps,
                seconds=spent,
                samples=samples,
                tokens=samples * LENGTH,
                loss=loss,
            )
        )
    attempt.seconds, attempt.repeated_steps = seconds, min(repeated, attempt.steps)
    attempt.samples, attempt.tokens = attempt.steps * BATCH, attempt.steps * BATCH * LENGTH
    attempt.flops = attempt.steps * made.world_size * 4e13
    made.attempts.append(attempt)
    made.updated = made.started + at
    return made


def with_finding(made, kind="straggler", cause="input", host="gpu-1", critical=False, at=12.0, times=1):
    finding = Finding(
        kind=kind,
        cause=cause,
        severity="critical" if critical else "warning",
        ranks=[9],
        hosts=[host],
        summary="Rank 9 is slower than the others: it waits 41 ms longer for each batch.",
        evidence=["rank 9: 52 ms for input", "the others: 11 ms"],
        advice="Look at what that rank reads, and from where.",
        where=[Place(9, "/src/train.py", 58, "main", "for batch in loader:")],
    )
    made.findings.append(PastFinding(finding=finding, at=at, times=times, seconds=6.0))
    made.culprits.append(Culprit(host=host, kind=kind, cause=cause, times=times, critical=critical))
    return made


def eventful(run_id="brave-otter-4821"):
    """Bound by input and checkpoints, with two findings, and a restart that loses work."""
    made = record(run_id, points=60, input=0.05, checkpoint=0.015)
    with_finding(
        with_finding(made, at=40.0), "rank_died", "exception", critical=True, at=made.updated - made.started - 6
    )
    return with_attempt(made, points=90, repeated=100, input=0.08, checkpoint=0.015, evaluation=0.004)


def saved(made, root):
    return store.write(made, store.run_folder(str(root), made.run_id))
