"""The commands, fixes and output of docs/tutorial.md, and jobs that follow them."""

import re
import shlex
import shutil

from support.jobs import TESTS

EXAMPLES = TESTS.parent / "examples"
PAGE = (TESTS.parent / "docs" / "tutorial.md").read_text()
_ON_LOOPBACK = ["--standalone", "--local-addr", "127.0.0.1"]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def command(beginning):
    """The words of the tutorial's first command that begins so."""
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    return shlex.split(next(line for line in lines if line.startswith(beginning)), comments=True)


def follow(start, folder, run_id, fix=None, **env):
    """Starts the tutorial's run of that id, in a copy of its scripts, after making the edit of a `diff` block."""
    folder.mkdir(exist_ok=True)
    for script in EXAMPLES.glob("*.py"):
        shutil.copy(script, folder)
    words = command(f"distobs run --run-id {run_id} ")
    if fix:
        script = folder / words[-1]
        before, after = (
            "".join(line[1:] for line in fix.splitlines(keepends=True) if line[0] != other) for other in "+-"
        )
        assert script.read_text().count(before) == 1
        script.write_text(script.read_text().replace(before, after))
    watched = [*words[:-1], *_ON_LOOPBACK, words[-1]]
    return start(source="", command=watched, folder=folder, watched=False, **env)
