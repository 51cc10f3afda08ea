import json
import re
from datetime import timedelta
from pathlib import Path

import click
import jsonschema
import pytest
from click.testing import CliRunner

from distobs import config
from distobs.cli.main import main
from distobs.cli.options import Duration
from distobs.dumper.settings import Setup
from distobs.web.query import Query

SETTINGS = ["linger", "hang_after", "stall_after", "growth_after", "abort_after"]
SPELLINGS = {
    "90": 90,
    "7.5": 7.5,
    "30s": 30,
    "10m": 600,
    "2h": 7200,
    "5500ms": 5.5,
    "1h30m": 5400,
    "1h 30m 15s": 5415,
    "1.5 h": 5400,
    ".5h": 1800,
    "10min": 600,
    "10 minutes": 600,
    "1 hour": 3600,
    "45sec": 45,
    "2d": 172800,
}
# Each of `1h30`, `1,5h` and `10:00` could mean two things.
NO_DURATIONS = ["m", "ten", "10x", "1h30", "1,5h", "10:00", "-5m", "30m1h", "1h1h", "1..5h", "inf", "nan"]


@pytest.mark.parametrize("name", SETTINGS)
def test_every_setting_takes_every_spelling_as_a_variable_and_as_an_argument(name):
    for text, seconds in (SPELLINGS | {" 10M ": 600, "1e3": 1000}).items():
        assert getattr(config.load({config.variable(name): text}), name) == seconds
        assert getattr(config.load(config.as_variables({name: text})), name) == seconds
    assert getattr(config.load(config.as_variables({name: timedelta(minutes=2)})), name) == 120


@pytest.mark.parametrize("text", [*NO_DURATIONS, "50ms", "99999999d"])
def test_what_is_no_duration_or_out_of_range_is_refused_with_examples(text):
    with pytest.raises(config.SettingError, match=rf"DISTOBS_HANG_AFTER.*30s, 10m.*{re.escape(text)}"):
        config.load({"DISTOBS_HANG_AFTER": text})


def commands(group):
    for command in group.commands.values():
        yield from commands(command) if isinstance(command, click.Group) else [command]


def test_every_flag_that_is_a_time_takes_units():
    flags = [flag for command in commands(main) for flag in command.params]
    times = [flag for flag in flags if flag.name in ("wait", "interval", "seconds") or isinstance(flag.type, Duration)]
    assert len(times) >= 4
    assert {flag.type.convert("2m", flag, None) for flag in times} == {120}


@pytest.mark.parametrize("text", ["soon", "2h", "nan"])
def test_a_bad_flag_is_named(text):
    result = CliRunner().invoke(main, ["top", "--interval", text])
    assert result.exit_code == 2
    assert re.search(r"--interval.*from 0.2 to 3600 seconds", result.stderr)


def test_a_pages_argument_and_the_dumpers_timeout_take_units():
    assert Query({"duration": "500ms"}, ["duration"]).seconds("duration", 1, 60) == 0.5
    assert Setup().changed({"collective_timeout": "2m"}, False).config.collective_timeout == 120


@pytest.mark.parametrize("name", SETTINGS)
def test_the_charts_schema_takes_the_same_spellings(name):
    schema = json.loads((Path(__file__).parents[1] / "helm/distobs/values.schema.json").read_text())
    setting = schema["properties"]["settings"]["properties"][name] | {"definitions": schema["definitions"]}
    validator = jsonschema.Draft7Validator(setting)
    assert [value for value in (*SPELLINGS, 90, 7.5) if not validator.is_valid(value)] == []
    assert [value for value in (*NO_DURATIONS, "", -1, True) if validator.is_valid(value)] == []
