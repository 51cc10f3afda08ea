"""Records cases for the tests that start no job: record.py CASE.py ...

A fault becomes a bundle in tests/bundles, with only its manifest and snapshot. A healthy case becomes a file in
tests/healthy_runs, with every snapshot that the watch loop judged. This machine's paths and name are replaced.
"""

import asyncio
import json
import lzma
import re
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import msgspec
from score import CASE_DEADLINE_S, Case, Job

from distobs import config
from distobs.service.base import TICK_SECONDS
from distobs.service.standalone import Standalone

BUNDLES = Path(__file__).resolve().parent.parent / "bundles"
HEALTHY_RUNS = BUNDLES.with_name("healthy_runs")


def scrub(text, folder):
    text = text.replace(str(folder), "/src").replace(f'"host":"{socket.gethostname()}"', '"host":"node-0"')
    text = re.sub(r'/[^"\s]*/(lib/python3\.\d+)/', r"/usr/\1/", text)
    return re.sub(r'/[^"\s]*/(distobs/(probe|_boot))/', r"/usr/lib/python3/site-packages/\1/", text)


def record_fault(case):
    with Job(case.anonymous, case.world, **case.settings) as job:
        deadline = time.time() + 90
        while not ((findings := job.diagnosis()["findings"]) and (result := case.judge(findings, 0)) and result.cause):
            assert time.time() < deadline, f"{case.name}: {findings}"
            time.sleep(0.25)
        if findings[0]["severity"] != "critical":
            subprocess.run(["distobs", "doctor", "--save", f"127.0.0.1:{job.port}"], capture_output=True)
        while not (paths := list(job.folder.glob("out/*/incident-*.zip"))):
            assert time.time() < deadline, f"{case.name}: no bundle"
            time.sleep(0.25)
        newest = max(paths)
        with (
            zipfile.ZipFile(newest) as saved,
            zipfile.ZipFile(BUNDLES / f"{case.name}.zip", "w", zipfile.ZIP_DEFLATED) as kept,
        ):
            for name in ("manifest.json", "snapshot.json"):
                kept.writestr(name, scrub(saved.read(name).decode(), job.folder))
            # The case's file may be reformatted later, so the lines that were marked are kept with the evidence.
            kept.writestr("expected.json", json.dumps({"expect": case.expect, "lines": sorted(case.lines)}))
    print(case.name, findings[0]["summary"], flush=True)


class RecordingAggregator(Standalone):
    """`distobs serve`, keeping what its watch loop judges."""

    def begin_job(self, *arguments):
        super().begin_job(*arguments)
        self.rounds = []
        began, judge = time.monotonic(), self.watch._judge

        async def judge_and_keep(snapshot, over):
            await judge(snapshot, over)
            self.rounds.append(msgspec.json.encode({"at": time.monotonic() - began, "snapshot": snapshot}))

        self.watch._judge = judge_and_keep


def compact(encoded_round):
    """Without what no rule reads or the replay works out itself, and with six significant digits of each time."""
    kept = json.loads(encoded_round)
    snapshot = kept["snapshot"]
    snapshot.pop("proven", None)
    for detail in snapshot.get("details", {}).values():
        detail.pop("events", None)
    marks = {rank: state.pop("marks", []) for rank, state in snapshot.get("ranks", {}).items()}
    kept = json.loads(json.dumps(kept), parse_float=lambda text: float(f"{float(text):.6g}"))
    for rank, exact in marks.items():  # fingerprints are compared more finely than that
        kept["snapshot"]["ranks"][rank]["marks"] = exact
    return json.dumps(kept, separators=(",", ":"))


async def record_healthy(case, state_dir):
    # The whole run is wanted, whatever today's rules make of it.
    variables = {name: value for name, value in case.settings.items() if name != "DISTOBS_ABORT_AFTER"}
    shared = {"DISTOBS_BIND": "127.0.0.1", "DISTOBS_TOKEN": "recording-a-healthy-run", "DISTOBS_RUN_ID": "recorded"}
    aggregator = RecordingAggregator(config.load(variables | shared | {"DISTOBS_DIR": state_dir}))
    await aggregator.server.start(None)
    address = f"127.0.0.1:{await aggregator.server.listen(0)}"
    with Job(case.anonymous, case.world, DISTOBS_AGGREGATOR=address, **variables, **shared) as job:
        deadline = time.time() + CASE_DEADLINE_S
        while job.process.poll() is None and time.time() < deadline:
            await aggregator.look()
            await asyncio.sleep(TICK_SECONDS)
        assert job.process.poll() == 0, (job.folder / "log").read_text()
        await aggregator.watch.look(final=True)
        text = scrub("\n".join(map(compact, aggregator.rounds)), job.folder)
    await aggregator.server.stop()
    path = HEALTHY_RUNS / f"{case.name}.jsonl.xz"
    path.write_bytes(lzma.compress(text.encode()))
    print(case.name, f"{len(aggregator.rounds)} snapshots, {path.stat().st_size} bytes", flush=True)


if __name__ == "__main__":
    for case in map(Case, map(Path, sys.argv[1:])):
        if case.healthy:
            with tempfile.TemporaryDirectory() as folder:
                asyncio.run(record_healthy(case, folder))
        else:
            record_fault(case)
