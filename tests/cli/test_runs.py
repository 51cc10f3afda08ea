"""`distobs runs`, `distobs report` and `distobs doctor`, on the records of runs that have ended."""

import json
import re
import shlex
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from distobs.aggregator.incidents import bundle
from distobs.cli import live_jobs
from distobs.cli.main import main
from support.recorders import Recorder, write
from support.run_records import STARTED, eventful, record, saved, with_finding

BUNDLE = Path(__file__).parents[1] / "bundles" / "uneven_inputs.zip"
HOSTILE = "\x1b[2J[red]$(touch x) 'a'\nb"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """DISTOBS_DIR, on a machine where no job is running."""
    monkeypatch.setattr(live_jobs, "local_jobs", list)
    monkeypatch.setenv("DISTOBS_DIR", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "state"


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def reported(*arguments):
    result = cli("report", "--json", *arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    return json.loads(result.stdout)


def refusal(*arguments):
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def with_bundle(root, state="failed"):
    folder = saved(record(bundle.read(BUNDLE).snapshot.run_id, state), root).parent
    return Path(shutil.copy(BUNDLE, folder / "incident-001.zip"))


def test_runs_lists_live_and_ended_ones_and_names_a_damaged_record(root):
    saved(eventful("troubled"), root)
    saved(record("killed", "running", started=STARTED + 1000), root)
    saved(record("live", "running", started=time.time() - 30, checkpoint=0.1), root)
    damaged = saved(record("damaged"), root)
    damaged.write_bytes(damaged.read_bytes()[:999])
    (root / "only-bundles").mkdir()
    (root / "agent.log").touch()
    result = cli("runs")
    rows = [re.split("  +", line) for line in result.stdout.splitlines()]
    assert [row[:2] + row[3:4] + row[5:] for row in rows] == [
        ["RUN", "STATE", "RANKS", "STEPS", "GOODPUT", "FINDING OR BOTTLENECK"],
        ["live", "running", "16", "200", "42%", "checkpoints 40%"],
        ["killed", "lost", "16", "200", "69%"],
        ["troubled", "finished", "16", "1,400", "48%", "rank_died and 1 more; input 31%"],
    ]
    assert (result.exit_code, result.stderr) == (0, f"distobs: warning: {damaged} is cut short\n")
    document = json.loads(cli("runs", "--json").stdout)
    assert [run["bottleneck"] for run in document["runs"]] == ["checkpoint", None, "input"]
    assert [each["path"] for each in document["unreadable"]] == [str(damaged)]


def test_no_runs_are_no_error_but_a_mistyped_folder_is(root):
    assert cli("runs").stdout == f"No run is recorded under {root}.\n"
    assert json.loads(cli("runs", "--json").stdout) == {"runs": [], "unreadable": []}
    assert "typo cannot be read: No such file" in refusal("runs", "--dir", "typo")


def test_by_host_puts_the_bad_node_first(root):
    for number in range(5):
        made = record(f"run-{number}", started=STARTED + number, hosts=["good", "unlucky", *["bad"] * (number < 4)])
        if number < 3:
            with_finding(made, "gpu_fault", "xid", "bad", critical=True)
        if number == 1:
            with_finding(with_finding(made, host="bad"), host="unlucky", times=9)
        saved(made, root)
    rows = [re.split("  +", line) for line in cli("runs", "--by-host").stdout.splitlines()[1:]]
    assert [row[:4] + row[5:] for row in rows] == [
        ["bad", "3 of 4 runs", "4", "run-2", "gpu_fault (xid) x3, straggler (input) x1"],
        ["unlucky", "1 of 5 runs", "9", "run-1", "straggler (input) x9"],
    ]
    worst = json.loads(cli("runs", "--by-host", "--json").stdout)["hosts"][0]
    assert worst["findings"][0] == {"kind": "gpu_fault", "cause": "xid", "times": 3, "critical": True}


def test_a_report_leads_with_goodput_and_the_largest_bottleneck(root):
    saved(eventful(), root)
    result = cli("report")
    lead = result.stdout.split("\n\n")[1].splitlines()
    assert (result.exit_code, lead[0]) == (0, "Goodput 48%: 2 min 26 s of 5 min 06 s went into training.")
    assert lead[1].startswith("Waiting for input took")
    for pattern in (
        r"\n    imports +4\.1 s +1%\n",
        r"84\.1 samples/s, 10,764 tokens/s",
        r"MFU   21\.3%, an estimate\. 6 FLOPs",
        r"86%  /src/data\.py:17 in __getitem__.*\(in a DataLoader worker\)\n +image = decode\(path\)",
        r"Try:  The DataLoader has num_workers=2",
        r"Gain: At most 93\.9 s, 31% of the run",
        r"WARNING  Rank 9 .*\n  40\.0 s into the run, for 6\.0 s, on gpu-1\.",
    ):
        assert re.search(pattern, result.stdout), pattern
    document = reported()
    assert sum(document["seconds"].values()) == pytest.approx(document["wall_seconds"])


def test_a_run_is_found_by_whatever_names_it(root, tmp_path):
    path = saved(record("a/b c", started=STARTED + 1000), root)
    saved(record("older"), root)  # whose file is newer, as after a copy
    (root / "of-another-tool").mkdir()
    (root / "of-another-tool" / "run.json").write_text('{"status": "COMPLETED"}')
    renamed = shutil.copy(path, tmp_path / "baseline")
    archives = [shutil.make_archive("artifact", form, root) for form in ("zip", "tar", "gztar")]
    for target in ("a/b c", path, path.parent, root, tmp_path, renamed, *archives):
        assert reported(target)["run_id"] == "a/b c", target
    assert (reported()["run_id"], reported("older")["run_id"]) == ("a/b c", "older")


def test_a_bundle_leads_to_its_runs_record_or_to_a_message(root, tmp_path):
    beside = with_bundle(tmp_path / "elsewhere")
    run_id = reported(beside)["run_id"]
    saved(record("another"), tmp_path)
    alone = shutil.copy(BUNDLE, tmp_path / "another")
    assert f"an incident of run {run_id}" in refusal("report", alone)
    with_bundle(root)
    assert reported(alone)["run_id"] == run_id


def test_what_holds_no_times_is_refused_with_the_reason(root, tmp_path):
    assert "holds no run's record" in refusal("report")
    assert f"and no recorded run under {root}" in refusal("report", "4242")
    Path("job.log").write_text("step 1 loss 2.5\n")
    assert "logs, such as job.log, do not say where a run's time went" in refusal("report", "job.log")
    assert "there is no run's record (run.json) under" in refusal("report", tmp_path)
    recorder = Recorder(0, {"0": range(1)})
    recorder.collective()
    Path("dumps").mkdir()
    write(tmp_path / "dumps", [recorder])
    assert "flight-recorder dumps, as in dumps, do not say" in refusal("report", "dumps")
    path = saved(record("later"), root)
    Path("report.json").write_text(cli("report", "--json").stdout)
    assert "is a report, not a run's record" in refusal("report", "report.json")
    path.write_bytes(path.read_bytes().replace(b'"version":1', b'"version":2'))
    for command in ("report", "doctor"):
        for target in ("later", path, root):
            assert f"{path} has format version 2" in refusal(command, target)


def test_against_is_a_gate(root):
    for made in (record("a", points=60), record("again", points=60), record("slow", points=60, input=0.05)):
        saved(made, root)
    saved(record("stepless", points=0), root)
    codes = {run: cli("report", run, "--against", "a").exit_code for run in ("again", "slow", "stepless")}
    assert codes == {"again": 0, "slow": 1, "stepless": 2}
    assert cli("report", "a", "--against", "slow").exit_code == 0
    result = cli("report", "slow", "--against", "a", "--json", "--html", "page.html")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["verdict"], document["changes"][0]["cause"]) == (1, "slower", "input")
    assert document["changes"][0]["seconds_per_step"] == pytest.approx(0.05, rel=0.05)
    assert document.items() >= reported("slow").items()
    assert (
        "Slower than a" in Path("page.html").read_text()
        and "Slower than a" in cli("report", "slow", "--against", "a").stdout
    )
    assert "compares a run with itself" in cli("report", "a", "--against", "a").stderr


def test_html_overwrites_no_other_kind_of_file(root):
    path = saved(record(), root)
    result = cli("report", "--html", path)
    assert (result.exit_code, "is no .html file" in result.stderr, reported()["steps"]) == (2, True, 200)


def test_the_users_text_stays_text(root):
    made = with_finding(record(HOSTILE, hosts=[HOSTILE], input=0.05), HOSTILE, HOSTILE, HOSTILE)
    path = saved(made, root)
    for arguments in (["runs"], ["runs", "--by-host"], ["report"], ["doctor"]):
        output = cli(*arguments).stdout
        assert "\x1b" not in output and "[red]$(touch x)" in output
    assert len(cli("runs").stdout.splitlines()) == 2
    assert shlex.split(cli("doctor").stdout.rpartition("went: ")[2]) == ["distobs", "report", str(path)]


def test_doctor_points_from_a_healthy_ended_run_to_its_report(root, tmp_path):
    path = saved(record("calm"), root)
    for target in ([], ["calm"], [path], [path.parent], [root]):
        result = cli("doctor", *target)
        assert (result.exit_code, "The run ended with no finding." in result.stdout) == (0, True)
        assert result.stdout.endswith(": distobs report calm\n")
    result = cli("doctor", "calm", "--json", "--html", "page.html")
    assert (json.loads(result.stdout)["status"], "distobs report calm" in result.stderr) == ("healthy", True)
    other = saved(record("calm"), tmp_path / "my runs")
    assert cli("doctor", "calm", "--dir", "my runs").stdout.endswith(f"distobs report '{other}'\n")


@pytest.mark.parametrize(
    ("made", "status", "code"),
    [
        (record(state="failed"), "unknown", 2),
        (record(state="running"), "unknown", 2),
        (record(state="running", started=time.time() + 3600), "unknown", 2),
        (with_finding(record()), "warning", 1),
        (eventful(), "critical", 1),
    ],
)
def test_doctor_calls_no_other_run_healthy(root, made, status, code):
    saved(made, root)
    for target in (made.run_id, root):
        result = cli("doctor", target, "--json")
        assert (json.loads(result.stdout)["status"], result.exit_code) == (status, code)
        assert "ended with no finding" not in result.stderr


@pytest.mark.parametrize("more_steps", [0, 1])
def test_doctor_says_if_a_cancelled_run_had_got_past_its_bundle(root, more_steps):
    snapshot = bundle.read(with_bundle(root)).snapshot
    steps = max(state.steps for state in snapshot.ranks.values()) + more_steps
    saved(record(snapshot.run_id, "cancelled", points=1, steps=steps), root)
    said = cli("doctor", snapshot.run_id).stdout
    assert said.endswith(" has since been cancelled.\n")
    assert ("trained on after this" in said) == bool(more_steps)


def test_the_id_of_an_array_leads_to_its_tasks(root):
    for run_id in ("7_10", "7_2", "70_1"):
        saved(record(run_id), root)
    for command in ("doctor", "report", "top", "stacks"):
        result = cli(command, "7")
        assert result.exit_code == 2
        assert "job 7 is an array, and each task is a run of its own. Name one, such as 7_2" in result.stderr


def test_doctor_still_prefers_a_bundle_and_says_if_a_run_came_after_it(root):
    path = with_bundle(root)
    verdict = cli("doctor", path)
    assert cli("doctor").stdout.startswith(verdict.stdout.rpartition("\n\n")[0])
    assert "No job of yours is being watched" in cli("doctor").stdout
    for target in ([path.parent.name], [root]):
        result = cli("doctor", *target)
        since = "" if target == [root] else "\nThe run trained on after this, and has since failed.\n"
        assert (result.exit_code, result.stdout) == (1, verdict.stdout + since)
    saved(record("calm", started=STARTED + 1000), root)
    result = cli("doctor", root)
    assert (result.exit_code, "The newest run is calm (finished)" in result.stdout) == (1, True)


@pytest.mark.parametrize("command", [["top"], ["dump"], ["knob", "list"]], ids=" ".join)
@pytest.mark.parametrize("name", ["a bundle.zip", "at 12:30.zip", "job.log", "state/calm"])
def test_a_command_for_live_jobs_says_what_reads_a_file(root, command, name):
    saved(record("calm"), root)
    if not Path(name).exists():
        shutil.copy(BUNDLE, name)
    said = refusal(*command, name)
    assert f"{name} is a {'folder' if '/' in name else 'file'}, and this command takes a run id or an address" in said
    assert f"distobs doctor {shlex.quote(name)}\n" in said


def test_stacks_of_a_record_lists_the_findings_that_it_speaks_of(root):
    made = eventful("troubled")
    path = saved(made, root)
    for target in ("troubled", path, path.parent):
        said = refusal("stacks", target)
        assert "run troubled (finished) has saved no stacks" in said
        listed, note, _ = said.partition("These were found")
        assert note and all(past.finding.summary in listed for past in made.findings)


def test_stacks_of_a_log_says_what_reads_it():
    shutil.copy(Path(__file__).parents[1] / "unwatched" / "h100" / "watchdog.txt", "job.log")
    assert refusal("stacks", "job.log").endswith("does not read logs. This one does: distobs doctor job.log\n")


def test_a_run_that_has_only_a_bundle_is_found_by_its_id(root):
    stopped = BUNDLE.with_name("rank0_stopped.zip")
    folder = root / bundle.read(stopped).snapshot.run_id
    folder.mkdir(parents=True)
    shutil.copy(stopped, folder / "incident-001.zip")
    for command in ("doctor", "top", "stacks"):
        result = cli(command, folder.name)
        said = " ".join(result.stdout.split())
        assert (result.exit_code, "Rank 0 is stopped" in said, "It has no record (run.json)" in said) == (1, True, True)
    assert "a bundle holds only one moment" in refusal("report", folder.name)
    assert f"run {folder.name} has ended" in refusal("knob", "list", folder.name)


def test_help_says_what_a_setting_takes_and_holds_no_markdown():
    said = " ".join(cli("run", "--help").stdout.split())
    assert "--dir FOLDER Where each run's record and incident bundles are kept." in said
    assert "--hang-after DURATION" in said and "Values: auto, token or none." in said
    assert "](" not in said and "`" not in said
