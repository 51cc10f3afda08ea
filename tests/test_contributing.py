"""The examples in CONTRIBUTING.md are quoted from the tree, and the paths that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "CONTRIBUTING.md").read_text()
EXAMPLES = re.findall(r"```python\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL)


@pytest.mark.parametrize(("path", "quoted"), EXAMPLES, ids=[path for path, _ in EXAMPLES])
def test_an_example_is_in_its_file_in_that_order(path, quoted):
    rest = iter((ROOT / path).read_text().splitlines())
    lines = [line for line in quoted.splitlines() if line.strip() not in ("", "...")]
    assert [line for line in lines if line not in rest] == []


def test_every_example_names_its_file():
    assert len(EXAMPLES) == GUIDE.count("```python") > 0


def test_the_paths_exist():
    paths = re.findall(r"[`(]((?:distobs|tests|docs|dashboards)/[\w./]*)", GUIDE)
    assert "distobs/web/registry.py" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
