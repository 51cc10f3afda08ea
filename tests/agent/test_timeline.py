"""Spans from rings that a test wrote, the choice of ranks in a large simulated job, and `span` under torch.compile."""

import asyncio
import math

import pytest
from fuzz.rank_files import own_identity

from distobs.agent.rank.rank import Rank
from distobs.agent.traces import timeline
from distobs.aggregator.cluster.links import LocalLink
from distobs.aggregator.job import Job
from distobs.aggregator.traces import step_traces
from distobs.aggregator.traces.tracer import Tracer
from distobs.config import Settings
from distobs.export.trace_files import lanes
from distobs.model.snapshot import RankState, Snapshot
from distobs.model.spans import MAX_TRACE_RANKS, Span, StepIds
from distobs.probe.shm.recorder import Recorder
from distobs.protocol import layout, records
from distobs.protocol.requests import BusyRank
from distobs.protocol.wire import Digest

IDS = StepIds("run", 0, "forward")


@pytest.fixture
def ring(tmp_path):
    """Takes (start, end, phase or span name) of one step from 0 to 100, and returns the spans as a tree."""
    writer, path = Recorder(), tmp_path / "a.rank"
    writer.attach(path, own_identity())

    def tree(*pieces):
        before = writer.event(0, 0, layout.GC_EVENT, 0, 0, 0, 0, 0, 0)
        for start, end, name in pieces:
            if name in layout.PHASES:
                writer.event(start, end - start, layout.PHASE_EVENT, layout.PHASES.index(name), 0, 0, 0, 0, 0)
            else:
                kind = layout.SPAN_BEGIN_EVENT if end == math.inf else layout.SPAN_EVENT
                writer.event(start, end - start, kind, writer.describe(records.SPAN, {"name": name}), 0, 0, 0, 0, 0)
        writer.event(0, 100, layout.STEP_EVENT, 0, 0, 7, 0, 0, before)
        writer.cells[layout.STEPS] = 7
        rank = Rank(path)
        spans = timeline.step_spans(rank, IDS, [7], None)[7]
        rank.process.close()

        def under(parent):
            own = [span for span in spans if span.parent_id == parent.span_id]
            return [(s.name, *(round((at - spans[0].start) / 1e9) for at in (s.start, s.end)), *under(s)) for s in own]

        return under(spans[0])

    return tree


def test_a_phase_that_others_interrupted_is_one_span(ring):
    closure = [(1, 2, "optimizer"), (2, 3, "forward"), (3, 4, "wait"), (4, 5, "forward"), (5, 6, "optimizer")]
    assert ring(*closure, (7, 8, "optimizer")) == [
        ("optimizer", 1, 6, ("forward", 2, 5, ("wait", 3, 4))),
        ("optimizer", 7, 8),
    ]


def test_a_span_that_crosses_the_end_of_a_step_is_cut(ring):
    pieces = [(-5, 0.0001, "rest of the last"), (-9, 4, "checkpoint"), (90, math.inf, "update"), (91, 100, "optimizer")]
    assert ring(*pieces) == [("checkpoint", 0, 4), ("update", 90, 100, ("optimizer", 91, 100))]


def test_of_too_many_spans_the_longest_are_kept(ring):
    found = ring(*[(at / 100, at / 100 + 0.001, "tiny") for at in range(timeline.MAX_SPANS + 50)], (80, 90, "backward"))
    assert len(found) == timeline.MAX_SPANS and found[-1] == ("backward", 80, 90)


def test_spans_that_only_overlap_take_separate_lanes():
    spans = [Span("", "", "", "", start, end) for start, end in ((0, 100), (10, 40), (20, 60), (45, 50), (70, 80))]
    assert lanes(spans) == [(0, 0), (0, 1), (1, 0), (0, 1), (0, 1)]


def test_a_large_simulated_jobs_trace_has_a_bounded_set_of_ranks_with_the_slowest():
    class SimulatedNode(LocalLink):
        async def ask(self, request, ranks, timeout):
            return [BusyRank(9.0 if rank == 777 else 1.0, rank) for rank in ranks]

    job = Job(Settings(), "run", 0)
    for node in range(128):
        states = [RankState(rank) for rank in range(8 * node, 8 * node + 8)]
        job.roster.accept(Digest(str(node), "host", 1, "", 1024, states), SimulatedNode(None))
    chosen = asyncio.run(step_traces.informative_ranks(job, job.all_ranks, 5, 60))
    assert len(set(chosen)) == MAX_TRACE_RANKS and {0, 777} <= set(chosen)


def test_a_span_breaks_no_graph_and_survives_a_break(launch):
    job = launch("""
        import distobs
        def inner(x):
            with distobs.span("inside"):
                return x.sin()
        @torch.compiler.disable
        def eager(x):
            with distobs.span("after a break"):
                return x + 1
        whole = torch.compile(inner, backend="eager", fullgraph=True)
        broken = torch.compile(lambda x: eager(x.cos()).cos(), backend="eager")
        for _ in range(3):
            with distobs.span("outside"):
                broken(whole(torch.ones(2)))
            distobs.step()
        reached("trained", frames=torch._dynamo.utils.counters["frames"]["total"])
        gate()
    """)
    assert job.reached("trained")[0]["frames"] <= 3
    text = job.until(lambda: (text := job.get("/timeline?steps=1").text).count('"outside"') == 1 and text)
    assert '"after a break"' in text and '"inside"' not in text


def test_a_polling_thread_cannot_push_the_last_step_out_of_the_ring(launch):
    job = launch(f"""
        import distobs
        distobs.step()
        with distobs.span("evidence"):
            pass
        distobs.step()
        for _ in range({layout.RING_EVENTS}):
            with distobs.span("poll"):
                pass
        reached("polled")
        gate()
    """)
    job.reached("polled")
    job.until(lambda: '"evidence"' in job.get("/timeline").text, "the last step")


def test_a_rank_with_a_count_of_its_own_does_not_hold_traces_back():
    job = Job(Settings(), "run", 0)

    def complete(*steps):
        states = {rank: RankState(rank, steps=count) for rank, count in enumerate(steps)}
        return Tracer(job)._complete(states.values(), max(steps), Snapshot("run", len(steps), ranks=states))

    assert (complete(5000, 4999, 2), complete(40, 39, 40), complete(3, 0)) == (4999, 39, 0)
