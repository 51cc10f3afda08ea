"""Reading why torch's watchdog aborted a rank, and its last lines, from the file that is its stderr."""

import asyncio
import contextlib
import os
import subprocess
import threading

import pytest

from distobs.agent.rank import stderr_file
from distobs.agent.rank.stderr_file import StderrFile
from support.jobs import until

LINE = (
    "[rank%d]:[E101 06:52:27.123456789 ProcessGroupNCCL.cpp:2068] [PG ID 2 PG GUID 5(mesh_tp) Rank 0] "
    "Process group watchdog thread terminated with exception: %s\n"
)
NCCL = "NCCL error: unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 700"


@pytest.mark.parametrize(
    ("written", "found"),
    [
        (LINE % (1, "CUDA error: misaligned address\nSearch for it."), ["CUDA error: misaligned address"]),
        (LINE % (1, NCCL), ["NCCL error: unhandled cuda error Cuda failure 700"]),
        (" 31%|###   | 31/100\xff" + LINE % (1, "CUDA error: x"), ["CUDA error: x"]),
        (LINE % (11, "CUDA error: another rank's") + "[rank1]: step 5\n", []),
        ("", []),
    ],
)
def test_only_this_ranks_reason_of_this_attempt_is_taken(tmp_path, written, found):
    path = tmp_path / "job.log"
    path.write_text(LINE % (1, "CUDA error: of an earlier attempt"))
    with path.open("ab", buffering=0) as log, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stderr=log) as rank:
        file = StderrFile(rank.pid)
        until(lambda: file._start is not None)
        log.write(written.encode("latin-1"))
    reasons = []
    file._read(file._start, 1, reasons.append)
    assert reasons == found


def tails_of(streams, write=lambda: None, has_ended=False, timeout=60):
    """Of one process for each stream, as ranks from 0 on."""
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stderr=each)) for each in streams]
        files = [StderrFile(rank.pid) for rank in ranks]
        write()
        if has_ended:
            stack.close()
        places = {rank: file.place(is_alive=not has_ended) for rank, file in enumerate(files)}
        return asyncio.run(stderr_file.tails(places, ["known-secret"], timeout))


@pytest.mark.parametrize("has_ended", [False, True])
def test_the_last_lines_of_a_shared_file_are_read_once_and_masked(tmp_path, has_ended):
    path = tmp_path / "job.log"
    lines = "".join(f"step {step}\n" for step in range(50_000))
    path.write_text(f"{lines} 1%\r 2%\r\n\x1b[31mpassword=hunter22\x1b[0m \x07 known-secret\n")
    with path.open("ab") as log:
        (tail,) = tails_of([log, log], has_ended=has_ended)
    assert (tail.ranks, tail.path) == ([0, 1], str(path))
    assert tail.text.split("\n")[-3:] == ["step 49999", " 2%", "password=*** \\x07 ***"]
    assert tail.text.count("\n") == stderr_file.MAX_LINES - 1


def test_one_endless_line_is_cut_and_a_deleted_file_is_still_read(tmp_path):
    path = tmp_path / "job.log"
    path.write_text("word " * 100_000 + "end")
    with path.open("ab") as log:
        (tail,) = tails_of([log], write=path.unlink)
    assert (len(tail.text), tail.text[-8:]) == (stderr_file.MAX_LAST_CHARACTERS, "word end")


def test_nothing_is_taken_from_a_pipe_or_a_device(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with open(tmp_path / "fifo", "r+b", buffering=0) as fifo:
        fifo.write(b"the job's own\n")
        assert tails_of([fifo, subprocess.PIPE, subprocess.DEVNULL]) == []
        assert fifo.read(100) == b"the job's own\n"


def test_a_file_that_hangs_costs_only_its_own_lines(tmp_path, monkeypatch):
    released = threading.Event()
    read = stderr_file._last_lines
    monkeypatch.setattr(
        stderr_file, "_last_lines", lambda place, known: released.wait() if "hung" in place.path else read(place, known)
    )
    (tmp_path / "fine").write_text("step 1\n")
    with (tmp_path / "hung").open("ab") as hung, (tmp_path / "fine").open("ab") as fine:
        texts = [tail.text for tail in tails_of([hung, fine], timeout=2)]
    released.set()
    assert texts == ["[its file system did not answer in time]", "step 1"]
