import os
import signal
import subprocess
from subprocess import PIPE

import psutil
import pytest

from distobs.host import procfs, runtime
from distobs.host.log import log
from support.jobs import until


@pytest.fixture
def child(tmp_path):
    (program := tmp_path / "a) b (c").symlink_to("/bin/sh")
    started = subprocess.Popen([program, "-c", "echo; read line; exit 3"], stdin=PIPE, stdout=PIPE, env={"A": "b=c"})
    with started:
        started.stdout.readline()
        yield started
        started.kill()


def test_a_process_with_brackets_in_its_name_reads_as_in_psutil(child):
    stat, theirs = procfs.stat(child.pid), psutil.Process(child.pid)
    assert (stat.parent, stat.group, stat.threads) == (theirs.ppid(), os.getpgid(child.pid), theirs.num_threads())
    assert procfs.environ(child.pid) == theirs.environ() == {"A": "b=c"}
    assert procfs.thread_names(child.pid) == {child.pid: "a) b (c"}


def test_a_zombie_has_ended_and_shows_its_status_until_it_is_reaped(child):
    key = runtime.process_key(child.pid)
    assert runtime.is_alive(key) and not runtime.is_alive(f"{child.pid}-1")
    child.stdin.close()
    until(lambda: not runtime.is_alive(key))
    assert os.waitstatus_to_exitcode(runtime.stat_of(key).wait_status) == 3
    child.wait()
    assert (procfs.stat(child.pid), procfs.environ(child.pid), procfs.threads(child.pid)) == (None, {}, [])


def test_a_signal_to_a_stopped_process_is_pending(child):
    child.send_signal(signal.SIGSTOP)
    until(lambda: procfs.stat(child.pid).state == "T")
    child.send_signal(signal.SIGUSR1)
    assert procfs.is_pending(child.pid, signal.SIGTERM, signal.SIGUSR1)
    assert not procfs.is_pending(child.pid, signal.SIGTERM)


@pytest.mark.parametrize("arguments", [(), (62, "Timer expired")])
def test_what_a_signal_handler_raises_during_a_read_is_not_swallowed(tmp_path, arguments):
    def expire(*_):
        raise TimeoutError(*arguments)

    os.mkfifo(tmp_path / "blocks")
    before = signal.signal(signal.SIGVTALRM, expire)
    waker = subprocess.Popen(
        ["sh", "-c", f"exec 3>{tmp_path}/blocks; kill -VTALRM {os.getpid()}; exec cat"], stdin=PIPE
    )
    try:
        with waker, pytest.raises(TimeoutError):
            procfs.read(os.getpid(), f"root{tmp_path}/blocks")
    finally:
        signal.signal(signal.SIGVTALRM, before)


def test_a_process_that_has_gone_reads_as_empty_though_the_script_has_wrapped_open(child, monkeypatch):
    child.kill()
    child.wait()
    real = open
    monkeypatch.setattr("builtins.open", lambda *args, **kwargs: real(*args, **kwargs))
    assert runtime.process_key(child.pid) == ""


def test_a_file_that_cannot_be_read_is_logged_and_one_that_is_absent_is_not(monkeypatch):
    logged = []
    monkeypatch.setattr(log, "info", lambda _, exc_info: logged.append(type(exc_info)))
    assert procfs.read(os.getpid(), "absent") == procfs.read(os.getpid(), "task") == ""
    assert logged == [IsADirectoryError]
