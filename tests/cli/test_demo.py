"""The demo, and the two ways to install it, from outside the checkout."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest

from support.jobs import PATIENT, need

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("hang", "CRITICAL  Rank 2 ran out of data after 39 batches; ranks 0-1 are in step 40."),
        ("nan", "CRITICAL  Rank 2 computed a loss of nan in step 40."),
    ],
)
def test_each_fault_is_caught_and_the_demo_ends_by_itself(launch, fault, said):
    job = launch("", ["distobs", "demo", "--ranks", "3", "--fault", fault], watched=False)
    job.wait()
    assert said in job.log
    assert job.log.count("distobs: CRITICAL") == 1
    assert "Press Enter" not in job.log


@pytest.fixture
def in_terminal(launch):
    """Starts the demo with a real terminal as its own. Returns the job, what waits for its words, and what types."""
    keyboard, screen = pty.openpty()
    os.set_blocking(keyboard, False)
    shown = bytearray()

    def read():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(keyboard, 1 << 16))
        return shown.decode(errors="replace")

    def start(fault):
        # A session's leader makes the first terminal that it opens its own.
        prefix = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(screen)]
        job = launch("", ["distobs", "demo", "--ranks", "3", "--fault", fault], watched=False, prefix=prefix)
        return job, lambda text: job.until(lambda: text in read() and read(), text), partial(os.write, keyboard)

    yield start
    os.close(keyboard)
    os.close(screen)


def test_in_a_terminal_a_hang_stays_until_enter_and_says_where_its_token_is(in_terminal):
    job, shown, press = in_terminal("hang")
    (file,) = re.findall(r"the control token, it is in (\S+)", shown("Press Enter or Ctrl-C"))
    token = Path(file).read_text()
    assert token == job.state()["control_token"]
    for path in ("/knobs", "/dumper"):
        page = job.get(path).text
        assert (file in page, token in page) == (True, False), path
    # Piped, it would be aborted 3 s after the finding.
    stood = job.finding("collective_mismatch")["seconds"]
    job.until(lambda: job.finding("collective_mismatch")["seconds"] > stood + 4)
    press(b"\n")
    assert token not in shown("was cancelled after")
    job.wait()
    assert not job.agents()


def test_in_a_terminal_a_crash_keeps_its_pages_and_its_stack_until_ctrl_c(in_terminal, tmp_path):
    job, shown, press = in_terminal("crash")
    said = shown("Press Enter or Ctrl-C")
    assert "CRITICAL  Rank 2 raised RuntimeError: mat1 and mat2 shapes cannot be multiplied" in said
    assert (said.count("distobs: CRITICAL"), "failed after" in said) == (1, True)
    page = job.get("/stacks").text
    assert "The job failed" in page
    assert "Rank 2 raised RuntimeError at train.py:46" in page
    press(b"\x03")
    assert job.wait() == 1
    assert not job.agents()

    bundle = min(job.folder.glob("out/*/incident-*.zip"))
    assert "=== rank 2 ===\nTraceback of its RuntimeError" in zipfile.ZipFile(bundle).read("stacks.txt").decode()
    job.cli("doctor", bundle, "--html", tmp_path / "ticket.html")
    ticket = (tmp_path / "ticket.html").read_text()
    assert "Traceback of its RuntimeError" in ticket
    assert "demo/train.py 30.0 crash</pre>" in ticket


def test_the_straggler_is_caught(launch):
    job = launch("", ["distobs", "demo", "--ranks", "3", "--seconds", "600", "--fault", "straggler"], watched=False)
    job.logged("more per step waiting for input than its peers")
    assert "CRITICAL" not in job.log


def test_slow_input_is_found_as_a_bottleneck_and_is_no_finding(launch):
    command = ["distobs", "demo", "--ranks", "3", "--seconds", "5", "--fault", "slow-input"]
    job = launch("", command, watched=False, **PATIENT)
    assert job.wait() == 0, job.log
    for expected in (
        "Bottleneck: Waiting for input took",
        "most of all at train.py:30",
        "num_workers=0",
        "Nothing was found.",
    ):
        assert expected in job.log


def install(target, environment):
    """Returns its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    python = environment / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target], check=True)
    return next(environment.glob("lib/*/site-packages"))


def package_files(site_packages):
    files = [path for path in site_packages.glob("distobs/**/*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(site_packages): path.read_bytes() for path in files}


def test_a_wheel_and_git_install_the_same_files_which_run_the_demo(launch, tmp_path):
    """The new environment borrows the dependencies of this one, but not its distobs."""
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "distobs", source / "distobs")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        subprocess.run([need("git"), *command.split()], cwd=source, check=True)
    from_wheel, from_git = install(wheel, tmp_path / "wheel"), install(f"git+file://{source}", tmp_path / "git")
    assert package_files(from_wheel) == package_files(from_git)
    shutil.rmtree(source)
    (from_git / "borrowed.pth").write_text(str(Path(pytest.__file__).parent.parent))

    command = [tmp_path / "git" / "bin" / "distobs", "demo", "--ranks", "3", "--seconds", "5"]
    job = launch("", command, watched=False, **PATIENT)
    assert "<h1>Stacks" in job.get("/stacks").text
    assert job.wait() == 0, job.log
    for expected in (f"watching 3 ranks at {job.url}", "step  100/100", "Nothing was found."):
        assert expected in job.log
