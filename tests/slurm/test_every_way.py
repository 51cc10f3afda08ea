"""Every way to start a job against every way to end it, under both of Slurm's ways to track processes."""

import json

import pytest

from support.jobs import PATIENT, need
from support.servers import slurm_jobs as page
from support.servers.slurm import TORCHRUN, Project, Slurm
from support.servers.slurm_jobs import QUICK_TO_WARN, STUCK, TRAINER, findings, summaries

VARIABLES = 'eval "$(distobs env)"\n'
WAYS = {
    "inside": "{before}{launcher} distobs run -- {command}",
    "outside": "{before}distobs run -- {launcher} {command}",
    "variables": VARIABLES + "{before}{launcher} {command}",
}
COMMANDS = {"torchrun": TORCHRUN, "tasks": "python train.py"}
COUNTER = """
    import json, signal
    got = []
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGURG):
        signal.signal(number, lambda number, _: got.append(signal.Signals(number).name))
    toy.network()(torch.ones(1, 16))
    reached("ready")
    while os.environ["LAST_SIGNAL"] not in got:
        time.sleep(0.001)
    for _ in range(500):  # the time for a second one to come
        time.sleep(0.001)
    reached("counted", got=sorted(got))
"""


@pytest.fixture(scope="module", params=["linuxproc", "cgroup"])
def slurm(request, tmp_path_factory):
    cluster = Slurm(tmp_path_factory.mktemp("slurm"), request.param)
    yield cluster
    cluster.close()


def script(way, command, launcher="srun", before=""):
    return WAYS[way].format(before=before, launcher=launcher, command=command)


def has_time(slurm, way, command):
    """Whether a process of the step waits for the agent."""
    return slurm.proctrack != "cgroup" or way == "inside" or command == "torchrun"


@pytest.mark.parametrize("handler", [None, "note"])
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("way", WAYS)
def test_a_cancelled_hang_is_kept(slurm, project, way, command, handler):
    if not handler and not has_time(slurm, way, command):
        pytest.skip("Slurm kills the agent with the ranks")
    job = project(TRAINER, FAULT="hang", ON_SIGTERM=handler, **QUICK_TO_WARN).submit(script(way, COMMANDS[command]))
    job.logged(STUCK)
    job.project.run("scancel", job.id)
    job.wait()
    page.assert_hang_was_kept(job, has_summary=not handler)


def test_a_trap_keeps_the_verdict_of_an_aggregator_on_another_node_than_the_script(project):
    user = project(TRAINER, FAULT="hang", WORLD_SIZE="2", MASTER_ADDR="node2", MASTER_PORT="29500", **QUICK_TO_WARN)
    job = user.submit("trap : TERM\nsrun distobs run -- sh -c 'RANK=$((1 - SLURM_PROCID)) exec python train.py'")
    job.logged(STUCK)
    user.run("scancel", job.id)
    job.wait()
    page.assert_hang_was_kept(job)


def test_the_next_node_speaks_when_the_aggregators_is_lost(project):
    user = project(TRAINER, FAULT="none", **PATIENT)
    job = user.submit("srun distobs run -- python train.py")
    page.wait_until_watched(job)
    job.reached("trained", 2)
    (rank,) = (json.loads(path.read_text()) for path in user.folder.glob("trained.0.*.reached"))
    state = json.loads(user.run("cat", f"{rank['folder']}/agent.json", host="node1").stdout)
    pids = f"{state['process'].partition('-')[0]} {rank['parent']} {rank['pid']}"
    user.run("sh", "-c", f"kill -STOP {pids}; kill -KILL {pids}", host="node1")
    job.wait()
    (finding,) = findings(job.log)
    assert "node1" in finding, job.log
    assert len(summaries(job.log)) == 1, job.log


def test_a_hang_is_kept_at_the_time_limit(project):
    user = project(TRAINER, FAULT="hang", **QUICK_TO_WARN)
    job = user.submit(page.BATCH_SCRIPT, "--time=1")
    assert job.wait() == "TIMEOUT"
    assert f"What was wrong at that moment:\n  {STUCK}" in job.log
    assert (len(findings(job.log)), len(summaries(job.log)), len(user.bundles())) == (1, 1, 1), job.log


@pytest.mark.parametrize("handler", [None, "checkpoint"])
@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_job_that_is_cancelled_leaves_nothing(slurm, project, way, handler):
    user = project(TRAINER, FAULT="none", ON_SIGTERM=handler, **QUICK_TO_WARN)
    job = user.submit(script(way, "python train.py"))
    job.reached("trained", 2)
    page.wait_until_watched(job)
    user.run("scancel", job.id)
    job.wait()
    assert len(list(user.folder.glob("saved.*.reached"))) == (2 if handler else 0)
    assert (findings(job.log), user.bundles()) == ([], []), job.log
    if has_time(slurm, way, "tasks"):
        assert ["was cancelled" in each for each in summaries(job.log)] == [True], job.log


def test_sigusr1_may_ask_for_a_checkpoint(project):
    user = project(TRAINER.replace("SIGTERM,", "SIGUSR1,"), FAULT="none", ON_SIGTERM="checkpoint", **PATIENT)
    job = user.submit("srun distobs run -- python train.py")
    page.wait_until_watched(job)
    job.reached("trained", 2)
    user.run("scancel", "--signal=USR1", job.id)
    assert job.wait() == "COMPLETED"
    assert (findings(job.log), user.bundles()) == ([], []), job.log
    assert [" finished " in each for each in summaries(job.log)] == [True], job.log


@pytest.mark.parametrize(
    ("launcher", "before", "options", "scancel", "last"),
    [
        pytest.param("srun", "", [], [], "SIGTERM", id="scancel"),
        pytest.param("srun", "", [], ["--signal=USR1"], "SIGUSR1", id="signal"),
        pytest.param("srun", "", [], ["--signal=URG"], "SIGURG", id="urgent"),
        pytest.param("srun", "exec ", [], ["--signal=USR1", "--batch"], "SIGUSR1", id="batch"),
        pytest.param("srun", "trap : USR1; ", [], ["--signal=USR1", "--full"], "SIGUSR1", id="full"),
        pytest.param("srun", "", ["--time=1", "--signal=USR1@20"], None, "SIGTERM", id="time limit"),
        pytest.param("mpirun -n 2 --map-by node", "exec ", [], ["--signal=USR1", "-b"], "SIGUSR1", id="mpirun"),
        pytest.param("mpirun -n 2 --map-by node", "exec ", [], ["--signal=TERM", "-b"], "SIGTERM", id="mpirun ends"),
    ],
)
def test_ranks_get_each_signal_as_often_as_without_distobs(slurm, tmp_path, launcher, before, options, scancel, last):
    need(launcher.split()[0])
    scripts = {way: script(way, "python train.py", launcher, before) for way in WAYS}
    scripts["without"] = f"{before}{launcher} python train.py"
    jobs = {
        way: Project(slurm, tmp_path / way, COUNTER, LAST_SIGNAL=last, **page.AS_ROOT).submit(text, *options)
        for way, text in scripts.items()
    }
    counts = {}
    try:
        for job in jobs.values():
            job.reached("ready", 2)
        for way, job in jobs.items():
            if scancel is not None:
                slurm.run("scancel", *scancel, job.id)
            job.reached("counted", 2)
            counts[way] = [json.loads(path.read_text())["got"] for path in job.project.folder.glob("counted.*.reached")]
    finally:
        slurm.clear()
    print(counts)
    assert counts == dict.fromkeys(counts, counts["without"])


def test_each_nodes_own_output_file_has_the_verdict(project):
    user = project(TRAINER, FAULT="raise", **PATIENT)
    job = user.submit("srun --output=%N.log distobs run -- python train.py")
    page.wait_until_watched(job)
    user.open_gate("raise")
    job.wait()
    for node in ("node1", "node2"):
        log = (user.folder / f"{node}.log").read_text()
        assert len(summaries(log)) == 1, log
        assert "\n  CRITICAL  Rank 1 raised KeyError" in log, log


def test_a_failure_is_told_once_though_srun_kills_the_other_tasks(project):
    user = project(TRAINER, FAULT="raise", **PATIENT)
    job = user.submit("srun --kill-on-bad-exit --ntasks-per-node=2 distobs run -- python train.py", "--ntasks=4")
    page.wait_until_watched(job)
    user.open_gate("raise")
    job.wait()
    (finding,) = findings(job.log)
    assert finding.startswith("CRITICAL  Rank 1 raised KeyError"), job.log
    (summary,) = summaries(job.log)
    assert " failed after " in summary


def test_the_tasks_of_an_array_are_runs_of_their_own(project):
    user = project("toy.network()(torch.ones(1, 16))")
    job = user.submit("#!/bin/bash\ndistobs run -- python train.py", "--array=3-4")
    job.wait()
    for task in (3, 4):
        (summary,) = summaries((user.folder / f"slurm-{job.id}_{task}.out").read_text())
        assert summary.startswith(f"run {job.id}_{task} finished")
        assert summary.endswith("(1 rank)")
        assert user.run("distobs", "doctor", f"{job.id}_{task}").returncode == 0


def test_a_heterogeneous_step_is_one_run(project):
    user = project(TRAINER, **PATIENT)
    user.open_gate()
    task = "distobs run -- python train.py"
    header = "#!/bin/bash\n#SBATCH --nodelist=node1\n#SBATCH hetjob\n#SBATCH --nodelist=node2\n"
    job = user.submit(f"{header}srun {task} : {task}")
    job.wait()
    (summary,) = summaries(job.log)
    assert summary.startswith(f"run {job.id} finished"), job.log
    assert summary.endswith("(2 ranks)"), job.log
