"""`distobs top`, `distobs stacks` and `distobs doctor --html`, in a pipe and on a real terminal."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from rich.cells import cell_len

from distobs.cli import top_screen
from distobs.cli.live_jobs import local_jobs
from distobs.cli.main import main
from distobs.host import runtime
from distobs.model.findings import Diagnosis
from distobs.model.overview import NodeStates, Overview, ProgressPoint
from support.jobs import NO_STRAGGLERS, Job, torchrun
from support.recorders import Recorder, write

BUNDLES = Path(__file__).parents[1] / "bundles"
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
SCRIPT = r"""
    import threading
    rank = toy.join()
    model, optimizer = toy.ddp()
    scope = {"gate": gate}
    exec(compile("def save(): gate('go')", "/src/" + "\x1b]0;title\x07[red]漢字" * 9 + ".py", "exec"), scope)
    threading.current_thread().name = "\x1b[2J[bold]trainer"
    for step, batch in enumerate(toy.batches(20000)):
        if rank == 1 and os.path.exists("hang.gate"):
            scope["save"]()
        toy.train_step(model, optimizer, batch)
"""


class Terminal:
    def __init__(self, job, *arguments, **env):
        self.keyboard, self.far = pty.openpty()
        fcntl.ioctl(self.far, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        os.set_blocking(self.keyboard, False)
        env = (
            {name: value for name, value in job.env.items() if name not in ("NO_COLOR", "JOB_MARK")}
            | {"TERM": "xterm"}
            | env
        )
        self.process = subprocess.Popen(["distobs", *arguments], env=env, stdin=self.far, stdout=self.far)
        self.job, self.seen = job, b""

    def read(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self.seen += os.read(self.keyboard, 1 << 16)
        return self.seen.decode(errors="replace")

    def shows(self, text):
        self.job.until(lambda: text in self.read(), text)

    def wait(self):
        self.job.until(lambda: [self.read()] and self.process.poll() is not None, "the command's end")
        self.read()
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.far)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with contextlib.closing(Job(tmp_path_factory.mktemp("job"), SCRIPT, torchrun(3), **NO_STRAGGLERS)) as job:
        job.until(lambda: len(job.get("/api/v1/overview").json()["recent"]) > 1)
        yield job


def hang(job):
    job.open_gate("hang")
    job.until(lambda: job.finding("rank_stuck")["where"])


def assert_plain(text):
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", text)
    assert max(map(cell_len, text.splitlines())) <= 80


def test_top_of_a_healthy_job_is_plain_in_a_pipe(job):
    top = job.cli("top", FORCE_COLOR="1")
    assert (top.returncode, top.stderr) == (0, "")
    assert_plain(top.stdout)
    assert "Nothing is wrong." in top.stdout
    assert re.search(r"Step time +[\d.]+ m?s.*\nThroughput +[\d,.]+ samples/s.*\nLoss +\d", top.stdout)
    assert re.search(r"3 running \(\.\)\n.* 0-2  \.\.\.\n", top.stdout)
    assert json.loads(job.cli("top", "--json").stdout)["nodes"][0]["states"] == "..."


def test_top_follows_the_job_into_a_hang_and_gives_the_terminal_back(job):
    with contextlib.closing(Terminal(job, "top", "--interval", "0.2")) as terminal:
        terminal.shows("q quits")
        hang(job)
        terminal.shows("1 named by a finding (!), 2 waiting (w)")
        os.write(terminal.keyboard, b"q")
        assert terminal.wait() == 1
        assert termios.tcgetattr(terminal.far)[3] & termios.ECHO
        assert "\x1b]0;" not in terminal.read()
        left_behind = terminal.read().rpartition("\x1b[?1049l")[2]
        assert COLOUR.search(left_behind) and "w!w" in COLOUR.sub("", left_behind)


def test_stacks_puts_the_culprit_first_and_keeps_its_names_as_text(job):
    hang(job)
    for flags in ((), ("--all",)):
        stacks = job.cli("stacks", *flags)
        assert (stacks.returncode, stacks.stderr) == (1, "")
        assert_plain(stacks.stdout)
        assert r"\x1b[2J[bold]trainer" in stacks.stdout
        assert stacks.stdout.index("WARNING") < stacks.stdout.index("\nRank 1\n") < stacks.stdout.index("backward()")
    assert "\nRanks 0,2 (2 ranks)\n" in job.cli("stacks").stdout
    assert [group["ranks"] for group in json.loads(job.cli("stacks", "--json", "--ranks", "1").stdout)["groups"]] == [
        [1]
    ]
    assert "there is no rank 3" in job.cli("stacks", "--ranks", "3").stderr


@pytest.mark.parametrize("command", ["stacks", "doctor", "top --once"])
def test_a_terminal_gets_colour_unless_it_asks_for_none(job, command):
    hang(job)
    for env, coloured in (({}, True), ({"NO_COLOR": "1"}, False)):
        with contextlib.closing(Terminal(job, *command.split(), **env)) as terminal:
            assert terminal.wait() == 1
            assert bool(COLOUR.search(terminal.read())) is coloured
            assert "\x1b" not in COLOUR.sub("", terminal.read())


def test_doctor_writes_a_live_job_as_one_page(job, tmp_path):
    hang(job)
    assert job.cli("doctor", "--html", tmp_path / "incident.html").returncode == 1
    assert "scope[" in (tmp_path / "incident.html").read_text()


def test_top_says_when_the_job_no_longer_answers(job):
    with contextlib.closing(Terminal(job, "top", "--interval", "0.2")) as terminal:
        terminal.shows("q quits")
        job.kill()
        terminal.shows("the job has ended or is out of reach")


def test_the_page_never_replaces_a_file_of_another_kind(tmp_path):
    (kept := tmp_path / "incident.zip").write_bytes(b"evidence")
    result = CliRunner().invoke(main, ["doctor", str(BUNDLES / "uneven_inputs.zip"), "--html", str(kept)])
    assert (result.exit_code, kept.read_bytes()) == (2, b"evidence")


@pytest.mark.parametrize("name", ["rank0_raises", "segfault_in_backward", "never_joins", "half_the_shards_short"])
def test_stacks_of_a_bundle_account_for_every_rank(name):
    path = str(BUNDLES / f"{name}.zip")
    listing = json.loads(CliRunner().invoke(main, ["stacks", "--json", path]).stdout)
    told = {rank for group in listing["groups"] for rank in group["ranks"]} | {f["rank"] for f in listing["failed"]}
    assert told == set(range(json.loads(CliRunner().invoke(main, ["doctor", "--json", path]).stdout)["world_size"]))
    assert_plain(CliRunner().invoke(main, ["stacks", path]).stdout)


@pytest.mark.parametrize("command", ["doctor", "stacks"])
def test_beside_json_the_notes_go_to_stderr(command, tmp_path):
    write(tmp_path, [Recorder(0, {"0": [0]})])
    result = CliRunner().invoke(main, [command, "--json", str(tmp_path)])
    assert json.loads(result.stdout)["run_id"] == tmp_path.name
    assert "distobs: The dumps have no entries" in result.stderr


def test_one_bad_node_among_simulated_thousands_fits_a_small_screen():
    nodes = [
        NodeStates(
            f"a-long-name-of-a-training-job-node-{n}", [(8 * n, 8 * n + 8, 1)], "ww!wwwww" if n == 400 else "w" * 8
        )
        for n in range(512)
    ]
    recent = [ProgressPoint(99 - n, n, 0.5, None, "nan" if n > 97 else str(1e308 * (-1) ** n)) for n in range(100)]
    diagnosis = Diagnosis(run_id="simulated", world_size=4096, status="unknown")
    overview = Overview(diagnosis=diagnosis, nodes=nodes, steps=(99, 100), recent=recent)
    lines = [line.plain for line in top_screen.lines(overview, "at http://node-0:26000", height=23)]
    assert len(lines) == 23
    assert_plain(text := "\n".join(lines))
    assert "node-400  3200-3207  ww!wwwww" in text
    assert re.search(r"Throughput +not known\nLoss +nan +\S+!!\n", text)


def commands(group, path=()):
    for name, command in group.commands.items():
        yield (*path, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


@pytest.mark.parametrize("path", [(), *commands(main)], ids=" ".join)
def test_every_help_has_an_example(path):
    text = CliRunner().invoke(main, [*path, "--help"]).stdout
    command = " ".join(["distobs", *path])
    assert re.search(rf'Examples?:\n(.*\n)*? +(\w+=\S+ |eval "\$\()*{command}\b', text)
    assert_plain(text)


@pytest.mark.parametrize("command", ["top", "stacks", "doctor"])
def test_with_no_job_a_command_says_how_to_start_one(command, monkeypatch, tmp_path):
    monkeypatch.setenv("DISTOBS_DIR", str(tmp_path))
    monkeypatch.setattr("distobs.host.runtime.node_folders", list)
    result = CliRunner().invoke(main, [command])
    assert result.exit_code == 2 and "distobs run -- torchrun" in result.stderr


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_nodes_on_one_machine_the_aggregators_token_is_taken(order, tmp_path, monkeypatch):
    state = {"process": runtime.process_key(os.getpid()), "run_id": "run", "world_size": 2, "run_folder": None}
    state |= {"read_token": "read", "local_url": "http://localhost:1", "trust": [None, None]}
    for name, aggregator in (("first", None), ("second", "http://localhost:1")):
        (tmp_path / name).mkdir()
        own = {"aggregator": aggregator, "control_token": name}
        (tmp_path / name / runtime.AGENT_STATE).write_text(json.dumps(state | own))
    monkeypatch.setattr(runtime, "node_folders", lambda: sorted(tmp_path.iterdir())[::order])
    assert [(job.token, job.reads_only) for job in local_jobs()] == [("first", False)]
