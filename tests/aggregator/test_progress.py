"""The overview's throughput is what was trained on, over the time that this took."""

import msgspec
import pytest

from distobs.aggregator.progress import Progress
from distobs.cli import top_screen
from distobs.model.findings import Diagnosis
from distobs.model.overview import Overview
from distobs.model.runs.work import Work, Workload
from distobs.model.snapshot import RankState, Snapshot
from distobs.protocol import deltas
from distobs.protocol.wire import Digest
from support.fleet import Fleet
from support.jobs import Metrics, http


def state(rank, step, now):
    """It has drawn two batches ahead, and an evaluation's."""
    work = Work(step, 8 * step, 80 * step, 1e9 * step, "8.0")
    drawn = {"samples": 8 * step + 16 + 100 * (step // 5), "loss": "4.0"}
    return RankState(rank, uptime=now, step_age=0.0, steps=step, work=work, workload=Workload(peak_flops=2e9), **drawn)


def progress_of(lengths):
    progress, now = Progress(), 0.0
    for step, seconds in enumerate([30.0, *lengths], 1):
        now += seconds
        progress.note(Snapshot("run", 2, ranks={rank: state(rank, step, now) for rank in range(2)}), now)
    return progress, now


def test_the_first_steps_have_the_true_throughput():
    points = progress_of([1.0] * 9)[0].recent()
    assert {(each.samples_per_second, each.tokens_per_second, each.mfu, each.loss) for each in points} == {
        (16, 160, 0.5, "8")
    }


def test_pauses_lower_the_throughput_by_their_share_of_the_time():
    lately = progress_of([1.0, 1.0, 7.0, 1.0, 1.0, 1.0] * 10)[0].throughput()
    assert (lately.samples_per_second, lately.tokens_per_second, lately.mfu) == pytest.approx((8, 80, 0.25))


def test_mfu_falls_to_nothing_in_a_hang():
    progress, now = progress_of([1.0] * 70)
    assert [progress.current_mfu(now + idle) for idle in (5, 41, 600)] == pytest.approx([0.5, 0.25, 0])


def test_top_shows_tokens_and_mfu():
    progress, _ = progress_of([1.0] * 3)
    diagnosis = Diagnosis(run_id="run", world_size=2, status="healthy", findings=[])
    overview = Overview(diagnosis=diagnosis, steps=(4, 4), recent=progress.recent(), throughput=progress.throughput())
    text = "\n".join(line.plain for line in top_screen.lines(overview, "here"))
    assert all(figure in text for figure in ("16.0 samples/s", "160 tokens/s", "50% (estimate)"))


def test_the_page_and_the_metrics_show_tokens_and_mfu():
    with Fleet(8) as fleet:
        page = http(f"{fleet.url}/").text
        metrics = Metrics(http(f"{fleet.url}/metrics?level=job").text)
    assert "tokens/s" in page and "MFU 40." in page and "Estimated as 6 FLOPs" in page
    assert metrics.value("job_trained_samples_total") == metrics.value("job_tokens_total") / 2048 == 8 * 16 * 90
    assert metrics.value("job_mfu_ratio") == pytest.approx(400 / 989, rel=0.01)


def test_a_delta_carries_the_work():
    encoder = deltas.DeltaEncoder()
    first, second = (Digest("node", "host", 0, "epoch", 1024, [state(0, step, step)]) for step in (1, 2))
    assert encoder.shorten(first) is first
    assert msgspec.structs.asdict(deltas.advance(first.ranks, encoder.shorten(second))[0]) == msgspec.structs.asdict(
        second.ranks[0]
    )
