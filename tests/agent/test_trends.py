"""What the agent makes of a rank's counters and of its process, second by second."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from distobs.agent.rank.signs_of_work import SignsOfWork
from distobs.agent.rank.trends import KEPT_PAST_WINDOWS, Pace
from distobs.host import procfs, runtime
from distobs.host.process import CpuQuota, RankProcess
from distobs.model.catalogue import STEP_BUCKETS
from distobs.model.snapshot import Writing
from distobs.protocol import layout
from support.jobs import need, until


def paced(lengths):
    steps, cells = [], [0.0] * layout.FIXED_CELLS
    pace = Pace(lambda: reversed(steps))
    for seconds in lengths:
        steps.append(seconds)
        cells[layout.STEPS] += 1
        cells[layout.STEP_COUNTS + sum(seconds > bound for bound in STEP_BUCKETS)] += 1
        for cell in (layout.STEP_SECONDS, layout.PHASE_SECONDS):
            cells[cell] += seconds
        pace.update(cells, cells[layout.STEP_SECONDS], waits_on_device=False)
    return pace


def test_only_steps_that_are_long_for_this_rank_are_pauses():
    windows = paced([0.1] * 30 + [4.1] + [0.1] * 30).windows
    assert [(window.pauses, window.paused) for window in windows if window.paused] == [(1, pytest.approx(4.0))]
    assert not any(window.paused for window in paced([4.1] * 30).windows)


def test_the_usual_pace_is_neither_the_first_nor_the_fastest_nor_the_latest():
    usual = paced([1.0] * 4 + [0.05] * 40 + [0.1] * 200 + [0.5] * 40).past.usual
    assert usual.seconds / usual.steps == pytest.approx(0.1)


def test_a_long_run_keeps_its_whole_past_in_bounded_memory():
    pace = paced([0.7] * 3000 + [1.0] * 1500)
    assert [each.seconds / each.steps for each in (pace.past.usual, pace.past.lately)] == pytest.approx([0.7, 1.0])
    assert len(pace._past._spread) <= KEPT_PAST_WINDOWS


@pytest.fixture
def child():
    """Runs each line that it is sent."""
    script = "import sys\nfor line in sys.stdin:\n    exec(line)\n    print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:

        def run(line, wait=True):
            print(line, file=process.stdin, flush=True)
            return wait and process.stdout.readline()

        run("pass")
        seen = RankProcess(runtime.process_key(process.pid))
        yield run, seen
        seen.close()
        process.kill()


def test_a_file_that_is_written_after_the_last_step_shows_and_a_steady_log_does_not(child, tmp_path):
    run, process = child
    signs = SignsOfWork(process, [0.0] * layout.FIXED_CELLS)
    run(f"file = open({str(tmp_path / 'out')!r}, 'wb', buffering=0)")
    for second in range(5):
        run("file.write(bytes(9000))")
        signs.observe(second, process.pid, has_stepped=True)
    signs.observe(5, process.pid, has_stepped=False)
    assert signs.writing == Writing(0, 0, 0)
    run("file.write(bytes(100_000))")
    signs.observe(6, process.pid, has_stepped=False)
    assert signs.writing.thread >= 100_000 > signs.writing.since_step > 50_000


def test_the_file_that_a_write_hangs_on_is_named(child, tmp_path):
    run, process = child
    os.mkfifo(path := tmp_path / "last.pt")
    run(f"open({str(path)!r}, 'r+b', buffering=0).write(bytes(1 << 20))", wait=False)
    until(lambda: process.file_in_use(process.pid) == str(path))


def test_a_signal_stops_a_rank_and_py_spy_does_not(child):
    _, process = child
    signs = SignsOfWork(process, [0.0] * layout.FIXED_CELLS)
    command = [need("py-spy"), "record", "--pid", str(process.pid), "--rate", "500", "--idle", "-o", os.devnull]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
        try:

            def caught_in_its_pause():
                spy.send_signal(signal.SIGCONT)
                until(lambda: procfs.stat(spy.pid).state != "T")
                for _ in range(100):
                    if process.state() == "t":
                        break
                spy.send_signal(signal.SIGSTOP)
                until(lambda: all(procfs.stat(spy.pid, each).state == "T" for each in procfs.threads(spy.pid)))
                return process.state() == "t"

            until(caught_in_its_pause)
            signs.observe(1.0, process.pid, has_stepped=False)
        finally:
            spy.kill()
    assert (signs.stopped_at, signs.inspected) == (None, True)
    os.kill(process.pid, signal.SIGSTOP)
    until(lambda: process.state() == "T")
    signs.observe(2.0, process.pid, has_stepped=False)
    assert (signs.stopped_at, signs.inspected) == (2.0, False)


def test_only_a_process_s_own_connection_to_a_port_counts(child):
    run, process = child
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        port = server.getsockname()[1]
        assert procfs.is_connected_to(process.pid, port) is False
        run(f"import socket; kept = socket.create_connection(('127.0.0.1', {port}))")
        assert procfs.is_connected_to(process.pid, port) is True


@pytest.mark.parametrize(
    ("line", "file", "text"),
    [
        ("0::/pod/app", "pod/cpu.stat", "throttled_usec 2500000"),
        ("3:cpu,cpuacct:/pod", "cpu,cpuacct/pod/cpu.stat", "throttled_time 2500000000"),
    ],
)
def test_throttling_is_read_from_both_versions_of_cgroups(tmp_path, line, file, text):
    for name, content in {"proc/self/cgroup": line, f"cgroup/{file}": text}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(content + "\n")
    assert CpuQuota(str(tmp_path / "proc"), str(tmp_path / "cgroup")).throttled_seconds() == 2.5
