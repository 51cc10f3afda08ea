"""Rank ranges, masking, and the rank's file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distobs.agent.rank.file import RankFile
from distobs.export.prometheus import Samples, join
from distobs.host.process import MemoryLimits
from distobs.model.frames.origin import FRAMEWORK, LIBRARY, MACHINERY, USER, origin
from distobs.model.masking import secrets
from distobs.model.ranks import format_ranks, from_runs, parse_ranks, to_runs
from distobs.probe.shm.recorder import Recorder
from distobs.protocol import layout, records, slots


@given(st.sets(st.integers(0, 99), min_size=1))
def test_ranks_survive_formatting(ranks):
    assert parse_ranks(format_ranks(ranks), 100) == sorted(ranks)


@given(st.lists(st.integers(0, 99), unique=True))
def test_members_keep_their_order_as_runs(members):
    assert from_runs(to_runs(members)) == members


def test_a_strided_group_is_one_run_and_overlapping_ranges_count_once():
    assert to_runs(list(range(3, 16384, 8))) == [(3, 16387, 8)]
    assert parse_ranks("2-4, 0-3,3", 5) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("file", "whose"),
    [
        ("/src/train.py", USER),
        ("/home/a/torch/train.py", USER),
        ("/venv/lib/python3.11/site-packages/lightning/loop.py", FRAMEWORK),
        ("/work/transformers/src/transformers/trainer.py", FRAMEWORK),
        ("/src/transformers/examples/run_clm.py", USER),
        ("/home/a/lightning/train.py", USER),
        ("/venv/lib/python3.11/site-packages/recipes/train.py", LIBRARY),
        ("<string>", LIBRARY),
        ("/venv/lib/python3.11/site-packages/torch/_tensor.py", MACHINERY),
        ("/usr/lib/python3.11/threading.py", MACHINERY),
        ("<frozen runpy>", MACHINERY),
    ],
)
def test_whose_code_a_file_is(file, whose):
    assert origin(file) == whose


def test_secrets_are_masked_and_ordinary_values_are_not():
    plain = {"PWD": "/src", "TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "4096", "MASTER_PORT": "29500"}
    hidden = {"WANDB_API_KEY": "0123456789", "DB_PASSWORD": "p", "OTEL_EXPORTER_OTLP_HEADERS": "a=b"}
    embedded = {"INDEX": "https://me:pa55@mirror/simple", "COPY": "x 0123456789"}
    assert secrets.mask_environment(plain | hidden | embedded) == (
        plain | dict.fromkeys(hidden, "***") | {"INDEX": "https://me:***@mirror/simple", "COPY": "x ***"}
    )
    command = ["train.py", "--api-key", "abc", "--max-tokens", "9", "hub.token=abc", "--password=abc"]
    assert secrets.mask_command(command) == [
        "train.py",
        "--api-key",
        "***",
        "--max-tokens",
        "9",
        "hub.token=***",
        "--password=***",
    ]


@pytest.fixture
def files(tmp_path):
    writer = Recorder()
    writer.attach(tmp_path / "a.rank", {"rank": 0})
    return writer, lambda: RankFile(tmp_path / "a.rank")


def test_the_file_is_within_4_mb_and_its_ring_keeps_the_newest_events(files, tmp_path):
    writer, reader = files
    for step in range(layout.RING_EVENTS + 100):
        writer.event(0.0, 0.0, layout.STEP_EVENT, 0, 0, step, 0, 0, 0)
    steps = [event.step for event in reader().events()]
    assert steps == list(range(layout.RING_EVENTS + 99, layout.RING_EVENTS + 99 - len(steps), -1))
    assert len(steps) > layout.RING_EVENTS - 32
    assert (tmp_path / "a.rank").stat().st_size <= 4_000_000


def test_a_write_that_was_cut_off_leaves_what_was_there_before(files):
    writer, reader = files
    writer.publish(slots.ENDING, {"at": 1})
    writer.publish(slots.ENDING, {"at": 2})
    start, size = layout.SLOTS["ending"]
    writer.memory[start + size + layout.SLOT_HEADER.size + 3] = 0
    first, last = (writer.event(0.0, 0.0, layout.STEP_EVENT, 0, 0, step, 0, 0, 0) for step in (1, 2))
    end = layout.RING_AT + (last % layout.RING_EVENTS + 1) * layout.EVENT.size
    writer.memory[end - 8 : end] = bytes(8)
    assert reader().slot(slots.ENDING) == {"at": 1}
    assert [event.number for event in reader().events()] == [first]


def test_a_full_table_still_has_room_for_essential_records(files):
    writer, reader = files
    while writer.describe(records.CALL, {"frames": "x" * 10_000}):
        pass
    number = writer.describe(records.SPAN, {"name": "0"}, essential=True)
    assert reader().records(records.SPAN) == {number: {"name": "0"}}


def test_memory_room_is_that_of_the_tightest_cgroup(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/container\n",
        "proc/meminfo": "MemAvailable:  9000 kB\n",
        "cgroup/pod/memory.max": "5000\n",
        "cgroup/pod/memory.stat": "anon 1000\nfile 3000\nshmem 500\n",
        "cgroup/pod/container/memory.max": "max\n",
        "cgroup/pod/container/memory.events": "oom 3\noom_kill 2\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = MemoryLimits(str(tmp_path / "proc"), str(tmp_path / "cgroup"))
    assert (limits.free(), limits.kills()) == ((3500, "cgroup"), 2)


@pytest.mark.parametrize(
    "text",
    [
        "bash -c 'python t.py --hub-token abc123 --lr 1'",
        "Command '['x', '--token', 'abc123']' failed",
        'wandb.login(key="abc123abc123abc123")',
        "GET https://bucket/x?sig=abc123&part=1",
    ],
)
def test_a_secret_inside_text_is_masked(text):
    assert "abc123" not in secrets.mask_text(text)


def test_a_name_that_two_kinds_of_metric_would_share_is_exposed_once():
    samples = Samples("run")
    samples.of(0).add_own("b", "counter", "", {}, (), [1])
    samples.of(1).add_copied("b_total", "gauge", "", [("b_total", {}, "2")])
    assert join(samples.render(False), False).count(b"# TYPE b_total") == 1
