"""docs/tutorial.md, followed as it is written: its commands and fixes work, and print what it shows."""

import re

from support.docs.tutorial import blocks, command, follow
from support.jobs import PATIENT

FINDING, LINES, SUMMARY, COMPARISON = blocks("text")
HANG_FIX, SLOW_FIX = blocks("diff")


def without_times(text):
    return re.sub(r", waiting [\d.]+ m?s", "", text)


def test_the_hang_is_named_and_the_fix_ends_it(launch, tmp_path):
    job = follow(launch, tmp_path, "hang", **PATIENT)
    job.logged("Evidence saved")
    shown, _, _ = FINDING.partition("Evidence saved")
    assert without_times(shown) in without_times(job.log)
    assert "hang.py:15" in job.cli(*command("distobs stacks")[1:]).stdout
    job.kill()
    verdict = job.cli(*command("distobs doctor")[1:])
    assert LINES in verdict.stdout.replace(str(tmp_path), "examples")

    fixed = follow(launch, tmp_path, "no-hang", HANG_FIX, **PATIENT)
    assert fixed.wait() == 0, fixed.log
    assert "epoch 1: accuracy" in fixed.log
    assert "Nothing was found." in fixed.log


def test_the_slow_runs_bottleneck_is_named_and_the_fix_makes_it_smaller(launch, tmp_path):
    slow = follow(launch, tmp_path, "slow", **PATIENT)
    assert slow.wait() == 0, slow.log
    for pattern in (r"most of all at stripes.py:\d+\.\n.*\n", r"\d+ steps, "):
        assert re.search(pattern, SUMMARY)[0] in slow.log
    page = tmp_path / "slow.html"
    assert slow.cli(*command("distobs report slow")[1:-1], page).returncode == 0
    assert "stripes.py" in page.read_text()

    fast = follow(launch, tmp_path, "fast", SLOW_FIX, **PATIENT)
    assert fast.wait() == 0, fast.log
    compared = fast.cli(*command("distobs report fast")[1:]).stdout
    # Whether the whole step is faster depends on how busy the machine is.
    for text in (COMPARISON, compared):
        assert re.search(r"^  input +-[\d.]+ ms a step", text, re.MULTILINE), text
