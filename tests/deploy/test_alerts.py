"""The shipped rules under `promtool test rules`, on simulated scrapes. test_alerts_jobs.py has real ones."""

import json
import re
import subprocess
from collections import namedtuple
from pathlib import Path

import pytest
import yaml

from distobs.diagnosis.rules import all_kinds
from distobs.protocol.wire import JOB_STATES
from support.docs.reference import ALL_METRICS
from support.jobs import need
from support.servers.prometheus import TOOLS

CAUSES = {name: {cause.name for cause in kind.causes if cause.name} for name, kind in all_kinds().items()}
ROOT = Path(__file__).parents[2]
FILES = [ROOT / "dashboards" / "rules" / name for name in ("recording.yaml", "alerts.yaml")]
GROUPS = [group for path in FILES for group in yaml.safe_load(path.read_text())["groups"]]
RULES = [rule for group in GROUPS for rule in group["rules"]]
ALERTS = {(rule["alert"], rule["labels"]["severity"]): rule for rule in RULES if "alert" in rule}
SCRAPE, EVALUATION, MINUTE = 10, 30, 60
DOCS = "https://docs.invalid/distobs/"


def series(name, value, **labels):
    """The value may be a function of the time."""
    return [(name if ":" in name else f"distobs_{name}", labels, value)]


def finding(kind, cause, severity, *ranks):
    assert not cause or cause in CAUSES[kind]
    return [s for rank in ranks for s in series("finding", 1, kind=kind, cause=cause, severity=severity, rank=rank)]


def scrape(*more, state="running", down=(), failed=0):
    """What the aggregator of four ranks serves."""
    down = range(4) if state in ("finished", "failed", "cancelled") and not down else down
    parts = [
        *(series("job_state", int(name == state), state=name) for name in JOB_STATES),
        *(series("rank_up", int(rank not in down), rank=rank) for rank in range(4)),
        series("ranks_up", 4 - len(down)),
        series("failed_ranks", failed or int(state == "failed")),
        series("aggregator_connected", 1, agent="a:26000"),
        *more,
    ]
    return [each for part in parts for each in part]


def target(history, **labels):
    """`history` says from which second on the target serves what. A series that stops goes stale."""
    return history, {"job": "training", "namespace": "ml", "pod": "train-0", "run_id": "otter"} | labels


def input_series(targets, end):
    for history, target_labels in targets:
        values = {}
        for now in range(0, end + 1, SCRAPE):
            for name, labels, value in history.get(max((t for t in history if t <= now), default=None), ()):
                pairs = ",".join(f"{k}={json.dumps(str(v))}" for k, v in (target_labels | labels).items() if v != "")
                values.setdefault(f"{name}{{{pairs}}}", {})[now] = value(now) if callable(value) else value
        for name, at in values.items():
            row = (at.get(now, "stale" if now - SCRAPE in at else "_") for now in range(0, end + 1, SCRAPE))
            yield {"series": name, "values": " ".join(map(str, row))}


Alert = namedtuple("Alert", "name severity fault description run", defaults=[{"namespace": "ml", "run_id": "otter"}])


def expected(alert):
    rule = ALERTS[alert.name, alert.severity]
    assert "{{ $labels.run_id }}" in rule["annotations"]["summary"]
    return {
        "exp_labels": {"severity": alert.severity} | alert.run | ({"fault": alert.fault} if alert.fault else {}),
        "exp_annotations": {
            "summary": rule["annotations"]["summary"].replace("{{ $labels.run_id }}", alert.run["run_id"]),
            "description": alert.description,
            "runbook_url": f"{DOCS}docs/alerts.md#{alert.name.lower()}",
        },
    }


@pytest.fixture(params=TOOLS)
def check(tmp_path, request):
    def run(targets, firing, values=()):
        """From each second in `firing` until the next, just those alerts fire; before the first, none."""
        targets = [target(targets)] if isinstance(targets, dict) else targets
        end, tests = max(firing), []
        for now in range(0, end + 1, EVALUATION):
            alerts = firing.get(max((t for t in firing if t <= now), default=None), [])
            tests += [
                {
                    "eval_time": f"{now}s",
                    "alertname": name,
                    "exp_alerts": [expected(a) for a in alerts if a.name == name],
                }
                for name in {name for name, _ in ALERTS}
            ]
        test = {
            "interval": f"{SCRAPE}s",
            "external_labels": {"distobs_docs_url": DOCS},
            "input_series": list(input_series(targets, end)),
            "alert_rule_test": tests,
            "promql_expr_test": [
                {
                    "expr": f"round(sum({name}), 1 / 1024)",
                    "eval_time": f"{end}s",
                    "exp_samples": [{"labels": "{}", "value": value}],
                }
                for name, value in values
            ],
        }
        suite = {
            "rule_files": [str(path) for path in FILES],
            "evaluation_interval": f"{EVALUATION}s",
            "group_eval_order": sorted((group["name"] for group in GROUPS), key="distobs.alerts".__eq__),
            "tests": [test],
        }
        (tmp_path / "test.json").write_text(json.dumps(suite))
        result = subprocess.run(
            [need(request.param), "test", "rules", tmp_path / "test.json"], capture_output=True, text=True
        )
        assert result.returncode == 0, (result.stdout + result.stderr)[:3000]

    return run


def clock(now):
    return now


WELL = scrape()
STUCK = finding("rank_stuck", "io", "critical", 2)
WAITING = finding("rank_stuck", "io", "warning", 2)
DEATH = finding("rank_died", "exception", "critical", 1)
SLOW = finding("straggler", "input", "warning", 3)
NO_RATE = finding("not_learning", "zero_learning_rate", "warning", 0, 1)
UNFETCHED = series("fetch_failures_total", clock, endpoint="metrics", reason="timeout")
DROPPED = series("otlp_dropped_total", clock, agent="a:26000", signal="traces", reason="queue_full")
SILENT_NODE = scrape(finding("node_unreachable", "", "warning", 2, 3), UNFETCHED, down=[2, 3], failed=2)
LOST_NODE = scrape(finding("node_unreachable", "", "critical", 2, 3), UNFETCHED, down=[2, 3], failed=2)

HUNG = Alert("DistobsJobHung", "critical", "hang", "Rank 2: rank_stuck (io).")
DIED = Alert("DistobsRankDied", "critical", "rank_died", "Rank 1: rank_died (exception).")
NODE_SILENT = Alert("DistobsNodeUnreachable", "warning", "node_unreachable", "Ranks 2, 3: node_unreachable.")
NODE_LOST = NODE_SILENT._replace(severity="critical")
STRAGGLER = Alert("DistobsStraggler", "warning", "straggler", "Rank 3: straggler (input).")
NO_RATE_ALERT = Alert("DistobsNotLearning", "warning", "not_learning", "Ranks 0, 1: not_learning (zero_learning_rate).")
NAN = Alert("DistobsNonFiniteValues", "critical", "non_finite", "Rank 0: non_finite.")
VANISHED = Alert(
    "DistobsJobVanished", "warning", None,
    "The aggregator, which is on rank 0's node unless it is `distobs serve`, was killed or cannot be scraped.",
)  # fmt: skip

# The alert, what is scraped during the fault, and the seconds until it fires.
EACH_ALERT = [
    (HUNG, scrape(STUCK), 30),
    (
        Alert("DistobsJobHung", "warning", "hang", "Rank 1: collective_mismatch (left_loop_early)."),
        scrape(finding("collective_mismatch", "left_loop_early", "warning", 1)), 30 * MINUTE,
    ),
    (DIED, scrape(DEATH, state="failed", down=[1]), MINUTE),
    (NODE_LOST, LOST_NODE, MINUTE),
    (NODE_SILENT, SILENT_NODE, 5 * MINUTE),
    (NAN, scrape(finding("non_finite", "", "critical", 0)), MINUTE),
    (
        Alert("DistobsReplicasDiverged", "critical", "replica_divergence", "Rank 3: replica_divergence (hyperparameters)."),
        scrape(finding("replica_divergence", "hyperparameters", "critical", 3)), MINUTE,
    ),
    (
        Alert("DistobsGpuFault", "critical", "gpu_fault", "Rank 1: gpu_fault (xid)."),
        scrape(finding("gpu_fault", "xid", "critical", 1)), 30,
    ),
    (
        Alert("DistobsGpuFault", "warning", "gpu_fault", "Ranks 2, 3: gpu_fault (throttled)."),
        scrape(finding("gpu_fault", "throttled", "warning", 2, 3)), 5 * MINUTE,
    ),
    (
        Alert("DistobsNotLearning", "critical", "not_learning", "Ranks 0, 1: not_learning (skipped_steps)."),
        scrape(finding("not_learning", "skipped_steps", "critical", 0, 1)), MINUTE,
    ),
    (NO_RATE_ALERT, scrape(NO_RATE), 5 * MINUTE),
    (
        Alert("DistobsLossSpike", "warning", "loss_spike", "Rank 1: loss_spike."),
        scrape(finding("loss_spike", "", "warning", 1)), 5 * MINUTE,
    ),
    (
        Alert("DistobsDuplicateData", "warning", "duplicate_data", "Ranks 0, 2: duplicate_data (not_sharded)."),
        scrape(finding("duplicate_data", "not_sharded", "warning", 0, 2)), 5 * MINUTE,
    ),
    (
        Alert("DistobsJobSlowed", "warning", "job_slowed", "Rank 0: job_slowed (input)."),
        scrape(series("finding", 1, kind="job_slowed", cause="input", severity="warning", rank=0)), 10 * MINUTE,
    ),
    (STRAGGLER, scrape(SLOW), 10 * MINUTE),
    (
        Alert("DistobsMemoryRunningOut", "warning", "memory_growth", "Rank 1: memory_growth."),
        scrape(finding("memory_growth", "", "warning", 1)), 5 * MINUTE,
    ),
    (
        Alert("DistobsRecompileStorm", "warning", "recompile_storm", "Ranks 0, 1: recompile_storm."),
        scrape(finding("recompile_storm", "", "warning", 0, 1)), 5 * MINUTE,
    ),
    (VANISHED, [], 5 * MINUTE),
    (
        Alert("DistobsJobKeepsRestarting", "warning", None, "It has been restarted 3 times in an hour."),
        scrape(series("restarts_total", 3)), 2 * MINUTE,
    ),
    (
        Alert("DistobsFetchesFailing", "warning", None, "Failing with: timeout. Ranks not seen: 2, 3"),
        scrape(UNFETCHED, down=[2, 3]), 10 * MINUTE,
    ),
    (Alert("DistobsTelemetryDropped", "warning", None, "Dropping: traces (queue_full)."), scrape(DROPPED), 10 * MINUTE),
]  # fmt: skip


@pytest.mark.parametrize(
    ("alert", "faulty", "wait"), EACH_ALERT, ids=[f"{a.name}-{a.severity}" for a, *_ in EACH_ALERT]
)
def test_an_alert_fires_alone_once_its_fault_has_lasted_and_not_before(check, alert, faulty, wait):
    check({0: scrape(series("restarts_total", 0)), 50: faulty}, {MINUTE + wait: [alert]})


def test_a_checkpoint_does_not_restart_the_wait_for_a_job_that_does_not_learn(check):
    check({0: WELL, 50: scrape(NO_RATE), 150: scrape(WAITING), 210: scrape(NO_RATE)}, {6 * MINUTE: [NO_RATE_ALERT]})


def test_every_alert_is_tested_on_both_sides_of_its_wait():
    tested = {(alert.name, alert.severity): wait for alert, _, wait in EACH_ALERT}
    assert tested == {key: int(r["for"][:-1]) * {"s": 1, "m": MINUTE}[r["for"][-1]] for key, r in ALERTS.items()}
    assert len(ALERTS) == sum("alert" in rule for rule in RULES)


def test_the_rules_use_only_names_that_exist():
    text = json.dumps([[rule["expr"], rule.get("annotations", {}).get("description")] for rule in RULES])
    known = {metric.name for metric in ALL_METRICS} | {rule.get("record") for rule in RULES}
    assert set(re.findall(r"[\w:]*distobs_[\w:]+", text.replace("\\n", " "))) <= known
    expressions = " ".join(rule["expr"] for rule in RULES)
    causes = {cause for each in CAUSES.values() for cause in each}
    for label, allowed in {"kind": CAUSES, "fault": [*CAUSES, "hang"], "cause": causes, "state": JOB_STATES}.items():
        used = "|".join(re.findall(rf'\b{label}(?:=~|!~|=)"([^"]+)"', expressions)).split("|")
        assert set(used) <= set(allowed)


def test_every_alert_and_recording_is_in_the_manual():
    manual = (ROOT / "docs" / "alerts.md").read_text()
    headings = {heading.lower() for heading in re.findall(r"^### (Distobs\w+)$", manual, re.M)}
    prefix = "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#"
    assert {rule["annotations"]["runbook_url"] for rule in ALERTS.values()} == {prefix + each for each in headings}
    assert all(f"`{rule['record']}`" in manual for rule in GROUPS[1]["rules"])


@pytest.mark.parametrize("tool", TOOLS)
def test_promtool_finds_nothing_to_lint(tool):
    subprocess.run([need(tool), "check", "rules", "--lint-fatal", *FILES], check=True)


@pytest.mark.parametrize("kind", sorted(CAUSES.keys() - {alert.fault for alert, *_ in EACH_ALERT}))
def test_the_other_kinds_of_finding_are_hangs_except_a_difference_in_environment(check, kind):
    if kind == "environment_mismatch":
        check({0: scrape(finding(kind, "", "warning", 2))}, {35 * MINUTE: []})
    else:
        check({0: scrape(finding(kind, "", "critical", 2))}, {30: [HUNG._replace(description=f"Rank 2: {kind}.")]})


def test_many_culprits_are_one_alert_that_outlasts_a_change_of_rank_and_cause(check):
    cycle = finding("deadlock", "send_recv", "critical", 100, 9, 10, 2)
    later = HUNG._replace(description="Ranks 2, 9, 10, 100: deadlock (send_recv).")
    check({0: scrape(STUCK), 90: scrape(cycle), 150: WELL}, {30: [HUNG], 90: [later], 150: []})


def test_a_crash_seen_in_one_scrape_between_evaluations_alerts_once_for_15_minutes(check):
    """Neither earlier findings, nor failing fetches, nor the silence afterwards add to it."""
    earlier = scrape(finding("rank_died", "signal", "critical", 3), state="failed")
    history = {0: earlier, 10: scrape(SLOW, UNFETCHED, DROPPED), 70: scrape(DEATH, UNFETCHED, state="failed"), 80: []}
    check(history, {150: [DIED], 990: [], 25 * MINUTE: []})


def test_an_old_warning_about_a_gpu_is_not_why_the_job_has_failed(check):
    worn = finding("gpu_fault", "ecc", "warning", 3)
    check({0: scrape(worn), 60: scrape(DEATH, worn, state="failed", down=[1])}, {120: [DIED], 600: [DIED]})


def test_a_failure_without_a_finding_alerts(check):
    unknown = DIED._replace(description="Unknown rank: rank_died.")
    check({0: WELL, 40: scrape(state="failed"), 50: []}, {120: [unknown], 10 * MINUTE: [unknown]})


def test_a_job_that_fails_in_a_wait_names_the_rank_that_was_waited_for(check):
    check({0: WELL, 40: scrape(WAITING, state="failed"), 50: []}, {90: [HUNG], 10 * MINUTE: [HUNG]})


def test_a_hung_job_that_is_killed_stays_one_alert(check):
    check({0: scrape(STUCK), 100: []}, {30: [HUNG], 990: [], 25 * MINUTE: []})


def test_a_warning_gives_way_to_its_critical_alert(check):
    history = {0: SILENT_NODE, 12 * MINUTE: LOST_NODE}
    check(history, {5 * MINUTE: [NODE_SILENT], 12 * MINUTE: [], 13 * MINUTE: [NODE_LOST], 25 * MINUTE: [NODE_LOST]})


@pytest.mark.parametrize(
    "left",
    [
        [*STUCK, *series("job_status", 1, status="healthy")],
        [(name, labels, 0) for name, labels, _ in STUCK + SLOW],
    ],
    ids=["the Collector's exporter still serves it", "a store has made its end a 0"],
)
def test_a_finding_that_has_cleared_stops_paging_whatever_otlp_leaves_of_it(check, left):
    check(
        {0: scrape(STUCK, series("job_status", 0, status="healthy")), 80: scrape(left)},
        {30: [HUNG], 90: [], 15 * MINUTE: []},
    )


def test_two_faults_of_one_run_are_two_alerts(check):
    check({0: scrape(STUCK, finding("non_finite", "", "critical", 0))}, {30: [HUNG], 60: [HUNG, NAN]})


@pytest.mark.parametrize("state", ["finished", "cancelled"])
@pytest.mark.parametrize("gone_at", [80, 3600], ids=["agent", "serve"])
def test_a_job_that_finishes_or_is_cancelled_alerts_no_one(check, state, gone_at):
    leftovers = (finding("collective_mismatch", "shape", "critical", 1), SLOW, UNFETCHED, DROPPED)
    check({0: scrape(SLOW), 70: scrape(*leftovers, state=state), gone_at: []}, {20 * MINUTE: []})


def test_an_aggregator_that_ends_before_other_nodes_has_not_vanished(check):
    check({0: WELL, 70: scrape(down=[0, 1]), 80: []}, {20 * MINUTE: []})


def test_a_long_checkpoint_alerts_no_one(check):
    everyone = finding("job_stalled", "io", "warning", 0, 1, 2, 3)
    check([target({0: scrape(WAITING)}), target({0: scrape(everyone)}, run_id="lynx")], {35 * MINUTE: []})


def test_a_straggler_stays_one_alert_across_checkpoints_and_missed_scrapes(check):
    # No sample is on the very edge of a window, which Prometheus 2 counts in and 3 does not.
    history = {0: scrape(SLOW), 200: scrape(WAITING), 290: scrape(SLOW), 400: [], 460: scrape(SLOW), 710: WELL}
    check(history, {10 * MINUTE: [STRAGGLER], 840: []})


def test_passing_troubles_alert_no_one(check):
    once = (
        series("fetch_failures_total", 4, endpoint="metrics", reason="missing"),
        series("fetch_failures_total", lambda now: int(now > 100), endpoint="stacks", reason="timeout"),
        series("fetch_failures_total", clock, endpoint="stacks", reason="dead"),
        series("otlp_dropped_total", lambda now: int(now > 100), agent="a:26000", signal="logs", reason="queue_full"),
    )
    check({0: scrape(SLOW, *once), 120: scrape(*once), 300: [], 540: scrape(*once)}, {15 * MINUTE: []})


def test_one_elastic_restart_alerts_no_one(check):
    before, after = series("restarts_total", 0), series("restarts_total", 1)
    history = {0: scrape(before), 60: scrape(before, DEATH, state="failed"), 110: scrape(after, state="starting")}
    check(history | {150: scrape(after)}, {10 * MINUTE: []})


def attempt(number, restarts, **labels):
    """A Pod that trains for 90 s and fails. The next one is scraped 20 s after its end."""
    count, start = series("restarts_total", restarts), 120 * number
    history = {start: scrape(count), start + 90: scrape(count, DEATH, state="failed"), start + 100: []}
    return target(history, pod=f"train-0-{number}", **labels)


def test_a_job_whose_pods_are_replaced_keeps_restarting(check):
    last = target({360: scrape(series("restarts_total", 3))}, pod="train-0-3")
    alert = Alert("DistobsJobKeepsRestarting", "warning", None, "It has been restarted 3 times in an hour.")
    check([*(attempt(number, number) for number in range(3)), last], {480: [alert], 600: [alert]})


def test_the_restarts_of_a_namesake_are_not_a_runs_own(check):
    often = series("restarts_total", 7)
    elsewhere = target({0: scrape(often)}, namespace="other")
    earlier = target({0: scrape(often), 60: scrape(often, state="finished"), 70: []}, pod="earlier")
    check([elsewhere, earlier, target({90: scrape(series("restarts_total", 0))})], {10 * MINUTE: []})


def test_the_latest_aggregator_speaks_for_a_run(check):
    first = target({0: WELL, 60: []})
    second = target({90: WELL, 130: scrape(state="finished"), 140: []}, pod="train-1")
    check([first, second], {20 * MINUTE: []})


def test_serve_keeps_a_failed_job_but_its_alert_ends(check):
    history = {0: WELL, 60: scrape(DEATH, state="failed"), 20 * MINUTE: []}
    check(history, {120: [DIED], 960: [], 30 * MINUTE: []})


def test_a_death_alerts_for_as_long_as_other_ranks_hold_their_nodes(check):
    check({0: scrape(DEATH, state="failed", down=[1])}, {60: [DIED], 20 * MINUTE: [DIED]})


def test_a_lost_target_is_no_vanished_job_while_another_agent_reaches_it(check):
    other = {0: series("aggregator_connected", 1, agent="b:26000")}
    other[8 * MINUTE] = series("aggregator_connected", 0, agent="b:26000")
    check([target({0: WELL, 60: []}), target(other, pod="train-1")], {13 * MINUTE: [VANISHED], 960: []})


def test_a_job_that_went_while_prometheus_was_down_has_not_vanished(check):
    """promtool cannot pause, so a second series of evaluation times has the gap."""
    evaluated = series("prometheus:distobs_rules:evaluated_at", clock)
    later = VANISHED._replace(run={"namespace": "ml", "run_id": "lynx"})
    targets = [
        target({0: evaluated, 60: [], 180: evaluated}, run_id=""),
        target({0: WELL, 60: []}),
        target({0: WELL, 240: []}, run_id="lynx"),
    ]
    check(targets, {540: [later]})


def test_a_run_is_its_namespace_and_id_whatever_scrapes_it(check):
    odd = 'a "b" \\ {{ c }}'
    targets = [
        target({0: scrape(STUCK)}),
        target({0: scrape(STUCK)}, job="again", pod=""),
        target({0: WELL}, namespace="other"),
        target({0: scrape(finding("rank_stuck", "busy", "critical", 0))}, namespace="", run_id=odd),
    ]
    check(targets, {30: [HUNG, HUNG._replace(run={"run_id": odd}, description="Rank 0: rank_stuck (busy).")]})


def test_rates_count_a_job_once_though_it_is_scraped_twice(check):
    counters = scrape(
        *(series("samples_total", lambda now: 8 * now, rank=rank) for rank in range(4)),
        *(series("steps_total", lambda now: 2 * now, rank=rank) for rank in range(4)),
        series("lost_seconds_total", lambda now: now / 4, cause="input"),
    )
    values = {"run:distobs_samples:rate5m": 32, "run:distobs_steps:rate5m": 2}
    values["run_cause:distobs_lost_seconds:rate5m"] = 0.25
    check([target({0: counters}), target({0: counters}, job="again")], {6 * MINUTE: []}, values.items())
