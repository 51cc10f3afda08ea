"""The demo, and the two ways to install it, from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import PATIENT, need

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("hang", "CRITICAL  Rank 2 ran out of data after 39 batches; ranks 0-1 are in step 40."),
        ("crash", "CRITICAL  Rank 2 raised RuntimeError: mat1 and mat2 shapes cannot be multiplied"),
        ("nan", "CRITICAL  Rank 2 computed a loss of nan in step 40."),
    ],
)
def test_each_fault_is_caught_and_the_demo_ends_by_itself(launch, fault, said):
    job = launch("", ["distobs", "demo", "--ranks", "3", "--fault", fault], watched=False)
    job.wait()
    assert said in job.log
    assert job.log.count("distobs: CRITICAL") == 1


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
