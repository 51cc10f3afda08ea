"""`distobs doctor` on generated flight-recorder dumps in NCCL's form, beside torchfrtrace where that answers."""

import contextlib
import gzip
import json
import os
import pickle
import random
import resource
import sys

import pytest
from msgspec import msgpack

from distobs.unwatched.flight_recorder import RecordingError, decoding, examine, holds_dumps, readers
from support.recorders import START, TIMEOUT, TORCH, Recorder, as_json, as_torch_pickle, write
from support.torchfrtrace import torchfrtrace

GRID = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3], "5": [0, 1, 2, 3]}
COPIED = 86_400


def row(recorder):
    return "12"[recorder.rank // 2]


def step(recorder):
    recorder.collective("_all_gather_base", row(recorder), line=10)
    recorder.collective("_reduce_scatter_base", "34"[recorder.rank % 2], line=11)
    recorder.collective("all_reduce", line=12)


def job(ending=None, steps=5, step=step, **options):
    """Four ranks that complete some steps, and then issue what `ending` says without completing it."""
    recorders = [Recorder(rank, GRID, **options) for rank in range(4)]
    for recorder in recorders:
        for _ in range(steps):
            step(recorder)
        recorder.state = "scheduled"
        if ending:
            ending(recorder)
    return recorders


def late(recorder):
    if recorder.rank != 2:
        recorder.collective(line=13)


def odd(**difference):
    return lambda recorder: recorder.collective(**{"line": 13} | (difference if recorder.rank == 2 else {}))


def verdict(folder):
    return [(finding.kind, finding.cause, finding.ranks) for finding in examine(folder).diagnosis.findings]


def notes(folder):
    return "\n".join(examine(folder).notes)


STUCK = [("rank_stuck", None, [2])]


@pytest.mark.parametrize("ring", [2000, 10])
@pytest.mark.parametrize(
    ("ending", "kind", "cause", "line"),
    [
        (late, "rank_stuck", None, 12),
        (odd(elements=9), "collective_mismatch", "shape", 13),
        (odd(dtype="Half"), "collective_mismatch", "dtype", 13),
        (odd(op="broadcast", line=5), "collective_mismatch", "extra_collective", 5),
    ],
)
def test_the_culprit_is_the_one_that_torchfrtrace_names(tmp_path, ending, kind, cause, line, ring):
    write(tmp_path, job(ending), ring=ring)
    (finding,) = examine(tmp_path).diagnosis.findings
    assert (finding.kind, finding.cause, finding.severity) == (kind, cause, "critical")
    assert (finding.ranks, finding.waiting_ranks) == ([2], [0, 1, 3])
    assert (finding.where[0].file, finding.where[0].line) == ("/src/train.py", line)
    assert torchfrtrace(tmp_path) == {2}


def test_the_part_of_torch_that_issued_an_operation_is_named_as_in_a_live_job(tmp_path):
    def normalise(recorder):
        if recorder.rank != 2:
            recorder.collective("_all_gather_base")
            frames = recorder.entries[-1]["frames"]
            layer = {"name": "forward", "filename": f"{TORCH}/nn/modules/_functions.py", "line": 74}
            recorder.entries[-1]["frames"] = [*frames[:2], layer, *frames[2:]]

    (finding,) = examine(write(tmp_path, job(normalise))).diagnosis.findings
    assert "all_gather (SyncBatchNorm)" in finding.summary


def test_a_healthy_job_is_healthy_to_both(tmp_path):
    assert examine(write(tmp_path, job())).diagnosis.status == "healthy"
    assert torchfrtrace(tmp_path) == set()


@pytest.mark.parametrize("seed", range(12))
def test_dumps_of_different_moments_raise_no_alarm(tmp_path, seed):
    chance, recorders = random.Random(seed), job(steps=0)
    for recorder in recorders:
        recorder.state = "completed"
        for _ in range(20):
            pipeline_step(recorder)
        del recorder.entries[chance.randrange(-14, -1) :]
        for entry in recorder.entries[len(recorder.entries) - chance.randrange(4) :]:
            entry.update(state="scheduled", retired=False)
        recorder.now = recorder.entries[-1]["time_created_ns"] / 1e9
    diagnosis = examine(write(tmp_path, recorders, ring=chance.choice([40, 2000]), after=0.1)).diagnosis
    assert (diagnosis.status, diagnosis.findings) == ("healthy", [])


def test_copied_dumps_that_show_progress_raise_no_alarm(tmp_path):
    recorders = job(late)
    del recorders[3].entries[-5:]
    assert verdict(write(tmp_path, recorders, after=COPIED)) == []
    assert "Rank 3 dumped earlier" in notes(tmp_path)


def test_a_wait_of_unknown_length_is_a_warning_without_a_duration(tmp_path):
    (finding,) = examine(write(tmp_path, job(late), after=COPIED)).diagnosis.findings
    assert (finding.ranks, finding.severity, finding.seconds) == ([2], "warning", 0)
    assert "waiting" not in "".join(finding.evidence)


def test_clocks_of_different_nodes_are_not_compared(tmp_path):
    recorders = job(late)
    recorders[2] = job(late, start=START - 1800)[2]
    assert verdict(write(tmp_path, recorders)) == STUCK


def test_waits_are_followed_across_groups_though_hosts_ran_ahead(tmp_path):
    def ending(recorder):
        if recorder.rank != 2:
            step(recorder)
            if recorder.rank < 2:
                recorder.entries[-3].update(state="completed", retired=True)
            for _ in range(40):
                step(recorder)

    assert verdict(write(tmp_path, job(ending))) == STUCK


def test_issued_is_not_completed(tmp_path):
    def ending(recorder):
        recorder.state = "scheduled" if recorder.rank == 2 else "started"
        recorder.collective()

    assert verdict(write(tmp_path, job(ending))) == [("rank_stuck", "device", [2])]
    assert torchfrtrace(tmp_path) == {2}
    assert verdict(write(tmp_path, job(odd()))) == [("job_stalled", "transport", [0, 1, 2, 3])]


def test_groups_in_another_order_deadlock(tmp_path):
    def ending(recorder):
        for group in ["0", "5"][:: -1 if recorder.rank == 2 else 1]:
            recorder.collective(group=group, line=14)

    assert verdict(write(tmp_path, job(ending))) == [("deadlock", "group_order", [2])]


def test_a_mismatch_long_before_the_end_is_found(tmp_path):
    recorders = job(steps=120)
    recorders[2].entries[32] |= {"input_sizes": [[9]], "output_sizes": [[9]]}
    assert verdict(write(tmp_path, recorders)) == [("collective_mismatch", "shape", [2])]
    assert torchfrtrace(tmp_path) == {2}


def test_sizes_may_differ_where_the_operation_allows_it(tmp_path):
    def uneven(recorder):
        recorder.collective("all_to_all", elements=1 + recorder.rank)
        recorder.collective("_broadcast_oop", elements=1 + recorder.rank)
        recorder.entries.append(recorder.entries[-1] | {"profiling_name": "nccl:ALLGATHER_coalesced"})

    assert examine(write(tmp_path, job(step=uneven))).diagnosis.status == "healthy"


def test_the_root_of_a_scatter_records_other_outputs_than_the_rest(tmp_path):
    def scatter(recorder, elements=8):
        recorder.collective("scatter", elements=elements)
        recorder.entries[-1] |= {"output_sizes": [[0]] if recorder.rank else [[8]] * 4}

    assert examine(write(tmp_path, job(step=scatter))).diagnosis.status == "healthy"
    recorders = job(lambda recorder: scatter(recorder, 9 if recorder.rank == 2 else 8))
    assert verdict(write(tmp_path, recorders)) == [("collective_mismatch", "shape", [2])]


def ring_exchange(recorder):
    pair = [("send", (recorder.rank + 1) % 4), ("recv", (recorder.rank - 1) % 4)]
    recorder.batch(*pair[:: 1 if recorder.rank % 2 else -1])


def pipeline_step(recorder):
    recorder.transfer("recv" if recorder.rank > 1 else "send", recorder.rank ^ 2, "34"[recorder.rank % 2])
    ring_exchange(recorder)
    step(recorder)


@pytest.mark.parametrize("ring", [2000, 17])
def test_transfers_are_matched_per_pair(tmp_path, ring):
    def both_receive(recorder):
        if recorder.rank % 2:
            recorder.transfer("recv", recorder.rank ^ 2, "4")
        else:
            recorder.collective()

    def wrong_size(recorder):
        if recorder.rank % 2:
            recorder.transfer("recv" if recorder.rank > 1 else "send", recorder.rank ^ 2, "4", elements=recorder.rank)

    def judged(ending):
        return verdict(write(tmp_path, job(ending, step=pipeline_step), ring=ring))

    assert judged(None) == []
    assert judged(both_receive) == [("deadlock", "send_recv", [1, 3])]
    assert judged(wrong_size) == [("collective_mismatch", "shape", [1, 3])]
    assert judged(lambda recorder: recorder.rank == 2 or ring_exchange(recorder)) == STUCK
    assert judged(ring_exchange) == [("job_stalled", "transport", [0, 1, 2, 3])]


def test_a_batch_whose_closing_entry_is_left_out_is_over(tmp_path):
    def only_active(recorders):
        for recorder in recorders:
            recorder.entries = [entry for entry in recorder.entries if entry["state"] != "completed"]
        return examine(write(tmp_path, recorders))

    assert not only_active(job(step=ring_exchange)).diagnosis.findings
    assert only_active(job(ring_exchange, step=ring_exchange)).diagnosis.findings


@pytest.mark.parametrize("version", ["0", "1.5", "2.1"])
def test_older_formats(tmp_path, version):
    def some_transfer(recorder):
        if recorder.rank < 2 and version == "2.1":
            recorder.batch(("recv" if recorder.rank else "send", 1 - recorder.rank))
        elif recorder.rank < 2:
            recorder.transfer("recv" if recorder.rank else "send", 1 - recorder.rank)
        step(recorder)

    assert verdict(write(tmp_path, job(step=some_transfer, version=version))) == []
    assert verdict(write(tmp_path, job(step=some_transfer, version=version), ring=9)) == []
    assert verdict(write(tmp_path, job(late, step=some_transfer, version=version))) == STUCK


def test_group_names_start_again_after_a_second_init(tmp_path):
    recorders = job(late, steps=1)
    for recorder, earlier in zip(recorders, job(steps=9), strict=True):
        recorder.entries[:0] = earlier.entries
    assert verdict(write(tmp_path, recorders)) == STUCK


def test_a_missing_dump_is_shown_as_missing(tmp_path):
    diagnosis = examine(write(tmp_path, job()[:3])).diagnosis
    assert (diagnosis.status, diagnosis.findings, diagnosis.unseen_ranks) == ("unknown", [], [3])
    assert verdict(write(tmp_path, job(odd())[:3])) == [("rank_missing", None, [3])]
    assert verdict(write(tmp_path, job(late)[:3])) == STUCK


def test_a_dump_left_by_an_earlier_run_is_not_taken_for_this_one(tmp_path):
    write(tmp_path, job(steps=9, start=START - COPIED))
    assert verdict(write(tmp_path, job(odd())[:3])) == [("rank_missing", None, [3])]
    assert "nccl_trace_rank_3 is from an earlier time" in notes(tmp_path)


ENCODINGS = [as_torch_pickle, pickle.dumps, as_json, lambda dump: gzip.compress(as_json(dump))]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("comm_lib_trace_rank_{}", as_torch_pickle),
        ("trace_{}", lambda dump: pickle.dumps(as_torch_pickle(dump))),
        ("rank{}.json", as_json),
        ("hang_on_rank2/{}.pkl", pickle.dumps),
        ("host{0}/trace_{0:05}.pickle.gz", lambda dump: gzip.compress(as_torch_pickle(dump))),
        ("gpu-{0}7_rank_{0}_pid91{0}.json.gz", ENCODINGS[3]),
        ("rank_{}/flight_recorder_2025.pkl", pickle.dumps),
    ],
)
def test_names_and_encodings(tmp_path, name, encode):
    (tmp_path / "train_7.log").write_text("loss 0.1")
    (tmp_path / "metrics_9.json").write_text('{"entries": [1]}')
    (tmp_path / "model_5.pkl").write_bytes(pickle.dumps(START))
    os.mkfifo(tmp_path / "pipe_1")
    assert not holds_dumps(tmp_path)
    assert holds_dumps(write(tmp_path, job(late), name, encode))
    assert verdict(tmp_path) == STUCK
    assert examine(tmp_path).diagnosis.world_size == 4


def test_the_newest_set_counts_unless_a_file_is_named(tmp_path):
    write(tmp_path, job(odd(elements=9), start=START - 100), "try1_rank{}")
    write(tmp_path, job(late), "try2_rank{}")
    assert verdict(tmp_path) == STUCK
    assert "try1_rank0" in notes(tmp_path)
    assert verdict(tmp_path / "try1_rank3") == [("collective_mismatch", "shape", [2])]


def test_a_file_in_a_folder_of_its_rank_leads_to_the_other_ranks_folders(tmp_path):
    write(tmp_path, job(late, start=START - 100), "rank_{}/first.pkl")
    write(tmp_path, job(), "rank_{}/second.pkl")
    assert verdict(tmp_path / "rank_0" / "first.pkl") == STUCK


def test_a_number_that_cannot_be_the_rank_is_refused(tmp_path):
    with pytest.raises(RecordingError, match="trace_4820 is not of rank 4820"):
        examine(write(tmp_path, job(), "trace_482{}"))


def test_hosts_of_different_attempts_are_not_mixed(tmp_path):
    earlier, later = job(late, start=START - 100), job(odd())
    for folder, recorders in (("a/x", earlier[:2]), ("a/y", earlier[2:]), ("b/x", later[:2])):
        write(tmp_path / folder, recorders)
    assert verdict(tmp_path) == [("rank_missing", None, [2, 3])]


@pytest.mark.parametrize("encode", ENCODINGS)
def test_a_file_cut_short_proves_a_mismatch_but_no_absence(tmp_path, encode):
    def cut(recorders):
        path = write(tmp_path, recorders, encode=encode) / "nccl_trace_rank_2"
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
        assert "nccl_trace_rank_2 is cut short after" in notes(tmp_path)
        return verdict(tmp_path)

    recorders = job(steps=40)
    assert cut(recorders) == []
    assert examine(tmp_path).diagnosis.status == "unknown"
    assert cut(job(odd(), steps=40)) == [("rank_missing", None, [2])]
    recorders[2].entries[5] |= {"input_dtypes": ["Half"]}
    assert cut(recorders) == [("collective_mismatch", "dtype", [2])]


@pytest.mark.parametrize("encode", ENCODINGS)
def test_whatever_is_salvaged_is_the_start_of_the_dump(tmp_path, encode):
    path, data = tmp_path / "dump", encode(job(steps=2)[0].dump())
    path.write_bytes(data)
    entries = decoding.load(path).content["entries"]
    for length in range(0, len(data), 37):
        path.write_bytes(data[:length])
        with contextlib.suppress(decoding.UnreadableDump):
            saved = decoding.load(path).content["entries"]
            assert saved == entries[: len(saved)]


def changed(**fields):
    dump = job()[3].dump()
    dump["entries"][-1] |= fields
    return pickle.dumps(dump)


def colliding_keys():
    """A pickled dictionary whose keys all have one hash, so that each is compared with all before it."""
    keys = (number * sys.hash_info.modulus for number in range(70_000))
    return b"\x80\x02}(" + b"".join(b"\x8a\x0a" + key.to_bytes(10, "little") + b"N" for key in keys) + b"u."


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"\0" * 100, "damaged"),
        (b"\x80\x02cos\nmkdir\n(Vcalled\ntR.", "names the Python object os.mkdir"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "needs more than 2 GiB"),
        (b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.", "nested too deeply"),
        (colliding_keys(), "takes too long"),
        (b"[" * 1_000_000, "nested too deeply"),
        (gzip.compress(b" " * (2 << 20)), "larger than 1 MiB"),
        (json.dumps({"pg_config": {"0": {"ranks": "[0, 99999999999]"}}}).encode(), "not ranks below"),
        (changed(collective_seq_id="7"), "damaged"),
        (changed(frames=[{"name": "f", "filename": "a.py", "line": "7"}]), "wrong type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_the_rest_are_judged(tmp_path, monkeypatch, content, problem):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(readers, "MAX_CPU_SECONDS", 0.5)
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 1 << 20)
    path = write(tmp_path, job(late)) / "nccl_trace_rank_3"
    path.write_bytes(content)
    os.utime(path, (START + TIMEOUT,) * 2)
    examination = examine(tmp_path)
    assert examination.notes[0].startswith("nccl_trace_rank_3 ") and problem in examination.notes[0]
    assert (examination.diagnosis.findings[0].ranks, examination.diagnosis.unseen_ranks) == ([2], [3])
    assert not (tmp_path / "called").exists()


def test_without_proc_the_readers_keep_their_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(readers.procfs, "read", lambda pid, name: "")
    monkeypatch.setattr(readers, "_read", lambda *_: msgpack.encode(str(resource.getrlimit(resource.RLIMIT_AS))))
    assert list(readers.read_all([tmp_path], {})) == [(tmp_path, str(resource.getrlimit(resource.RLIMIT_AS)))]


def test_folders_without_a_usable_dump(tmp_path):
    with pytest.raises(RecordingError, match="no flight-recorder dump"):
        examine(tmp_path)
    (tmp_path / "dump.pkl").write_bytes(changed())
    with pytest.raises(RecordingError, match="holds no rank"):
        examine(tmp_path)
    (tmp_path / "nccl_trace_rank_0").touch()
    with pytest.raises(RecordingError, match="nccl_trace_rank_0 is empty"):
        examine(tmp_path)
    assert examine(write(tmp_path, job(steps=0))).diagnosis.status == "unknown"
    assert "TORCH_FR_BUFFER_SIZE" in notes(tmp_path)
