"""`distobs diff` beside loading both runs, and on 50,000 files beside 5,000."""

import contextlib
import io
import os
import tempfile
import time
from pathlib import Path

from harness import report


def write_runs(folder, files, elements):
    """Two runs, `files` in all. No pair is identical, which would be the quick case."""
    import torch

    values = torch.randn(elements, generator=torch.Generator().manual_seed(0))
    for run, value in (("a", values), ("b", values * (1 + 1e-6))):
        (folder / run).mkdir(parents=True)
        for number in range(files // 2):
            fields = {"step": number // 100, "rank": 0, "dump_index": number + 1, "name": "hidden"}
            fields |= {"recompute_status": "disabled", "layer_id": number % 100}
            name = "___".join(f"{key}={field}" for key, field in fields.items())
            meta = fields | {"world_rank": 0, "world_size": 1}
            torch.save({"value": value, "meta": meta}, folder / run / f"{name}.pt")


def load(folder):
    import torch

    for run in "ab":
        for entry in os.scandir(folder / run):
            torch.load(entry.path, weights_only=True)


def compare(folder):
    from distobs.cli.commands.diff import diff

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        diff.main([str(folder / "a"), str(folder / "b")])
    assert output.getvalue().startswith("The runs agree"), output.getvalue()


def seconds(action, folder):
    began = time.perf_counter()
    action(folder)
    return time.perf_counter() - began


def diffing():
    def measure(files, elements, rounds):
        with tempfile.TemporaryDirectory() as folder:
            write_runs(Path(folder), files, elements)
            times = [[seconds(action, Path(folder)) for action in (compare, load)] for _ in range(rounds)]
        return map(min, zip(*times, strict=True))

    for title, files, elements in (("1 MB", 400, 1 << 18), ("4 MB", 200, 1 << 20), ("64 MB", 8, 1 << 24)):
        yield report(f"diff, {files} files of {title} / loading them", *measure(files, elements, 5), "s", 2)
    few, loading = measure(5_000, 1024, 3)
    yield report("diff, 5,000 files of 4 KB / loading them", few, loading, "s", 2)
    many, loading = measure(50_000, 1024, 1)
    yield report("diff, 50,000 files of 4 KB / loading them", many, loading, "s", 2)
    yield report("diff per file, at 50,000 / at 5,000", many / 50_000 * 1e6, few / 5_000 * 1e6, "us", 1.25)
