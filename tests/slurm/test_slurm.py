"""docs/slurm.md, on a real cluster."""

import json
import sys

import pytest

from support import unprivileged
from support.jobs import PATIENT, need
from support.servers import slurm_jobs as page
from support.servers.slurm_jobs import QUICK_TO_WARN, STUCK, TRAINER, findings, summaries


def typed(job, command, **options):
    return job.project.run("env", f"JOBID={job.id}", "bash", "-c", command, **options)


def assert_login_commands_work(job):
    doctor, stacks, top, report = (typed(job, line, check=False) for line in page.LOGIN_COMMANDS.splitlines())
    assert (doctor.returncode, STUCK in doctor.stdout) == (1, True), doctor
    assert page.STUCK_LINE in stacks.stdout, stacks
    assert "Rank 1 is asleep" in top.stdout, top
    assert (report.returncode, "Goodput" in report.stdout) == (0, True), report
    return doctor.stdout


def assert_others_are_refused(job):
    for line in page.LOGIN_COMMANDS.splitlines():
        other = ["unshare", "--mount", sys.executable, unprivileged.__file__, "env", f"JOBID={job.id}", "bash", "-c"]
        # Under a shell, as that helper compares its mounts with its parent's.
        refused = job.project.run("sh", "-c", '"$@"; exit $?', "sh", *other, line, check=False)
        assert (refused.returncode, refused.stdout) == (2, ""), refused
        assert "only its owner can read it" in refused.stderr, refused


def test_a_hang_is_seen_from_the_login_host_and_kept_when_the_job_is_cancelled(project):
    job = project(TRAINER, FAULT="hang", **QUICK_TO_WARN).submit(page.BATCH_SCRIPT)
    job.logged(STUCK)
    assert "http://node1:26000" in assert_login_commands_work(job)
    assert_others_are_refused(job)
    typed(job, page.CANCEL)
    assert job.wait() == "CANCELLED"
    page.assert_hang_was_kept(job)
    assert "The run has since been cancelled." in assert_login_commands_work(job)


def test_variables_alone_keep_a_hang_though_the_script_handles_sigterm(project):
    user = project(TRAINER, FAULT="hang", ON_SIGTERM="exit", **QUICK_TO_WARN)
    job = user.submit('eval "$(distobs env)"\nsrun python train.py')
    job.logged(STUCK)
    typed(job, page.CANCEL)
    job.wait()
    page.assert_hang_was_kept(job)


def test_a_requeue_is_the_next_attempt_and_a_further_step_is_not(project):
    user = project(TRAINER, FAULT="none", **PATIENT)
    user.open_gate()
    job = user.submit("srun distobs run -- python train.py\n" * 2, "--open-mode=append")
    job.reached("trained", 2)
    page.wait_until_watched(job)
    typed(job, page.REQUEUE)
    job.logged("was cancelled")
    job.until(lambda: job.state == "PENDING")
    user.run("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    assert job.wait() == "COMPLETED", job.log
    first, *later = summaries(job.log)
    assert "was cancelled" in first
    assert [each.startswith(f"run {job.id} finished") and "1 restart)" in each for each in later] == [True] * 2, job.log
    assert not findings(job.log)
    assert not user.bundles()
    assert json.loads(user.run("distobs", "doctor", "--json", job.id).stdout)["attempt"] == 1


def test_a_script_in_the_shell_of_salloc_is_one_rank(project):
    user = project("toy.network()(torch.ones(1, 16))", SHELL="/bin/sh")
    shell = user.run(need("script"), "-qec", "salloc --ntasks 4", "/dev/null", stdin=None, input=LONE_SCRIPT)
    assert "step=4294967290 tasks=4" in shell.stdout
    assert "(1 rank)" in shell.stdout, shell.stdout


LONE_SCRIPT = "echo step=$SLURM_STEP_ID tasks=$SLURM_NTASKS; distobs run -- python train.py </dev/null; exit\n"


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_failure_under_mpirun_is_told_once(project, nodes):
    need("mpirun")
    user = project(TRAINER, FAULT="raise", OMPI_MCA_rmaps_base_oversubscribe="1", **page.AS_ROOT, **PATIENT)
    if nodes == 1:
        user.open_gate("raise")
        log = user.run("bash", "-c", page.MPIRUN, check=False).stderr
    else:
        job = user.submit(page.MPIRUN, "--ntasks-per-node=1")
        page.wait_until_watched(job)
        user.open_gate("raise")
        assert job.wait() == "FAILED"
        log = job.log
    (finding,) = findings(log)
    assert finding.startswith("CRITICAL  Rank 1 raised KeyError"), log
    (summary,) = summaries(log)
    assert " failed after " in summary, log
    assert "(2 ranks)" in summary, log
