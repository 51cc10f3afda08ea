"""Traces and the timeline of simulated jobs: real rank files, agents' code and encoder, with rings that a test wrote."""

import asyncio
import copy
import time
from types import SimpleNamespace

import msgspec
import pytest
from fuzz import replies
from fuzz.rank_files import own_identity

from distobs.agent.node import Node
from distobs.agent.rank.rank import Rank
from distobs.agent.traces import timeline
from distobs.agent.traces.slow_steps import KEPT_STEPS, SlowStepKeeper
from distobs.aggregator.cluster.links import LinkError, LocalLink
from distobs.aggregator.job import Job
from distobs.aggregator.progress import Progress
from distobs.aggregator.traces import step_traces
from distobs.aggregator.traces.tracer import Tracer
from distobs.config import Settings
from distobs.export.otlp import exporter
from distobs.export.otlp_messages import encode
from distobs.export.otlp_settings import OtlpSettings
from distobs.model.findings import Finding, Place
from distobs.model.overview import Overview
from distobs.model.snapshot import RankState, Snapshot
from distobs.model.spans import SLOWEST_STEPS, SlowStep, StepBlame, StepIds
from distobs.probe.shm.recorder import Recorder
from distobs.protocol import deltas, layout, records, requests, slots
from distobs.protocol.wire import Digest, Upward
from distobs.web.views.charts import charts
from support.servers import otlp

IDS = StepIds("run", 0, "forward")
VICTIM = StepBlame("rank_stuck", 0, True, [1], [0], [])


class Ring:
    """Writes what the probe of a DDP job would. Its clock began long ago."""

    def __init__(self, path, file="train.py"):
        self.writer = Recorder()
        self.writer.attach(path, own_identity())
        self.cells = self.writer.cells
        self.rank = Rank(path)
        self.rank.pace = SimpleNamespace(typical=0.13)
        call = {"op": "all_reduce", "channel": "0", "peer": None, "via": "DDP", "api": ""}
        self.call = self.writer.describe(records.CALL, call | {"frames": [(file, 7, "main")]})
        self.now = self.began = self.cells[layout.FIRST_PHASE_AT] = max(1.0, time.monotonic() - 600)
        self.seq = self.last_end = 0

    def phase(self, phase, seconds):
        self.writer.event(self.now, seconds, layout.PHASE_EVENT, phase, 0, 0, 0, 0, 0)
        self.cells[layout.PHASE_SECONDS + phase] += seconds
        self.now = self.cells[layout.PROGRESS_AT] = self.now + seconds

    def buckets(self, sizes, at, flags=0):
        for size in sizes:
            self.seq += 1
            index = self.writer.event(at + self.seq * 1e-9, size, layout.OP_EVENT, self.call, 0, 0, 0, flags, self.seq)
        return index

    def step(self, input=0.01, wait=0.02, sizes=(10, 10)):
        self.phase(layout.INPUT, input)
        self.now += 1e-6  # phases that touch are nested
        self.cells[layout.PHASE_SECONDS + layout.OTHER] += 1e-6
        self.buckets(sizes, self.now + 0.05)
        self.phase(layout.BACKWARD, 0.1)
        self.phase(layout.WAIT, wait)
        number = int(self.cells[layout.STEPS]) + 1
        seconds = self.now - self.began
        self.last_end = self.writer.event(self.began, seconds, layout.STEP_EVENT, 0, 0, number, 0, 0, self.last_end)
        self.cells[layout.STEP_COUNTS + sum(bound < seconds for bound in layout.STEP_BUCKETS)] += 1
        self.cells[layout.STEPS] = number
        self.began = self.cells[layout.STEP_AT] = self.now

    def stop_in_backward(self, sizes):
        self.cells[layout.PHASE] = layout.BACKWARD
        self.buckets(sizes, self.now + 0.05)

    def open_collectives(self, *blames):
        number = int(self.cells[layout.STEPS]) + 1
        spans = timeline.step_spans(self.rank, IDS, [number], "", blames)[number]
        lasting = [span for span in spans if span.name == "all_reduce" and span.end == spans[0].end]
        return [span.attributes["distobs.seq"] for span in lasting]


@pytest.fixture
def ring(tmp_path):
    made = []

    def make(**options):
        made.append(Ring(tmp_path / f"{len(made)}.rank", **options))
        return made[-1]

    yield make
    for each in made:
        each.rank.process.close()


@pytest.mark.parametrize(
    ("earlier", "issued", "blames", "lasting"),
    [
        ([(10, 10)], (10, 10), (), [4]),
        ([(20,)], (10, 10), (), [3]),  # DDP rebuilds its buckets after the first step
        ([(10, 10), (10, 10)], (10,), (), []),  # it may be at work on the next bucket's gradients
        ([], (20,), (), []),  # nothing says that this is the last
        ([], (20,), (VICTIM,), [1]),
    ],
)
def test_ddps_wait_is_drawn_once_it_is_known_to_have_begun(ring, earlier, issued, blames, lasting):
    own = ring()
    for sizes in earlier:
        own.step(sizes=sizes)
    own.stop_in_backward(issued)
    assert own.open_collectives(*blames) == lasting


def test_a_wait_on_one_of_autograds_threads_is_drawn(ring):
    own = ring()
    own.stop_in_backward((10, 10))
    own.cells[layout.WAIT_CALL], own.cells[layout.WAIT_SEQ] = own.call, 1
    assert own.open_collectives() == [1]


@pytest.mark.parametrize(("busy", "lasting"), [(True, [1]), (False, [])])
def test_a_host_that_has_run_ahead_waits_for_the_operation_that_its_gpu_is_in(ring, busy, lasting):
    own = ring()
    own.cells[layout.DEVICE_REACHED] = own.buckets([10], own.now, layout.ON_DEVICE)
    own.buckets([10], own.now, layout.ON_DEVICE)
    own.cells[layout.DEVICE_CHECKED_AT] = own.cells[layout.HEARTBEAT] = time.monotonic() + 600
    own.writer.publish(slots.DEVICE_STATE, {"busy": busy, "progress_at": 0.0, "changed_at": 0.0, "error": ""})
    assert (own.open_collectives(), own.open_collectives(VICTIM)) == ([], lasting)


def test_the_slowest_steps_outlast_the_ring_and_their_number_is_bounded(ring):
    own, keeper = ring(), SlowStepKeeper()
    for extra in (2.0, *(0.1 + at / 100 for at in range(2 * KEPT_STEPS))):
        own.step()
        own.step(input=extra)
        keeper.look([own.rank], "")
    own.step(sizes=[1] * layout.RING_EVENTS)
    keeper.look([own.rank], "")
    assert not timeline.step_spans(own.rank, IDS, [1, 2], None)
    steps = timeline.step_spans(own.rank, IDS, [1, 2], None, kept=keeper.kept(own.rank, [1, 2]))
    lengths = {step: [(s.end - s.start) / 1e9 for s in spans if s.name == "input"] for step, spans in steps.items()}
    assert lengths == {1: [pytest.approx(0.01)], 2: [pytest.approx(2.0)]}
    assert len(keeper.kept(own.rank, range(100))) == 2 * KEPT_STEPS


def test_a_rank_that_ends_a_slow_step_later_has_it_kept_too_and_even_steps_are_not(ring):
    first, second, keeper = ring(), ring(), SlowStepKeeper()
    for own in (first, second):
        for wait in (0.02, 0.04, 0.01):
            own.step(wait=wait)
    keeper.look([first.rank, second.rank], "")
    assert not keeper.latest(60)
    for own in (first, second):
        own.step(input=1.0)
        keeper.look([first.rank, second.rank], "")
    assert {(each.step, each.typical_step) for each in keeper.latest(60)} == {(4, 3)}
    assert [step.number for step in keeper.kept(second.rank, range(9))] == [3, 4]
    keeper.look([first.rank], "restarted")
    assert not keeper.kept(second.rank, range(9))


def test_a_slow_step_that_ends_during_a_look_is_not_missed(ring):
    own, keeper = ring(), SlowStepKeeper()
    own.step()
    own.step(input=2.0)
    for counted in (1, 2):  # the count is the last cell that a rank writes
        own.cells[layout.STEPS] = counted
        keeper.look([own.rank], "")
    assert [step.number for step in keeper.kept(own.rank, [2])] == [2]


def slow(step, seconds, mode="optimizer"):
    return SlowStep(step, seconds, 0.13, step - 1, 0, mode)


def test_a_large_jobs_deltas_carry_slow_steps_and_the_job_lists_the_slowest_of_its_attempt():
    job, encoder, link = Job(Settings(), "run", 0), deltas.DeltaEncoder(), LocalLink(None)
    digest = Digest("node", "host", 0, "epoch", 1024, [RankState(0)], peaks=[slow(900, 60.0, "forward")])
    job.roster.accept(encoder.shorten(digest), link)
    for step in range(1, 400):
        delta = encoder.shorten(msgspec.structs.replace(digest, peaks=[slow(step, 9.0 if step == 5 else step / 100)]))
        job.roster.accept_delta("node", msgspec.msgpack.decode(msgspec.msgpack.encode(delta), type=Upward), link)
    assert [each.step for each in job.roster.slowest.steps] == [5, *range(399, 400 - SLOWEST_STEPS, -1)]
    job.roster.accept(Digest("node", "host", 0, "restarted", 1024, [RankState(0)]), link)
    assert not job.roster.slowest.steps
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode(slow(1, float("nan"))), type=SlowStep)


def test_one_slow_step_is_a_peak_of_its_own_height_on_the_overview():
    progress, now = Progress(), 0.0
    for step in range(1, 100):
        now += 2.0 if step == 50 else 0.13
        snapshot = Snapshot("run", 1, ranks={0: RankState(0, uptime=now, step_age=0.0, steps=step)})
        progress.note(snapshot, time.monotonic() - 20 + now, [slow(50, 2.0)] if step > 60 else [])
    overview = Overview(diagnosis=None, recent=progress.recent())
    chart = charts(overview, snapshot)[0]
    assert (chart.value, chart.extremes) == ("130 ms", "130 ms to 2.0 s")
    assert [(peak.step, peak.seconds) for peak in chart.peaks] == [(50, 2.0)]
    assert not charts(overview, Snapshot("run", 1, attempt=1))[0].peaks


def test_slow_steps_from_before_the_optimizer_appeared_are_not_taken_for_the_new_ones_of_those_numbers():
    job, link, now = Job(Settings(), "run", 0), LocalLink(None), 0.0

    def run(mode, count, slow_step):
        nonlocal now
        for step in range(1, count):
            now += 2.0 if step == slow_step else 0.13
            state = RankState(0, uptime=now, step_age=0.0, steps=step, step_mode=mode)
            peaks = [slow(step, 2.0, mode)] if step == slow_step else []
            job.roster.accept(Digest("node", "host", 0, "epoch", 1, [state], peaks=peaks), link)
            job.progress.note(Snapshot("run", 1, ranks={0: state}), now, job.roster.slowest.latest.values())
        peaks = [point.slowest_step for point in job.progress.recent() if point.slowest_step]
        return [each.step for each in job.roster.slowest.steps], peaks

    assert run("forward", 300, 50) == ([50], [50])
    assert run("optimizer", 100, None) == ([], [])
    assert run("explicit", 100, 20) == ([20], [20])


class Placed(Rank):
    identity = None


def job_of(world_size, ring_of, link=LocalLink):
    """Ranks that are given the same ring share its file."""
    job = Job(Settings(), "run", 0)
    for first in range(0, world_size, 8):
        node = Node(ring_of(0).rank.path.with_name(f"node-{first}"), lambda: None, print)
        for number in range(first, min(first + 8, world_size)):
            node.ranks[number] = rank = copy.copy(ring_of(number).rank)
            identity = rank.identity | {"rank": number, "world_size": world_size}
            rank.__class__, rank.identity = Placed, identity
        states = [RankState(number, steps=int(rank.cells[layout.STEPS])) for number, rank in node.ranks.items()]
        job.roster.accept(Digest(node.name, "host", 1, "", world_size, states), link(node))
    for member in job.roster.members:  # they report only once, and must not fall silent on a slow machine
        member.heard_at += 3600
    return job


def blame(job, culprits):
    waiting = [rank for rank in job.all_ranks if rank not in culprits]
    where = [Place(culprits[0], "/src/train.py", 12, "load")]
    stuck = {"kind": "rank_stuck", "severity": "critical", "summary": "é" * 5000, "lost_share": 1.0, "step": 2}
    job.verdict.findings = [Finding(ranks=culprits, waiting_ranks=waiting, where=where, **stuck)]


def exported(job, monkeypatch, step, reason, **variables):
    """The size of the step's trace as the collector gets it, and its spans."""
    settings = OtlpSettings({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"} | variables, print)
    queued = []
    outbox = SimpleNamespace(put=lambda items, *_, **__: queued.extend(items) or True)
    monkeypatch.setattr(exporter, "settings", settings)
    monkeypatch.setattr(exporter, "_outboxes", {"traces": outbox})
    tracer = Tracer(job)
    tracer._look()
    unended = job.verdict.findings[0].summary if reason == "unended" else None
    asyncio.run(tracer._send({step: reason}, job.all_ranks, unended, 600))
    size = settings.batch_size
    bodies = [encode("traces", settings.resource, queued[at : at + size]) for at in range(0, len(queued), size)]
    spans = [span for body in bodies for span in otlp.spans_of(otlp.ExportTraceServiceRequest.FromString(body))]
    otlp.assert_well_formed(spans)
    return sum(map(len, bodies)), spans


def collectives_of(spans, rank):
    return sum(span.name == "all_reduce" and span.resource["distobs.rank"] == rank for span in spans)


@pytest.mark.parametrize(
    ("culprits", "collectives", "file", "variables", "are_whole"),
    [
        ([777], 3000, "train.py", {}, True),
        (list(range(776, 784)), 300, "模型" * 100, {}, True),
        (list(range(700, 900)), 300, "x" * 4000, {}, False),
        ([777], 300, "train.py", {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1", "OTEL_SERVICE_NAME": "n" * 3000}, True),
    ],
    ids=["one culprit", "a node with long names", "too many", "a large resource in small batches"],
)
def test_a_large_trace_stays_under_4_mb(ring, monkeypatch, culprits, collectives, file, variables, are_whole):
    usual, stuck = ring(file=file), ring(file=file)
    for own, count in ((usual, 300), (stuck, collectives)):
        own.step()
        own.stop_in_backward([1] * count)
    job = job_of(1024, lambda rank: stuck if rank in culprits else usual)
    blame(job, culprits)
    size, spans = exported(job, monkeypatch, 2, "unended", **variables)
    assert 2_500_000 < size < 4_000_000
    assert all(collectives_of(spans, rank) == collectives for rank in culprits[:16]) == are_whole
    root = next(span for span in spans if span.name == "step").attributes
    sent = sum(collectives_of(spans, rank) for rank in {span.resource.get("distobs.rank") for span in spans} - {None})
    in_trace = [span.attributes["distobs.role"] for span in spans if span.name.startswith("rank ")]
    issued = collectives * in_trace.count("culprit") + 300 * in_trace.count("waiting")
    assert (root["distobs.ranks.left_out"], root["distobs.spans.left_out"]) == (960, issued - sent)
    waits = [span for span in spans if span.name == "all_reduce" and span.end > span.start]
    assert len(waits) == 64


def test_a_slow_steps_trace_has_its_busiest_rank_whole(ring, monkeypatch):
    usual, late = ring(), ring()
    usual.step(wait=2.0, sizes=[1] * 300)
    late.step(input=2.0, sizes=[1] * 300)
    size, spans = exported(job_of(64, lambda rank: late if rank == 9 else usual), monkeypatch, 1, "slow")
    assert size < 4_000_000 and collectives_of(spans, 8) < collectives_of(spans, 9) == 300
    assert [span.name for span in spans if not span.parent] == ["step 1, slow"]


def test_an_agent_of_an_earlier_release_still_gives_its_spans(ring):
    class Released(msgspec.Struct, forbid_unknown_fields=True):
        ids: object
        steps: object
        unended: object
        export: object

    class Earlier(LocalLink):
        async def ask(self, request: requests.StepSpans, ranks, timeout):
            try:
                msgspec.convert(msgspec.to_builtins(request), Released)
            except ValueError as error:
                raise LinkError("error", f"ValidationError: {error}") from None
            return await super().ask(request, ranks, timeout)

    own = ring()
    own.step()
    job = job_of(2, lambda _: own, Earlier)
    blame(job, [1])
    found, failures = asyncio.run(step_traces.fetch_spans(job, IDS, [0, 1], [2], 600, "", export=False))
    assert not failures and [(each.rank, list(each.steps)) for each in found] == [(0, [2]), (1, [2])]


def test_a_culprit_on_a_silent_node_does_not_hold_up_the_other_ranks(ring):
    others_answered = asyncio.Event()

    class Frozen(LocalLink):
        async def ask(self, request, ranks, timeout):
            if 9 in ranks:
                await others_answered.wait()
            others_answered.set()
            return await super().ask(request, ranks, timeout)

    own = ring()
    own.step()
    job = job_of(16, lambda _: own, Frozen)
    blame(job, [9])
    job.roster.holder(9).heard_at = time.monotonic() - 60
    found, failures = asyncio.run(step_traces.fetch_spans(job, IDS, job.all_ranks, [2], 60, "", export=False))
    assert not failures and len(found) == 16


def test_a_finding_about_the_whole_job_marks_no_culprit(ring, monkeypatch):
    own = ring()
    own.step()
    job = job_of(2, lambda _: own)
    blame(job, [0, 1])
    _, spans = exported(job, monkeypatch, 2, "unended")
    assert sorted(span.name for span in spans if span.error) == ["rank 0", "rank 1", "step", "step 2, not ended"]
    assert not any("distobs.role" in span.attributes for span in spans)


def page(job, arguments):
    return asyncio.run(replies.ask(job, f"/timeline?format=html&{arguments}")).text


def test_among_many_ranks_the_late_one_is_in_sight_beside_a_typical_step(ring):
    usual, late = ring(), ring()
    for step in range(1, 12):
        usual.step(wait=2.0 if step == 10 else 0.02)
        late.step(input=2.0 if step == 10 else 0.01)
    job = job_of(1024, lambda rank: late if rank == 777 else usual)
    text = page(job, "step=10")
    in_sight = text.partition("56 more ranks")[0]
    assert in_sight.count('class="row ') == 8 and 'class="row warning" data-rank="777"' in in_sight
    assert "A typical step" in text and "Where rank 777's time went" in text and "960 more ranks" in text
    assert ">late<" not in page(job, "step=9")
    assert "Step 99 has not begun" in page(job, "step=99")


def test_a_step_that_the_ring_has_lost_is_said_to_be_gone(ring):
    own = ring()
    for sizes in ([1], [1] * layout.RING_EVENTS, [1], [1]):
        own.step(sizes=sizes)
    assert "Step 1 is no longer held" in page(job_of(1, lambda _: own), "step=1")
