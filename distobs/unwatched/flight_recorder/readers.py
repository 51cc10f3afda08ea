"""Reads dumps in child processes with limited memory and time.

A pickle of plain data can still ask for gigabytes with five bytes, or nest until the C stack overflows.
Checking each opcode first would take longer than all the rest, so such a file costs only its reader.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec

from distobs.host import procfs
from distobs.unwatched.flight_recorder.condensing import CondensedDump, Focus, condense
from distobs.unwatched.flight_recorder.decoding import UnreadableDump, load

MAX_READERS = 8
MAX_MEMORY_BYTES = 2 << 30
MAX_CPU_SECONDS = 30.0
_decode = msgspec.msgpack.Decoder(CondensedDump | str).decode


def read_all(paths: list[Path], focus: Focus) -> Iterator[tuple[Path, CondensedDump | str]]:
    """Each file's dump, or what is wrong with the file."""
    left = list(enumerate(paths))[::-1]
    processes: dict[Connection, BaseProcess] = {}
    reading: dict[Connection, Path] = {}

    def hand_out(connection: Connection) -> None:
        number, reading[connection] = left.pop()
        connection.send(number)

    try:
        while left or reading:
            while left and len(reading) < min(MAX_READERS, os.cpu_count() or 1):
                ours, theirs = multiprocessing.Pipe()
                arguments = (theirs, [ours, *processes], paths, focus)
                process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
                process.start()
                theirs.close()
                processes[ours] = process
                hand_out(ours)
            ready = wait(list(reading))
            for connection in [each for each in reading if each in ready]:
                path = reading.pop(connection)
                try:
                    reply = connection.recv_bytes()
                except (EOFError, OSError):
                    _end(connection, processes.pop(connection))
                    yield path, "is nested too deeply, or takes too long to read"
                    continue
                if left:
                    hand_out(connection)
                try:
                    yield path, _decode(reply)
                except msgspec.DecodeError as error:
                    yield path, f"has a field of the wrong type ({error})"
    finally:
        for connection, reader in processes.items():
            _end(connection, reader)


def _end(connection: Connection, process: BaseProcess) -> None:
    process.kill()
    process.join()
    connection.close()


def _serve(connection: Connection, inherited: list[Connection], paths: list[Path], focus: Focus) -> None:
    for other in inherited:  # so that this process ends if its parent does
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    faulthandler.disable()
    gc.disable()  # it would take longer than the unpickling
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if used_kib := procfs.status_number(os.getpid(), "VmSize"):  # without /proc, any limit may be below what is used
        limit = used_kib * 1024 + MAX_MEMORY_BYTES
        with contextlib.suppress(OSError, ValueError):  # a lower limit is in force already
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with contextlib.suppress(EOFError, OSError):
        while True:
            path = paths[connection.recv()]
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            connection.send_bytes(_read(path, focus))
            gc.collect(0)


def _read(path: Path, focus: Focus) -> bytes:
    try:
        return msgspec.msgpack.encode(condense(*load(path), focus))
    except UnreadableDump as error:
        problem = str(error)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except MemoryError:
        problem = f"needs more than {MAX_MEMORY_BYTES >> 30} GiB of memory"
    except RecursionError:
        problem = "is nested too deeply"
    except Exception as error:
        problem = f"is damaged, or not a flight-recorder dump ({type(error).__name__}: {str(error)[:80]})"
    return msgspec.msgpack.encode(problem.encode(errors="replace").decode())
