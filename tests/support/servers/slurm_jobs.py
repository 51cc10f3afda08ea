"""The scripts that the tests run under Slurm, the commands of docs/slurm.md, and what a job must have left."""

import re
import zipfile

from support.jobs import NO_STRAGGLERS, TESTS

PAGE = (TESTS.parent / "docs" / "slurm.md").read_text()
BATCH_SCRIPT, LOGIN_COMMANDS, CANCEL, REQUEUE, MPIRUN = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
QUICK_TO_WARN = NO_STRAGGLERS | {"DISTOBS_STALL_AFTER": "2"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
STUCK = "WARNING  Rank 1 is asleep"
STUCK_LINE = "time.sleep(3600)"

# `FAULT` says what rank 1 does after some steps, and `ON_SIGTERM` what every rank's handler does.
TRAINER = """
    import signal
    env = os.environ
    if "RANK" not in env:
        mpi = "OMPI_COMM_WORLD_RANK" in env
        env["RANK"] = env["OMPI_COMM_WORLD_RANK" if mpi else "SLURM_PROCID"]
        env["WORLD_SIZE"] = env["OMPI_COMM_WORLD_SIZE" if mpi else "SLURM_NTASKS"]
        env["MASTER_ADDR"] = "node1" if "SLURM_JOB_ID" in env else "127.0.0.1"
        env["MASTER_PORT"] = "29500"
    asked = []
    if env.get("ON_SIGTERM") == "exit":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    elif env.get("ON_SIGTERM"):
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    fault = None if "SLURM_RESTART_COUNT" in env else env.get("FAULT")
    rank = toy.join()
    model, optimizer = toy.ddp()
    for step, batch in enumerate(toy.batches(20000 if fault else 12)):
        toy.train_step(model, optimizer, batch)
        if step == 12:
            reached("trained", parent=os.getppid(), folder=str(sys.modules["distobs.probe.attachment"].attachment.folder))
        if step == 12 and rank == 1 and fault == "hang":
            time.sleep(3600)
        if step == 12 and rank == 1 and fault == "raise":
            gate("raise")
            raise KeyError("labels")
        if env.get("ON_SIGTERM") == "checkpoint":
            stop = torch.tensor(float(bool(asked)))
            dist.all_reduce(stop)
            if stop:
                time.sleep(4 if rank == 0 else 0)  # longer than a stall takes to be found
                dist.barrier()
                reached("saved")
                break
    if not fault:
        gate()
"""


def summaries(log):
    return re.findall(r"^distobs: (run \S+ .*)", log, re.MULTILINE)


def findings(log):
    return re.findall(r"^distobs: ((?:WARNING|CRITICAL) .*)", log, re.MULTILINE)


def wait_until_watched(job):
    """Until the aggregator knows every rank."""
    job.until(
        lambda: '"unseen_ranks": []' in job.project.run("distobs", "doctor", "--json", job.id, check=False).stdout
    )


def assert_hang_was_kept(job, has_summary=True):
    log = job.log
    assert len([each for each in findings(log) if each.startswith(STUCK)]) == 1, log
    assert "CRITICAL" not in log, log
    assert log.count(f"the job was told to end. What was wrong at that moment:\n  {STUCK}") == 1, log
    if has_summary:
        (summary,) = summaries(log)
        assert "was cancelled" in summary, log
    (bundle,) = job.project.bundles()
    assert f"evidence saved: distobs doctor {bundle}" in log, log
    with zipfile.ZipFile(bundle) as archive:
        stacks = archive.read("stacks.txt").decode()
    assert stacks.count("Thread MainThread") == 2, stacks  # as only a living rank's is called
    verdict = job.project.run("distobs", "doctor", bundle, check=False)
    assert (verdict.returncode, STUCK in verdict.stdout) == (1, True), verdict.stdout
