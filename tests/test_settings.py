import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import distobs
from distobs import config
from distobs.cli.main import main
from distobs.source_list import OPTIONAL_SOURCES
from support.docs import reference


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("port", "http", "65535"),
        ("port", "65536", "65535"),
        pytest.param("port", "9" * 400, "65535", id="port-too-large-for-a-float"),
        ("bind", "my host", "IP address"),
        ("auth", "basic", "auto, token or none"),
        ("linger", "-1", "seconds"),
        ("hang_after", "nan", "seconds"),
        ("disable", "gc,stepz", "steps, collectives"),
        ("run_id", "two\nlines", "printable"),
        ("aggregator", "host:port", "host:port"),
        ("aggregator", "node..0:81", "host:port"),
        ("registry", "perhaps", "true or false"),
    ],
)
def test_a_bad_setting_stops_run_and_start_with_its_name_and_the_allowed_values(name, value, allowed, monkeypatch):
    with pytest.raises(ValueError, match=f"{config.variable(name)}.*{allowed}"):
        distobs.start(**{name: value})
    by_flag = CliRunner().invoke(main, ["run", f"--{name.replace('_', '-')}={value}", "--", "true"])
    monkeypatch.setenv(config.variable(name), value)
    by_variable = CliRunner().invoke(main, ["run", "--", "true"])
    assert (by_flag.exit_code, by_variable.exit_code) == (2, 2)
    assert config.variable(name) in by_variable.stderr
    assert allowed in by_variable.stderr


def test_a_bad_secret_is_not_repeated():
    with pytest.raises(config.SettingError) as raised:
        config.load({"DISTOBS_TOKEN": "two words"})
    assert "two words" not in str(raised.value)


def test_an_argument_beats_the_variable_which_beats_the_default():
    environ = {"DISTOBS_PORT": "1", "DISTOBS_LINGER": " 2.5 ", "DISTOBS_AUTH": ""}
    settings = config.load(environ | config.as_variables({"port": 0, "linger": None, "disable": ["gc", "CUDA"]}))
    assert (settings.port, settings.linger, settings.auth, settings.disable) == (0, 2.5, "auto", {"gc", "cuda"})


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("node-0", "http://node-0:26000"),
        ("node-0/", "http://node-0:26000"),
        ("node-0:81", "http://node-0:81"),
        ("[::1]", "http://[::1]:26000"),
        ("https://a/b/", "https://a/b"),
    ],
)
def test_aggregator_addresses(text, url):
    assert config.load({"DISTOBS_AGGREGATOR": text, "DISTOBS_TOKEN": "t"}).aggregator == url


def test_a_name_that_no_host_can_have_is_bad_usage(monkeypatch):
    monkeypatch.setattr("requests.Session.request", lambda *_, **__: pytest.fail("it was asked"))
    result = CliRunner().invoke(main, ["doctor", "node..0:81"])
    assert (result.exit_code, "is not an address" in result.stderr) == (2, True)


def test_a_misspelt_name_gets_the_nearest_one(monkeypatch):
    with pytest.raises(ValueError, match="did you mean 'hang_after'"):
        distobs.start(hangafter=3)
    monkeypatch.setenv("DISTOBS_PROT", "1")
    ran = subprocess.run(["distobs", "run", "--", "true"], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("did you mean DISTOBS_PORT?")) == (0, 1)


def test_importing_the_package_loads_neither_torch_nor_a_server():
    program = "import sys, distobs; distobs.counter('c').inc(); distobs.step(); distobs.stop(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "aiohttp", "msgspec"} & set(loaded)


@pytest.mark.parametrize("name", ["", "9lives", "two words", "distobs_steps", "a\n"])
def test_a_bad_metric_name_is_refused(name):
    with pytest.raises(ValueError, match="cannot be a metric's name"):
        distobs.counter(name)


def test_a_metrics_name_keeps_its_kind():
    assert distobs.counter("kept_kind") is distobs.counter("kept_kind_total")
    with pytest.raises(ValueError, match="already a counter"):
        distobs.gauge("kept_kind")
    with pytest.raises(ValueError, match="rising order"):
        distobs.histogram("unordered", buckets=[2, 1])


@pytest.mark.parametrize("page", reference.TABLES)
def test_the_reference_tables_are_current(page):
    assert page.read_text() == reference.updated(page), "run `make docs`"


def test_every_source_is_described():
    text = (Path(__file__).parent.parent / "docs" / "settings.md").read_text().partition("## Sources")[2]
    assert re.findall(r"^\| `(\w+)` \| \w", text, re.M) == list(OPTIONAL_SOURCES)


def test_on_another_platform_start_warns_and_does_nothing():
    pretend = "import sys, shutil, subprocess, ctypes, distobs; sys.platform = 'win32'; sys.modules['fcntl'] = None"
    ran = subprocess.run(
        [sys.executable, "-c", f"{pretend}; distobs.start(); distobs.gauge('g').set(1); distobs.stop()"],
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stderr) == (
        0,
        "distobs: warning: distobs works on Linux only, and does nothing here.\n",
    )


@pytest.mark.parametrize(
    "url", ["pages.example", "https://me:pw@pages.example", "https://a/?b=c", "https://a/#b", "javascript://a"]
)
def test_a_public_address_must_be_one_that_a_path_can_follow_and_all_may_see(url):
    with pytest.raises(config.SettingError, match="DISTOBS_PUBLIC_URL") as refusal:
        config.load({"DISTOBS_PUBLIC_URL": url})
    assert url not in str(refusal.value)
