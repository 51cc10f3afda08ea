"""docs/api.md lists the public names, and all of them."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import distobs

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
CLASSES = {"Counter", "Gauge", "Histogram", "SettingError"}


def listed(module):
    section = PAGE.partition(f"## `{module}`\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name for cell in first_cells for name in re.findall(r"`(\w+)[(`]", cell)}


def test_the_page_lists_what_the_package_exports():
    assert listed("distobs") == {*distobs.__all__, *CLASSES, "__version__"}
    assert listed("distobs.debug") == set(importlib.import_module("distobs.debug").__all__)


def test_the_page_lists_every_method_of_the_dumper():
    package = importlib.import_module("distobs.dumper")
    importlib.import_module("distobs.dumper.dump_loader")
    forwarded = {name for name in dir(package.Dumper) if not name.startswith("_") and hasattr(package, name)}
    assert "dump" in forwarded
    assert forwarded <= listed("distobs.dumper")
    assert [name for name in listed("distobs.dumper") if not hasattr(package, name)] == []


def test_another_dumper_can_be_made_from_the_type_of_the_scripts():
    package = importlib.import_module("distobs.dumper")
    other = type(package.dumper)({"exp_name": "other"}, {})
    assert isinstance(other, package.Dumper)
    assert other.get_state()["config"]["exp_name"] == "other"


def test_metrics_are_of_the_public_classes():
    assert type(distobs.counter("public_counter")) is distobs.Counter
    assert type(distobs.gauge("public_gauge")) is distobs.Gauge
    assert type(distobs.histogram("public_histogram")) is distobs.Histogram


def test_a_bad_setting_raises_the_public_error():
    with pytest.raises(distobs.SettingError, match="port"):
        distobs.start(port="none")


def test_the_classes_load_no_torch_and_replace_no_name_of_the_script():
    script = f"""
import sys, collections, distobs
from collections import Counter
from distobs import *
assert Counter is collections.Counter
assert all(isinstance(getattr(distobs, name), type) for name in {CLASSES})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
