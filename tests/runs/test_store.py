"""Records on disk: what is read, what is refused and why, and what is deleted."""

import codecs
import copy
import json
import os
import random
import time

import msgspec
import pytest
from fuzz import run_records as target
from fuzz import trees
from hypothesis import given, settings
from hypothesis import strategies as st

from distobs.aggregator.incidents import bundle_search, saving
from distobs.runs import soundness, store
from distobs.runs.reporting import report_of
from support.run_records import eventful, record, saved

TEXT = target.SAMPLE.read_text()
DOCUMENT = json.loads(TEXT)
DOCUMENTS = target.documents()
LONG_AGO = time.time() - 30 * store.KEPT_SECONDS


def changed(*keys, to):
    document = place = copy.deepcopy(DOCUMENT)
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = to
    return json.dumps(document).encode()


def test_the_sample_of_version_1_still_opens():
    """It is a real run's, but for its paths and its host's name. Never record it again."""
    report = report_of(store.read(target.SAMPLE), time.time())
    assert (report.run_id, report.state, report.world_size, report.attempts) == ("sample", "finished", 2, 2)
    assert (report.steps, report.repeated_steps, round(report.wall_seconds)) == (360, 40, 41)
    assert [finding.kind for finding in report.findings] == ["straggler", "rank_died"]
    line = report.bottlenecks[0].where[0]
    assert (report.bottlenecks[0].cause, line.file, line.line, line.worker) == ("input", "/src/train.py", 14, True)


def test_what_is_written_reads_back_and_only_its_owner_may_read_it(tmp_path):
    path = saved(eventful(), tmp_path)
    assert store.read(path) == eventful()
    assert (list(path.parent.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o600)


def test_a_write_that_fails_leaves_the_record_before_it(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = saved(record(), tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        saved(eventful(), tmp_path)
    assert (store.read(path), list(path.parent.iterdir())) == (record(), [path])


AS_SAVED = {
    "with a BOM": codecs.BOM_UTF8 + TEXT.encode(),
    "indented and sorted, with CRLF": json.dumps(DOCUMENT, indent=4, sort_keys=True).replace("\n", "\r\n").encode(),
    "by PowerShell": f"{TEXT}\r\n".encode("utf-16"),
    "by JavaScript": TEXT.replace('"lost_share":1.0', '"lost_share":1').encode(),
    "with a later release's field": changed("power", to={"watts": [700]}),
}


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_a_record_is_read_however_it_was_saved(content):
    assert store.parse(content, "it") == store.read(target.SAMPLE)


REFUSED = [
    (b"", "is empty"),
    (TEXT[:4000].encode(), "is cut short"),
    (TEXT[:4000].encode() + bytes(4096), "is damaged"),
    (TEXT.encode().replace(b"sample", b"\xff"), "is damaged"),
    (b"step 1 loss 2.5\n", "is not a run's record"),
    (b"[1, 2]", "is not a run's record"),
    (b'{"status": "COMPLETED", "version": 7}', "is not a run's record"),
    (TEXT.replace('"format":"distobs run record",', "").encode(), "is not a run's record"),
    (msgspec.json.encode(report_of(record(), 0)), "is a report, not a run's record"),
    (changed("version", to=2), "has format version 2, and this distobs reads up to 1: upgrade it"),
    (b'{"attempts": 3, "version": 2, "format": "distobs run record"}', "has format version 2"),
    (b'{"later":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
    (changed("version", to=0), "version is below 1"),
    (changed("world_size", to="two"), r"is damaged: .*\$\.world_size"),
    (changed("state", to="paused"), "its state is none"),
    (changed("started", to=1e18), "a date is out of range"),
    (changed("updated", to=float("nan")), "is damaged"),
    (changed("attempts", 0, "seconds", "input", to=-1), "a time is negative"),
    (changed("attempts", 0, "seconds", "input", to=5e-324), "a time is out of range"),
    (changed("attempts", 0, "samples", to=10**400), "is damaged"),
    (changed("attempts", 1, "repeated_steps", to=201), "repeated more steps than it has made"),
    (changed("history", 3, "steps", to=-1), "a count is negative"),
    (changed("history", to=DOCUMENT["history"] * 100), "more than 1,024 entries in `history`"),
    (changed("lines", "input", 0, "share", to=7), "a line's share is out of range"),
    (changed("findings", 0, "finding", "severity", to="mild"), "no known severity"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(content, message):
    with pytest.raises(store.RecordError, match=f"^the file .*{message}") as refusal:
        store.parse(content, "the file")
    assert isinstance(refusal.value, store.NewerRecordError) == ("format version" in message)


def test_what_is_no_small_file_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(store.MAX_FILE_BYTES + 1)
    for name, message in (("pipe", "is not a file"), ("huge", "larger than 16 MiB"), ("gone", "cannot be read: No")):
        with pytest.raises(store.RecordError, match=message):
            store.read(tmp_path / name)


@settings(max_examples=200)
@given(st.sampled_from(range(len(DOCUMENTS))), st.integers())
def test_whatever_is_accepted_can_be_shown_and_compared(tmp_path_factory, number, seed):
    document = trees.mutate(copy.deepcopy(DOCUMENTS[number]), random.Random(seed))
    target.run_records(trees.encode(document), tmp_path_factory.getbasetemp())


@settings(max_examples=200)
@given(st.sampled_from(range(len(DOCUMENTS))), st.integers())
def test_so_can_figures_at_the_edges_of_what_is_accepted(tmp_path_factory, number, seed):
    document, noise = copy.deepcopy(DOCUMENTS[number]), random.Random(seed)
    edges = {int: [0, 1, 10**39], float: [0.0, soundness.SMALLEST, soundness.MOST_SECONDS, soundness.LARGEST]}
    figures = [alike for alike in trees.fields(document) if type(alike[0][0][alike[0][1]]) in edges]
    for alike in noise.sample(figures, 4):
        node, key = alike[0]
        choices = [-1.7e308, 1.7e308, 5e-324] if key == "loss" else edges[type(node[key])]
        choices = noise.sample(choices, noise.choice([1, 2]))
        for node, key in alike:
            node[key] = noise.choice(choices)
    target.run_records(json.dumps(document).encode(), tmp_path_factory.getbasetemp())


def test_the_fuzzer_starts_from_records_that_are_accepted(tmp_path):
    assert all(target.run_records(seed, tmp_path) for seed in target.seeds())


def old_run(root, run_id, hours=0):
    path = saved(record(run_id, points=1, started=LONG_AGO + 3600 * hours), root)
    os.utime(path, (LONG_AGO + 3600 * hours,) * 2)
    return path


def test_the_oldest_records_are_deleted_with_their_empty_folders(tmp_path, monkeypatch):
    assert store.KEPT_RECORDS >= 10_000
    monkeypatch.setattr(store, "KEPT_RECORDS", 2)
    paths = [old_run(tmp_path, name, hours) for hours, name in enumerate(["a/b", "with-bundle", "kept", "newest"])]
    paths[0].with_name(".run.json.partial-abc").touch()
    paths[1].with_name("incident-001.zip").touch()
    store.prune(tmp_path)
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file())
    assert left == ["kept/run.json", "newest/run.json", "with-bundle/incident-001.zip"]
    assert not paths[0].parent.exists()
    store.prune(tmp_path / "missing")


def test_nothing_is_deleted_that_is_recent_or_not_plainly_an_old_record(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "KEPT_RECORDS", 0)
    root = tmp_path / "state"
    saved(record("live", "running", started=time.time()), root)
    os.utime(saved(record("with-a-wrong-file-time", "running", started=time.time()), root), (LONG_AGO,) * 2)
    old_run(root, "copied").parent.rename(root / "baseline")
    (root / "linked").symlink_to(old_run(tmp_path, "linked").parent)
    for name, edit in {
        "foreign": lambda content: b'{"status": "COMPLETED"}',
        "newer": lambda content: content.replace(b'"version":1', b'"version":2'),
        "damaged": lambda content: content[:200],
    }.items():
        path = old_run(root, name)
        path.write_bytes(edit(path.read_bytes()))
        os.utime(path, (LONG_AGO,) * 2)
    before = sorted(tmp_path.rglob("*"))
    store.prune(root)
    assert sorted(tmp_path.rglob("*")) == before


def test_other_files_of_that_name_do_not_count_as_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "KEPT_RECORDS", 1)
    path = old_run(tmp_path, "only")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "run.json").write_text("{}")
    store.prune(tmp_path)
    assert path.exists()


def test_records_and_bundles_leave_each_other_alone(tmp_path, monkeypatch):
    first, second = saved(record("first"), tmp_path), saved(record("second"), tmp_path)
    assert bundle_search.read_newest(tmp_path) is None
    monkeypatch.setattr(saving, "MAX_KEPT_IN_ALL", 1)
    os.utime(saving.save(b"old", first.parent, keep=5), (LONG_AGO,) * 2)
    newest = saving.save(b"new", second.parent, keep=5)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {first, second, newest}
