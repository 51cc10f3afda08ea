"""One rank's part of a run's folder: whole files or none, the index, the quota. Used by the writer's thread."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import torch

from distobs.dumper import naming
from distobs.dumper.failures import Counts
from distobs.dumper.settings import Setup
from distobs.dumper.storage.writer import writer
from distobs.host import procfs
from distobs.host.launchers import RankPosition
from distobs.model import dump_format
from distobs.model.dump_format import FORMAT, VERSION, IndexHeader, IndexLine
from distobs.model.text import size
from distobs.probe.log import warn

# Left free for the job's own files: this much, or a hundredth of a smaller disk.
KEEP_FREE_BYTES = 1 << 30
_PIECE_BYTES = 16 << 20
_OURS = re.compile(
    r"(?:step|forward_pass_id)=-?\d+___rank=(\d+)___dump_index=\d+___.*\.pt"
    r"|distobs-index-rank(\d+)-\d+\.jsonl|\.distobs-rank(\d+)-\d+\.partial"
)
_used: Counter[Path] = Counter()  # by this process, whichever dumper wrote it


class OverQuota(OSError):
    """`max_disk` would be passed."""


class _Allowance(NamedTuple):
    bytes: float
    refusal: OSError  # for a write of more


class Folder:
    """Owns the run's name, and the reason why writing has stopped. Any thread may read those."""

    def __init__(self, setup: Setup, position: RankPosition) -> None:
        config = setup.config
        self.position = position
        self.quota = config.max_disk
        self.stopped: str | None = None
        self._older = setup.older
        self._root = Path(os.path.abspath(os.path.expanduser(config.dir)))
        self._name = config.partial_name or config.exp_name
        self._stamp = None if self._name else naming.process.stamp(config.collective_timeout)
        self._path: Path | None = None

    def name(self, patience: float = 1e6) -> str | None:
        if self._name is None and self._stamp:
            self._name = self._stamp.name(self._older, patience)
        return self._name

    @property
    def path(self) -> Path:
        """Waits for the name."""
        prefix = "sglang_dump_" if self._older else ""
        self._path = self._path or self._root / f"{prefix}{self.name()}"
        return self._path

    def save(self, name: str, content: object) -> int:
        self._prepare()
        partial = self.path / f".distobs-rank{self.position.rank}-{os.getpid()}.partial"
        try:
            with open(partial, "wb") as file:
                sink = _Sink(file, self._allowance())
                torch.save(content, cast(IO[bytes], sink))
                if sink.error:
                    raise sink.error
            os.replace(partial, self.path / name)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
        _used[self.path] += sink.bytes
        return sink.bytes

    def note(self, entry: IndexLine) -> int:
        """Appends to the index. It is opened each time, so a fork or a deleted folder leaves nothing stale."""
        self._prepare()
        rank = self.position.rank
        line = _line(entry | {"layout": "older"} if self._older else entry)
        allowance = self._allowance()
        with open(self.path / dump_format.index_name(rank, os.getpid()), "ab+") as index:
            end = index.tell()
            if not end:
                header = IndexHeader(format=FORMAT, version=VERSION, rank=rank, world_size=self.position.world_size)
                line = _line(header) + line
            elif os.pread(index.fileno(), 1, end - 1) != b"\n":
                line = b"\n" + line
            if len(line) > allowance.bytes and not entry["file"]:  # a file that is in place gets its line
                if not end:
                    os.unlink(index.name)
                raise allowance.refusal
            index.write(line)
        _used[self.path] += len(line)
        return len(line)

    def _prepare(self) -> None:
        if not self.path.is_dir():
            self.path.mkdir(parents=True, exist_ok=True)
            _used[self.path] = 0
        elif self.path not in _used:
            _used[self.path] = 0
            earlier = any(self.path.glob(dump_format.INDEX_PATTERN.replace("*", f"{self.position.rank}-*")))
            if earlier and not torch.utils.data.get_worker_info():
                advice = "Set cleanup_previous, or choose another name"
                warn(f"dumper {self.path}", f"{self.path} holds an earlier run, which this one mixes with. {advice}.")

    def _allowance(self) -> _Allowance:
        disk = os.statvfs(self.path)
        keep_free = min(KEEP_FREE_BYTES, disk.f_blocks * disk.f_frsize // 100)
        on_disk = disk.f_bavail * disk.f_frsize - keep_free
        in_quota = self.quota - _used[self.path]
        if in_quota < on_disk or not disk.f_blocks * disk.f_frsize:  # some mounts tell no size
            return _Allowance(in_quota, OverQuota())
        return _Allowance(on_disk, OSError(errno.ENOSPC, ""))

    def stop(self, error: OSError, counts: Counts) -> None:
        if isinstance(error, OverQuota):
            reason = "quota"
            self.stopped = f"the quota of {size(self.quota)} (max_disk) is used up"
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason = "disk_full"
            self.stopped = "the disk is full"
        else:
            reason = "write"
            self.stopped = f"it cannot be written ({error.strerror or error})"
        counts.fail(reason, f"dumping to {self.path} has stopped: {self.stopped}", f"{self.path} {self.quota}")

    def clean(self) -> None:
        """Deletes earlier dumps from this folder alone. There is no barrier, so a peer's new files must be spared."""
        if not self.path.is_dir():
            return
        began = self._job_began()
        for entry in list(os.scandir(self.path)):
            if found := _OURS.fullmatch(entry.name):
                owner = int(found[found.lastindex or 0])
                of_a_peer = owner != self.position.rank and owner < self.position.world_size
                with contextlib.suppress(FileNotFoundError):
                    if not of_a_peer or entry.stat().st_mtime < began:
                        os.unlink(entry.path)
        _used[self.path] = 0

    def _job_began(self) -> float:
        """By the file system's clock. No rank of a process group dumps before all of its processes exist."""
        stat = procfs.stat(os.getpid())
        if not naming.process.has_group or stat is None:
            return -math.inf
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - procfs.seconds(stat.start_ticks)
        with tempfile.TemporaryFile(dir=self.path) as probe:
            return os.fstat(probe.fileno()).st_mtime - age


class _Sink:
    """Counts what `torch.save` writes. It keeps a failure for later, since torch would hide the cause."""

    def __init__(self, file: IO[bytes], allowance: _Allowance) -> None:
        self.bytes = 0
        self.error: OSError | None = None
        self._file = file
        self._allowance = allowance

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self.bytes += view.nbytes
        if self.error or self.bytes > self._allowance.bytes:
            self.error = self.error or self._allowance.refusal
            return view.nbytes
        try:
            for start in range(0, view.nbytes, _PIECE_BYTES):
                self._file.write(view[start : start + _PIECE_BYTES])
                writer.progress += 1
        except OSError as error:
            self.error = error.with_traceback(None)
        return view.nbytes

    def flush(self) -> None:
        """Closing the file does."""


def _line(entry: Mapping[str, object]) -> bytes:
    try:
        return json.dumps(entry, separators=(",", ":"), allow_nan=False).encode() + b"\n"
    except ValueError:  # a tag that is NaN or infinite
        return _line(json.loads(json.dumps(entry), parse_constant=lambda text: str(float(text))))
