"""What people give `distobs doctor` as a log, and what they get back besides the verdict."""

import gzip
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from distobs.cli import subjects
from distobs.unwatched import logs
from distobs.unwatched.logs import clues, scanning
from support.logs import GLOO_TIMEOUT, doctor, doctor_on, each, run, steps, timeout, torchrun, traceback, victim
from support.logs.cases import KEY, died, stuck

FAILURE = steps() + traceback(1, KEY) + victim(0) + torchrun({0: 1, 1: 1})
BUNDLE = Path(__file__).parents[2] / "bundles" / "uneven_inputs.zip"
COMMAND = [sys.executable, "-m", "distobs", "doctor", "--json"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.mark.parametrize("arguments", [["-"], [], ["/dev/stdin"]])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_log_is_read_from_a_pipe(arguments, pack):
    result = subprocess.run([*COMMAND, *arguments], input=pack(FAILURE.encode()), capture_output=True)
    assert (result.returncode, json.loads(result.stdout)["findings"][0]["ranks"]) == (1, [1])


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_pipe_that_brings_nothing_is_no_log(is_closed, monkeypatch):
    monkeypatch.setattr(subjects, "PIPE_SECONDS", 0)
    monkeypatch.setattr(subjects, "PIPE_SECONDS_BESIDE_A_JOB", 0)
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w") as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        if is_closed:
            writer.close()
        assert not subjects._is_given_a_log()


def test_torch_is_not_imported(tmp_path):
    script = (
        "import sys; from distobs.unwatched import logs; logs.examine(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, write(tmp_path, {"a.log": FAILURE})], check=True)


@pytest.mark.parametrize(
    "name", ["rank_%d.log", "rank%d/stderr", "worker-%d.err", "run_1a2b3c4d/attempt_0/%d/stderr.log"]
)
def test_an_empty_file_shows_the_rank_that_is_silent(name, tmp_path):
    files = {name % rank: victim(rank, GLOO_TIMEOUT) for rank in range(3)} | {name % 3: ""}
    assert doctor(write(tmp_path, files)).brief == stuck(3)


@pytest.mark.parametrize("name", ["rank_%d.log", "run_1a2b3c4d/attempt_0/%d/stderr.log"])
def test_a_files_name_gives_the_rank_of_a_traceback_without_a_prefix(name, tmp_path):
    verdict = doctor(write(tmp_path, {name % 0: victim(None), name % 1: traceback(None, KEY)}))
    assert (verdict.brief, verdict.finding["waiting_ranks"]) == (died("exception", 1), [0])


def test_a_file_named_for_a_node_is_not_taken_for_one_ranks(tmp_path):
    second = victim(4) + traceback(None, KEY) + torchrun({6: 1}, first=4, host="node-b")
    write(tmp_path, {"rank0.log": each(timeout, range(4)), "rank1.log.gz": gzip.compress(second.encode())})
    for targets in ([tmp_path], sorted(tmp_path.iterdir())):
        verdict = doctor(*targets)
        assert (verdict.brief, verdict.finding["hosts"]) == (died("exception", 6), ["node-b"])


def test_the_error_file_of_record_is_enough(tmp_path):
    recorded = json.dumps({"message": {"message": KEY, "extraInfo": {"py_callstack": traceback(None, KEY)}}})
    verdict = doctor(write(tmp_path, {"none_1a2b3c4d/attempt_0/2/error.json": recorded}))
    assert (verdict.brief, "only local ranks" in verdict.notes) == (died("exception", 2), True)


@pytest.mark.parametrize(
    ("old", "new"),
    [("slurm-99.out", "slurm-100.out"), ("a_1a2b3c4d/attempt_9/0/stderr.log", "a_1a2b3c4d/attempt_10/1/stderr.log")],
)
def test_of_a_folder_the_newest_job_counts(old, new, tmp_path):
    verdict = doctor(write(tmp_path, {old: traceback(0, "OSError: old"), new: traceback(1, KEY)}))
    assert (verdict.brief, old in verdict.notes) == (died("exception", 1), True)


def test_of_errors_in_two_files_the_earlier_one_leads(tmp_path):
    stamped = {
        name: "".join(f"2026-12-03T10:51:{second}Z {line}\n" for line in traceback(rank, error).splitlines())
        for name, second, rank, error in (("a.log", 30, 0, "OSError: late"), ("b.log", 20, 5, KEY))
    }
    assert doctor(write(tmp_path, stamped)).brief == died("exception", 5)
    unstamped = write(tmp_path, {"a.log": traceback(0, "OSError: late"), "b.log": traceback(5, KEY)})
    assert "do not show which came first" in " ".join(doctor(unstamped).finding["evidence"])


def test_a_caught_error_is_no_failure_if_another_file_shows_the_end(tmp_path):
    write(tmp_path, {"job.err": traceback(None, KEY, caught=True)})
    assert doctor(tmp_path).exit_code == 1
    assert doctor(write(tmp_path, {"job.out": steps() + "Training finished\n"})).brief == ("healthy", "finished")


def test_a_bundle_in_a_folder_still_comes_before_its_logs(tmp_path):
    write(tmp_path, {"job.log": FAILURE, "run/incident-001.zip": BUNDLE.read_bytes()})
    assert doctor(tmp_path).document == doctor(BUNDLE).document


def test_a_gzip_file_that_is_cut_short_is_read_as_far_as_it_goes(tmp_path):
    packed = gzip.compress((FAILURE + "".join(f"{n * 7919 % 10007}\n" for n in range(9000))).encode())
    verdict = doctor_on(tmp_path, packed[:-2000], "job.log.gz")
    assert (verdict.brief, "could not be read to its end" in verdict.notes) == (died("exception", 1), True)
    assert doctor_on(tmp_path, gzip.compress(steps(1, 9000).encode())[:-2000]).exit_code == 2


@pytest.mark.parametrize(
    ("files", "targets", "message"),
    [
        ({"a.log": ""}, ["a.log"], "a.log is empty"),
        ({"a.log": "\0\0\n \n"}, ["a.log"], "a.log is empty"),
        ({"a.log": steps()}, ["a.log", "b.log"], "b.log does not exist"),
        ({"a.pt": bytes(range(256))}, ["a.pt"], "not an incident bundle"),
        ({"a.pt": bytes(range(256)), "b.pt": bytes(range(256))}, ["a.pt", "b.pt"], "no text log"),
        ({"a.json": '{"status": "critical"}'}, ["a.json"], "not an incident bundle"),
        ({"a/notes.txt": "hello", "a/train.py": FAILURE}, ["a"], "no job's log"),
    ],
)
def test_what_is_no_log_gets_no_verdict(files, targets, message, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, files))
    result = run(*targets)
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_secrets_are_masked_and_escapes_stay_text(tmp_path):
    secret = "hf_" + "a1B2" * 9
    message = f"OSError: <script>\x07\x1b]0;title\x07\x1bc\x9b2J {'x' * 240} {secret} password=hunter22"
    frame = ("/src/\u202edata.py", 7, "load", f'login(token="{secret}")')
    path = write(tmp_path, {"a.log": traceback(1, message, inside=[frame])}) / "a.log"
    outputs = [run(path, "--html", tmp_path / "a.html").output, json.dumps(doctor(path).document, ensure_ascii=False)]
    for output in (*outputs, (tmp_path / "a.html").read_text()):
        assert "OSError" in output and "data.py" in output
        assert not [
            each for each in ("hf_a1", "hunter22", "\x1b", "\x07", "\x9b", "\u202e", "\\u0007") if each in output
        ]
    assert "<script>" not in (tmp_path / "a.html").read_text()


def test_the_terminal_shows_the_host_and_a_line_of_no_known_rank(tmp_path):
    text = "".join(f"[pod/train-1/main] {line}\n" for line in traceback(None, KEY).splitlines())
    output = run(write(tmp_path, {"a.log": text}) / "a.log").output
    assert "CRITICAL  A process on train-1 raised KeyError: 'labels'." in output
    assert "Host: train-1" in output and "rank ?  /src/train.py:58  step(batch)" in output


@pytest.mark.parametrize("filler", ["\n", "\r", ""])
def test_a_failure_is_found_wherever_the_chunks_are_cut(filler, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "SMALL_BYTES", 0)
    monkeypatch.setattr(logs, "EDGE_BYTES", 0)
    padding = ("x" * 99 + filler) * 6000
    for cut in range(-300, 60, 37):
        text = padding[: 4096 + scanning.CHUNK_BYTES + cut] + traceback(1, KEY) + padding
        verdict = doctor_on(tmp_path, text)
        assert (verdict.brief, verdict.finding["where"][0]["line"]) == (died("exception", 1), 58), cut


@pytest.mark.parametrize(
    ("noise", "count"),
    [
        (lambda n: "x" * 100_000, 300),
        (lambda n: f"retrying\n{traceback(None, f'OSError: {n}', n, caught=True)}{steps(n, 1)}", 6000),
        (lambda n: victim(n + 2), 6000),
    ],
    ids=["an endless line", "caught errors", "victims"],
)
def test_memory_does_not_grow_with_the_log(noise, count, tmp_path, monkeypatch):
    monkeypatch.setattr(clues, "MAX_CLUE_BYTES", 100_000)
    monkeypatch.setattr(clues, "MAX_SPEAKERS", 100)
    monkeypatch.setattr(logs, "SMALL_BYTES", 0)
    path = write(tmp_path, {"a.log": "".join(map(noise, range(count))) + traceback(1, KEY)}) / "a.log"
    tracemalloc.start()
    try:
        (finding,) = logs.examine([str(path)]).diagnosis.findings
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (finding.ranks, peak < 5 << 20) == ([1], True), peak
