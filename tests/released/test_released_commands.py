"""The commands, flags and variables of release 0.1.0."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from released import surface

import distobs

DOCS = "\n".join(path.read_text() for path in (Path(__file__).parents[2] / "docs").rglob("*.md"))
COMMANDS = [line for line in surface.stored("commands.txt") if re.fullmatch(r"[a-z]+( [a-z]+)*", line)]
DUMPER_FIELDS = json.loads((surface.DATA / "python.json").read_text())["distobs.dumper:DumperConfig"]["fields"]
DUMPER_PREFIXES = ["DISTOBS_DUMPER_", "DUMPER_", "SGLANG_DUMPER_"]
# These exist only to be refused.
NOT_OFFERED = ("grafter_", "source_patcher_")
BAD_VALUES = {
    "DISTOBS_PORT": "many",
    "DISTOBS_BIND": "not an address",
    "DISTOBS_RUN_ID": "x" * 200,
    "DISTOBS_TOKEN": "has a space",
    "DISTOBS_AUTH": "maybe",
    "DISTOBS_TLS_KEY": "key-without-certificate.pem",
    "DISTOBS_AGGREGATOR": "ftp://127.0.0.1",
    "DISTOBS_LINGER": "-1",
    "DISTOBS_HANG_AFTER": "-1",
    "DISTOBS_STALL_AFTER": "-1",
    "DISTOBS_STRAGGLER_SHARE": "2",
    "DISTOBS_GROWTH_AFTER": "-1",
    "DISTOBS_ABORT_AFTER": "-1",
    "DISTOBS_WEBHOOK": "not a URL",
    "DISTOBS_KEEP_INCIDENTS": "-1",
    "DISTOBS_KEEP_DUMPS": "-1",
    "DISTOBS_REGISTRY": "maybe",
    "DISTOBS_DISABLE": "nonsense",
}


def python(*arguments, **env):
    return subprocess.run([sys.executable, *arguments], env=os.environ | env, capture_output=True, text=True)


def test_every_released_command_and_flag_is_there():
    assert set(surface.stored("commands.txt")) - set(surface.command_lines()) == set()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_a_command_gives_its_help(command, flag):
    result = CliRunner().invoke(surface.main_command(), [*command.split()[1:], flag], prog_name="distobs")
    assert result.exit_code == 0
    assert result.output.startswith(f"Usage: {command} ")


def test_the_package_runs_as_a_module():
    result = python("-m", "distobs", "--version")
    assert result.returncode == 0
    assert result.stdout == f"distobs, version {distobs.__version__}\n"


@pytest.mark.parametrize("variable", surface.stored("variables.txt"))
def test_a_variable_is_documented(variable):
    assert re.search(variable if variable.endswith("_") else rf"\b{variable}\b", DOCS)


def test_the_dumpers_variables_are_documented():
    assert [prefix for prefix in DUMPER_PREFIXES if f"`{prefix}<NAME>`" not in DOCS] == []
    assert [name for name in DUMPER_FIELDS if not name.startswith(NOT_OFFERED) and f"`{name}`" not in DOCS] == []


@pytest.mark.parametrize("variable", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(variable):
    result = python("-c", "import distobs; distobs.start()", **{variable: BAD_VALUES[variable]})
    assert result.returncode == 1
    assert variable in result.stderr.splitlines()[-1]


def test_every_variable_has_an_argument_of_start():
    with pytest.raises(ValueError, match="no_such_setting") as refusal:
        distobs.start(no_such_setting=1)
    names = {name.removeprefix("DISTOBS_").lower() for name in surface.stored("variables.txt")}
    assert names - {"knob_"} <= set(re.findall(r"\w+", str(refusal.value)))


@pytest.mark.parametrize("prefix", DUMPER_PREFIXES)
def test_the_dumper_reads_its_variables(prefix, tmp_path):
    from distobs.dumper import Dumper

    wanted = {
        "filter": "name == 'x'",
        "dir": str(tmp_path),
        "enable_output_file": False,
        "enable_output_console": False,
        "enable_value": False,
        "enable_grad": True,
        "enable_model_value": prefix != "SGLANG_DUMPER_",
        "enable_model_grad": prefix != "SGLANG_DUMPER_",
        "exp_name": "run",
        "partial_name": "part",
        "cleanup_previous": True,
        "collective_timeout": 7,
        "server_port": "0",
        "enable_http_server": False,
        "non_intrusive_mode": "off",
        "include_parallel_rank_in_filename": True,
        "stats_only": True,
        "sync": True,
        "every_n_steps": 3,
        "max_memory": 1000000,
        "max_disk": 2000000,
        "enable": True,
    }
    dumper = Dumper({}, {prefix + name.upper(): str(value) for name, value in wanted.items()})
    try:
        config = dumper.get_state()["config"]
    finally:
        dumper.close()
    assert {name: config[name] for name in wanted} == wanted


def test_every_released_series_is_documented():
    """Also those that the job of test_released_job.py does not export."""
    assert [name for name in surface.stored("series.txt") if f"`{name}`" not in DOCS] == []
