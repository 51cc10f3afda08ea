"""The goodput dashboards' figures, asked of a real Prometheus that holds an hour of made-up runs."""

import contextlib
import math
import subprocess
import time
from functools import partial

import pytest
from pytest import approx

from distobs.model.runs.parts import CATEGORIES
from support.dashboards import PANELS, Viewer
from support.jobs import need
from support.servers.prometheus import SERVERS, prometheus

SCRAPE, HOUR, RESTART = 15, 3600, 1800
GOODPUT_PANELS = [name for name in PANELS if "goodput/" in name]


def served(ranks, state="running", samples=None, tokens=None, mfu=None, **seconds):
    series = {
        ("world_size", ""): ranks,
        ("job_state", f',state="{state}"'): 1,
        ("job_trained_samples_total", ""): samples,
        ("job_tokens_total", ""): tokens,
        ("job_mfu_ratio", ""): mfu,
    }
    if seconds:
        series |= {("job_seconds_total", f',category="{name}"'): seconds.get(name, 0) for name in CATEGORIES}
    return {key: value for key, value in series.items() if value is not None}


def large(now):
    """It was launched an hour before the first scrape."""
    age = HOUR + now
    return served(64, samples=100 * age, tokens=5000 * age, mfu=0.4, training=0.9 * age, checkpoint=0.1 * age)


def restarted(now):
    """Its counts of work begin again, on another target."""
    since = now % (RESTART + SCRAPE)
    pause = 300 if now > RESTART else 0
    return served(16, samples=10 * since, tokens=200 * since, mfu=0.2, training=now + 300 - pause, restart=pause)


def starved(now):
    return served(8, samples=4 * now, training=now / 4, input=now * 3 / 4)


def ended(now):
    state = "finished" if now == 900 else "running"
    return served(4, state, training=now / 2, evaluation=now / 2) if now <= 900 else {}


TARGETS = [
    ("large", "a", large),
    ("large", "b", large),  # scraped twice
    ("restarted", "c", lambda now: restarted(now) if now <= RESTART else {}),
    ("restarted", "d", lambda now: restarted(now) if now > RESTART + 300 else {}),
    ("starved", "e", starved),
    ("ended", "f", ended),
    ("of an earlier release", "g", lambda now: served(1000)),
    ("just launched", "h", lambda now: served(2, startup=0) if now > HOUR - 60 else {}),
]
RANK_HOURS = {"large": 64 * 2, "restarted": 16 * 3900 / HOUR, "starved": 8, "ended": 1}
TRAINING_HOURS = {"large": 64 * 2 * 0.9, "restarted": 16, "starved": 2, "ended": 0.5}


@contextlib.contextmanager
def past_hour(folder, targets, label="instance", server="prometheus"):
    start = int(time.time()) - 2 * HOUR
    lines = [
        f'distobs_{name}{{job="training",{label}="{place}",run_id="{run}"{labels}}} {value} {start + now}\n'
        for now in range(0, HOUR + 1, SCRAPE)
        for run, place, scrape in targets
        for (name, labels), value in scrape(now).items()
    ]
    (folder / "past.txt").write_text("".join(lines) + "# EOF\n")
    load = [need("promtool"), "tsdb", "create-blocks-from", "openmetrics", folder / "past.txt", folder / "data"]
    subprocess.run(load, check=True, capture_output=True)
    with prometheus(folder, [], server) as query:
        query("distobs_world_size", time=start + HOUR)
        yield partial(Viewer, query, start, start + HOUR, __rate_interval="60s")


@pytest.fixture(scope="module", params=SERVERS)
def viewer(tmp_path_factory, request):
    with past_hour(tmp_path_factory.mktemp("goodput"), TARGETS, server=request.param) as viewer:
        yield viewer


def test_two_namespaces_runs_of_one_name_stay_apart(tmp_path):
    with past_hour(tmp_path, [("train", "vision", large), ("train", "speech", starved)], "namespace") as viewer:
        for table in ("fleet/Runs", "fleet-goodput/Runs"):
            rows = [(row["Run"], row["Namespace"], row["Ranks"]) for row in viewer().rows(table)]
            assert rows == [("train", "speech", 8), ("train", "vision", 64)]
            assert [row["Ranks"] for row in viewer(namespaces="speech").rows(table)] == [8]
        assert viewer().latest("fleet-goodput/Goodput by run") == approx({"train vision": 0.9, "train speech": 0.25})
        assert viewer(run="train", namespace="speech").figure("goodput/Goodput") == approx(0.25)


def test_a_runs_figures_cover_its_time_before_the_first_scrape_and_count_once(viewer):
    seen = viewer(run="large")
    titles = ("Goodput", "Wall time", "Not training", "Samples/s", "Tokens/s", "Mean MFU")
    assert [seen.figure(f"goodput/{title}") for title in titles] == approx([0.9, 7200, 720, 100, 5000, 0.4])
    assert seen.rows("goodput/Where the time went") == [
        {"Category": "checkpoint", "Duration": approx(720), "Share": approx(0.1)},
        {"Category": "training", "Duration": approx(6480), "Share": approx(0.9)},
    ]
    assert sum(seen.latest("goodput/Time by category, in all").values()) == approx(7200)
    shares = dict.fromkeys(CATEGORIES, 0) | {"training": 0.9, "checkpoint": 0.1}
    assert seen.latest("goodput/Time by category") == approx(shares)


def test_a_restart_lowers_the_goodput_and_makes_no_spike_in_the_rates(viewer):
    seen = viewer(run="restarted")
    assert seen.latest("goodput/Goodput over time") == approx({"lately": 1, "so far": 3600 / 3900})
    assert max(seen.lines("goodput/Tokens per second")["tokens/s"]) == approx(200)
    assert max(seen.lines("goodput/Samples per second")["samples/s"]) == approx(10)


def test_an_ended_run_keeps_its_totals_and_has_no_rates(viewer):
    seen = viewer(run="ended")
    assert (seen.figure("goodput/Goodput"), seen.figure("goodput/Wall time")) == (0.5, 900)
    assert not seen.answer(PANELS["goodput/Samples/s"]["targets"][0])


@pytest.mark.parametrize("name", GOODPUT_PANELS)
def test_what_is_not_known_is_missing_and_neither_zero_nor_nan(viewer, name):
    def values(run):
        seen = viewer(run=run, runs=run)
        answers = [series for target in PANELS[name]["targets"] for series in seen.answer(target)]
        return [float(value) for series in answers for _, value in series.get("values") or [series["value"]]]

    assert values("large")
    assert all(map(math.isfinite, values("just launched")))
    assert bool(values("starved")) == ("Tokens" not in name and "MFU" not in name)
    assert not values("of an earlier release") or name == "fleet-goodput/Runs"


def test_the_fleet_is_weighted_by_rank_hours(viewer):
    seen, whole, training = viewer(), sum(RANK_HOURS.values()), sum(TRAINING_HOURS.values())
    titles = ("Goodput", "Rank-hours", "Rank-hours not training", "MFU now")
    assert [seen.figure(f"fleet-goodput/{title}") for title in titles] == approx(
        [training / whole, whole, whole - training, (64 * 0.4 + 16 * 0.2) / 80]
    )
    rows = seen.rows("fleet-goodput/Where the rank-hours went")
    assert {row["Category"]: row["Rank-hours"] for row in rows} == approx(
        {"training": training, "checkpoint": 12.8, "input": 6, "restart": 16 / 12, "evaluation": 0.5}
    )
    assert sum(row["Share"] for row in rows) == approx(1)
    ranks = seen.latest("fleet-goodput/Ranks by category")
    assert (sum(ranks.values()), ranks["input"]) == approx((64 + 16 + 8, 6))
    assert seen.latest("fleet-goodput/Goodput by run") == approx(
        {"large": 0.9, "restarted": 1, "starved": 0.25, "ended": 0.5}
    )


def test_the_fleet_lists_each_run_with_its_largest_cost(viewer):
    rows = {row["Run"]: row for row in viewer().rows("fleet-goodput/Runs")}
    assert {run: row.get("Largest cost") for run, row in rows.items()} == {
        "large": "checkpoint",
        "restarted": "restart",
        "starved": "input",
        "ended": "evaluation",
        "of an earlier release": None,
        "just launched": None,
    }
    for run, hours in RANK_HOURS.items():
        assert rows[run]["Rank-hours not training"] == approx(hours - TRAINING_HOURS[run])
        assert rows[run]["Goodput"] == approx(1 - rows[run]["Largest cost's share"]) == TRAINING_HOURS[run] / hours
    assert rows["ended"]["State"] == "finished"
    assert rows["of an earlier release"].keys() == {"Run", "State", "Ranks"}
    assert not rows["starved"].keys() & {"Tokens/s", "Mean MFU"}
