"""The books of simulated ranks, on given ledgers and findings."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distobs.aggregator.books import restarts
from distobs.aggregator.books.attempt_time import AttemptTime, RankReading, attempt_time
from distobs.aggregator.books.counters import CategoryCounters
from distobs.aggregator.books.history import History, Standing
from distobs.aggregator.books.limits import cut_all, cut_finding, cut_line, cut_table, within_size
from distobs.aggregator.books.past_findings import PastFindings
from distobs.aggregator.books.stalls import Stalls
from distobs.aggregator.watch.episodes import Episode
from distobs.model.findings import Finding, Place
from distobs.model.runs import record as limits
from distobs.model.runs.ledger import OWN_PARTS, Ledger
from distobs.model.runs.parts import PARTS, STEP_PARTS
from distobs.model.runs.record import Attempt, Culprit, Line, PastFinding, Point, RunRecord
from distobs.model.snapshot import Ending, RankState
from distobs.runs import wording
from distobs.runs.reporting import report_of
from distobs.runs.work import JobWork


def rank(number, at=100.0, now_in="script", on_device=False, ending=None, launch=0.0, **seconds):
    counts = {"steps": 10, "stepped": 0.0, "saved_step": 0, "first_step": None}
    spent = dict.fromkeys(OWN_PARTS, 0.0) | seconds
    ledger = Ledger(clock=0.0, launch=launch, now_in=now_in, on_device=on_device, **counts, **spent)
    return RankReading(RankState(number, ending=ending), ledger, at)


def split_of(*ranks):
    return {part: round(seconds, 6) for part, seconds in attempt_time(list(ranks), 0.0).split.items() if seconds}


def test_waiting_for_a_rank_is_charged_to_what_it_does_and_common_waits_are_communication():
    saver = rank(0, compute=50, wait=5, checkpoint=20, evaluation=10)
    others = [rank(number, compute=50, wait=35) for number in (1, 2, 3)]
    assert split_of(saver, *others) == {"compute": 50, "communication": 5, "checkpoint": 20, "evaluation": 10}


def test_a_wait_for_a_checkpoint_right_after_an_evaluation_is_no_evaluation():
    saver = rank(0, compute=50, wait=5, checkpoint=20, evaluation=10, evaluation_wait=2)
    other = rank(1, compute=50, wait=5, evaluation=10, evaluation_wait=22)
    assert split_of(saver, other) == {"compute": 50, "communication": 5, "checkpoint": 20, "evaluation": 12}


def test_a_rank_that_trains_on_while_another_saves_is_not_charged():
    assert split_of(rank(0, compute=60, checkpoint=20), rank(1, compute=80)) == {"compute": 70, "checkpoint": 10}


def test_on_a_gpu_a_rank_waits_for_a_checkpoint_in_a_sync():
    saver = rank(0, on_device=True, compute=60, script=1, checkpoint=20)
    assert split_of(saver, rank(1, on_device=True, compute=60, script=21)) == {
        "compute": 60,
        "script": 1,
        "checkpoint": 20,
    }


def test_ranks_that_start_late_or_end_early_still_cover_the_whole_time():
    early = rank(0, at=90.0, ending=Ending(), launch=2.0, compute=80)
    assert split_of(early, rank(1, compute=84)) == {"launch": 5, "compute": 82, "exit": 5}


@given(st.lists(st.dictionaries(st.sampled_from(OWN_PARTS), st.floats(0, 50)), min_size=1, max_size=5), st.booleans())
def test_the_parts_always_add_up_to_the_wall_time(ledgers, on_device):
    ranks = [rank(number, at=1000.0 - number, on_device=on_device, **own) for number, own in enumerate(ledgers)]
    spent = attempt_time(ranks, 0.0)
    assert sum(spent.split.values()) == pytest.approx(spent.until - spent.began_at, abs=1e-6)
    assert min(spent.split.values()) >= 0


def finding(kind="rank_stuck", cause="blocked", severity="warning", lost_share=1.0, **fields):
    fields = {"ranks": [1], "hosts": ["gpu-7"], "summary": "Stuck."} | fields
    return Finding(kind=kind, cause=cause, severity=severity, lost_share=lost_share, **fields)


class Run:
    """Ten steps a second, unless a second is given other parts."""

    def __init__(self):
        self.stalls, self.now, self.steps, self.gross = Stalls(), 0, 0, dict.fromkeys(PARTS, 0.0)
        self.go(20)

    def go(self, seconds, episode=None, steps=10, **parts):
        for _ in range(seconds):
            self.now += 1
            self.steps += steps
            for part, share in (parts or {"compute": 0.7, "communication": 0.1, "input": 0.2}).items():
                self.gross[part] += share
            lost = episode.finding.lost_share if episode else 0.0
            spent = AttemptTime(0.0, self.now, dict(self.gross), {}, "compute")
            split = self.stalls.note(spent, self.steps, [episode] if episode else [], lost)
        return {part: round(spent, 6) for part, spent in split.items() if spent > 1e-9}

    def episode(self, **fields):
        return Episode(finding(**fields), self.now, self.now, self.now)


def test_a_stop_is_stalled_from_before_it_was_found_until_the_job_goes_on():
    run = Run()
    stop = run.episode()
    run.go(4, steps=0, input=1.0)
    run.go(6, stop, steps=0, input=1.0)
    run.go(1, steps=5, input=0.6, compute=0.35, communication=0.05)
    assert run.go(10) == {"compute": 21.35, "communication": 3.05, "input": 6.1, "stalled": 10.5}


def test_a_wait_that_is_known_only_at_its_end_is_taken_once():
    run = Run()
    run.go(10, run.episode(), steps=0, compute=1.0)
    run.gross["compute"] -= 10
    run.gross["communication"] += 10
    assert run.go(10) == {"compute": 21, "communication": 3, "input": 6, "stalled": 10}


@pytest.mark.parametrize(("severity", "part"), [("warning", "checkpoint"), ("critical", "stalled")])
def test_a_slow_checkpoint_is_a_stall_only_once_that_is_critical(severity, part):
    run = Run()
    run.go(30, run.episode(cause="io", severity=severity), steps=0, checkpoint=1.0)
    assert run.go(10) == {"compute": 21, "communication": 3, "input": 6, part: 30}


def test_a_straggler_takes_only_what_has_grown():
    run = Run()
    slow = run.episode(kind="straggler", cause="compute", lost_share=0.5)
    split = run.go(20, slow, steps=5, compute=0.4, communication=0.5, input=0.1)
    assert split == {"compute": 21, "communication": 3, "input": 6, "stalled": 10}


@pytest.mark.parametrize("part", ["script", "compute", "input"])
def test_a_rank_that_is_slow_from_the_start_takes_nothing_from_what_all_ranks_do(part):
    stalls, slow = Stalls(), Episode(finding("straggler", "compute", lost_share=0.4), 0, 0, 0)
    for second in range(1, 21):
        usual = {"compute": 0.4 * second, "wait": 0.1 * second, "input": 0.1 * second}
        own = usual | {part: usual.get(part, 0.0) + 0.4 * second}
        ranks = [rank(0, at=second, **usual | {"wait": 0.5 * second}), rank(1, at=second, **own)]
        episodes, lost = ([slow], 0.4) if second > 1 else ([], 0.0)
        split = stalls.note(attempt_time(ranks, 0.0), 10 * second, episodes, lost)
    assert (split["stalled"], split["compute"], split["communication"]) == pytest.approx((7.6, 8, 2), abs=0.41)


def test_steps_with_wrong_results_are_lost_whole():
    run = Run()
    assert run.go(5, run.episode(kind="non_finite", cause=None, severity="critical"))["stalled"] == 5


def attempt(started, steps, state="failed", **fields):
    seconds = {"imports": 5.0, "compute": float(steps), "exit": 1.0}
    return Attempt(
        key="", started=started, state=state, world_size=2, seconds=seconds, steps=steps, samples=8 * steps, **fields
    )


def run_of(*attempts):
    earlier = []
    for each in attempts[:-1]:
        earlier = restarts.followed_by(earlier, restarts.after(earlier, each))
    earlier = restarts.caught_up(earlier, attempts[-1])
    attempts = [*earlier, restarts.after(earlier, attempts[-1])]
    return report_of(RunRecord(run_id="r", state="finished", started=0, updated=0, world_size=2, attempts=attempts), 0)


def test_a_restart_is_the_time_between_training_and_the_steps_since_the_checkpoint_are_repeated():
    found = run_of(attempt(0, 100, saved_step=70), attempt(120, 50, "finished"))
    spent = {category: seconds for category, seconds in found.seconds.items() if seconds}
    assert spent == {"training": 120, "startup": 5, "restart": 20, "repeated": 30, "other": 1}
    assert (found.wall_seconds, found.steps, found.samples) == (176, 120, 960)


@pytest.mark.parametrize(
    ("first", "second", "repeated"),
    [
        ({"saved_step": 0}, {}, 100),
        ({"saved_step": 0, "state": "finished"}, {}, 0),
        ({"saved_step": 90, "first_step": 0}, {"first_step": 60}, 40),  # the last save was not whole
        ({"saved_step": 0, "first_step": 0}, {"first_step": 100}, 0),  # saved in a way that is not seen
        ({"saved_step": 90, "first_step": 0}, {"first_step": 0}, 10),  # only the weights were loaded
        ({"saved_step": 90, "first_weights": 1.5}, {"first_weights": 1.5}, 100),  # it saves, and never resumes
        ({"saved_step": 90, "first_weights": 1.5}, {"first_weights": 2.5}, 10),
    ],
)
def test_what_was_lost_follows_the_best_evidence(first, second, repeated):
    assert run_of(attempt(0, 100, **first), attempt(200, 500, **second)).repeated_steps == repeated


@pytest.mark.parametrize(("resumed_at", "steps", "restart"), [(120, 170, 80), (5000, 150, 100)])
def test_steps_that_were_saved_after_a_killed_attempts_last_record_count_if_they_fit(resumed_at, steps, restart):
    found = run_of(attempt(0, 100, "running", first_step=0), attempt(200, 50, "finished", first_step=resumed_at))
    assert (found.steps, found.samples, found.seconds["restart"], found.wall_seconds) == (
        steps,
        8 * steps,
        restart,
        256,
    )


def test_the_days_between_two_attempts_that_finished_are_no_restart():
    assert run_of(attempt(0, 100, "finished"), attempt(500_000, 100, "finished")).wall_seconds == 212


@pytest.mark.parametrize(("first", "said"), [("finished", []), ("failed", ["1 restart"]), ("cancelled", ["1 restart"])])
def test_a_report_counts_no_restart_after_an_attempt_that_finished(first, said):
    found = run_of(attempt(0, 100, first), attempt(200, 100, "finished"))
    assert [fact for fact in wording.facts(found) if "restart" in fact] == said


def test_work_is_repeated_only_once_it_has_been_done_again():
    found = run_of(attempt(0, 100, saved_step=50), attempt(200, 0), attempt(300, 20), attempt(400, 60))
    assert (found.steps, found.repeated_steps) == (110, 70)


def test_a_thousand_restarts_lose_nothing_in_a_bounded_list():
    found = run_of(*(attempt(100 * number, 30, saved_step=20) for number in range(1000)))
    assert (found.attempts, found.steps, found.repeated_steps) == (1000, 20_010, 9990)
    assert found.wall_seconds == pytest.approx(99_936)


def test_the_history_keeps_every_step_and_second_in_points_of_like_length():
    history = History()
    for second in range(2000):
        split = dict.fromkeys(PARTS, 0.0) | {"compute": 0.75 * second, "input": 0.25 * second}
        steps = 1 + 10 * second
        history.note(Standing(steps, second, split, "compute", JobWork(steps, 8 * steps, loss=2.0)), second, steps)
    points = history.points
    assert len(points) == limits.MAX_POINTS
    assert sum(point.steps for point in points) == 19_990
    assert sum(point.seconds["input"] for point in points) == pytest.approx(499.75)
    assert all(point.samples == 8 * point.steps and point.loss == 2.0 for point in points)
    assert max(point.steps for point in points) <= 3 * sorted(point.steps for point in points)[10]


def test_a_counter_never_falls_and_waits_for_a_step_to_end():
    counters = CategoryCounters()
    counters.note({"compute": 10.0, "input": 2.0}, is_settled=True)
    counters.note({"compute": 14.0, "input": 2.0}, is_settled=False)
    counters.note({"compute": 10.0, "input": 2.0, "stalled": 5.0}, is_settled=False)
    assert (counters.seconds["training"], counters.seconds["stalled"]) == (10, 5)


def test_the_counters_add_up_to_the_wall_time_after_a_finding_has_taken_from_one():
    counters = CategoryCounters()
    counters.note({"compute": 10.0, "input": 8.0}, is_settled=True)
    counters.note({"compute": 11.0, "input": 2.0, "stalled": 7.0}, is_settled=True)
    assert counters.seconds["input"] == 8 and sum(counters.seconds.values()) == pytest.approx(20)
    counters.note({"compute": 50.0, "input": 9.0, "stalled": 7.0}, is_settled=True)
    assert [counters.seconds[name] for name in ("training", "input", "stalled")] == pytest.approx([50, 9, 7])


def test_a_host_is_counted_once_for_each_episode_and_not_for_the_whole_jobs():
    past = PastFindings()
    for began in (10, 50):
        episode = Episode(finding(cause="busy"), began, began + 5, began)
        past.note([episode], 0.0, 4)
        episode.finding = finding(cause="blocked")
        past.note([episode], 0.0, 4)
        episode.cleared = True
        past.note([episode], 0.0, 4)
        past.note([episode], 0.0, 4)
    past.note([Episode(finding("job_slowed", "input", ranks=[0, 1, 2, 3]), 70, 75, 70)], 0.0, 4)
    assert past.all.culprits == [Culprit(host="gpu-7", kind="rank_stuck", cause="blocked", times=2)]
    assert [(each.at, each.times, each.seconds) for each in past.all.findings] == [(10, 2, 10), (70, 1, 5)]


@pytest.mark.parametrize("letter", ["x", "\x01", "語"])
def test_a_record_with_everything_at_its_limit_stays_under_a_megabyte(letter):
    """More than a month at 16,384 ranks can fill."""
    text = letter * 5000
    seconds = dict.fromkeys(PARTS, 2592000.1234)
    ranks = list(range(16384))
    found = finding(
        ranks=ranks, waiting_ranks=ranks, hosts=[text] * 2048, summary=text, evidence=[text] * 99, advice=text
    )
    found.where = [Place(1, text, 1, text, text)] * 8
    table = cut_table({f"{number}{text}": text for number in range(999)})
    record = RunRecord(
        run_id="month", state="running", started=1.8e9, updated=1.8e9, world_size=16384,
        attempts=[Attempt(key="k" * 40, started=1.8e9, state="failed", world_size=16384, seconds=seconds)] * limits.MAX_ATTEMPTS,
        culprits=[Culprit(host=letter * 100, kind="rank_stuck", cause="blocked")] * limits.MAX_CULPRITS,
        findings=[PastFinding(finding=cut_finding(found), at=1.0)] * limits.MAX_FINDINGS,
        hosts=[f"gpu-{number:05}.cluster.example.org" for number in range(2048)],
        command=cut_all([text] * 999), versions=table, variables=table,
        lines={part: [cut_line(Line(file=text, line=1, function=text, text=text, inside=text))] * 8 for part in STEP_PARTS},
        history=[Point(at=2592000.12, step=10**9, steps=10**7, seconds=seconds, samples=10**12, tokens=10**15)] * limits.MAX_POINTS,
    )  # fmt: skip
    kept = within_size(record)
    assert len(msgspec.json.encode(kept)) < 1_000_000
    assert kept.history == record.history and kept.attempts == record.attempts and kept.findings
