"""Targets whose input reaches the rules: bundles, agents' messages and flight-recorder dumps."""

import json
import pickle
import zipfile
from pathlib import Path
from unittest import mock

import msgspec

from distobs import config
from distobs.aggregator.cluster.links import RemoteLink
from distobs.aggregator.cluster.roster import NodeRefusedError
from distobs.aggregator.incidents import bundle
from distobs.aggregator.job import Job
from distobs.aggregator.metrics import federation
from distobs.aggregator.overview import live_overview
from distobs.diagnosis import diagnose
from distobs.diagnosis.triage.suspicion import suspicion
from distobs.protocol import deltas
from distobs.protocol.wire import Delta, Digest, Upward
from distobs.unwatched import flight_recorder
from distobs.unwatched.flight_recorder import loading, readers
from distobs.web.views.incident_page import incident_page
from fuzz import trees
from support.recorders import Recorder, as_json, as_torch_pickle

BUNDLES = sorted((Path(__file__).parent.parent / "bundles").glob("*.zip"))
MANIFEST = json.dumps({"format": bundle.FORMAT, "version": bundle.VERSION})


def _show(diagnosis, snapshot):
    assert all(line.isprintable() or "\t" in line for f in diagnosis.findings for line in f.lines() if line.isascii())
    assert "<script>fuzz" not in incident_page(diagnosis, snapshot, "")


def _short_snapshot(path):
    """Without the long past, which only slows each run."""
    snapshot = bundle.read(path).snapshot
    for detail in snapshot.details.values():
        detail.ops, detail.events = detail.ops[-24:], detail.events[-3:]
        if detail.stacks:
            detail.stacks.threads = detail.stacks.threads[:2]
    return snapshot


def bundle_seeds():
    return [*(trees.encode(_short_snapshot(path)) for path in BUNDLES), *(path.read_bytes() for path in BUNDLES[::8])]


def bundles(data, folder):
    """A snapshot to put into a bundle, or else the bundle's own bytes."""
    path, snapshot = folder / "incident.zip", trees.decode(data)
    if isinstance(snapshot, dict):
        try:
            content = msgspec.json.encode(snapshot)
        except TypeError:
            return
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("manifest.json", MANIFEST)
            archive.writestr("snapshot.json", content)
    else:
        path.write_bytes(data)
    try:
        saved = bundle.merge([bundle.read(path)])
    except bundle.BundleError:
        return
    _show(diagnose(saved.snapshot), saved.snapshot)


def message_seeds():
    """Each recorded job as two nodes, and for every other job a delta."""
    for number, snapshot in enumerate(map(_short_snapshot, BUNDLES)):
        digests = [Digest(node, node, 26000, "epoch", snapshot.world_size, []) for node in "ab"]
        for rank, state in snapshot.ranks.items():
            digests[rank % 2].ranks.append(state)
            if rank in snapshot.details:
                digests[rank % 2].details[rank] = snapshot.details[rank]
        positions = [deltas._position_of(state) for state in digests[1].ranks]
        yield trees.encode([*digests, Delta(0.0, msgspec.Raw(trees.encode(positions)))][: 2 + number % 2])


def messages(data, folder):
    """A list of what agents send. What the roster accepts must not stop the rules, the metrics or the overview."""
    job, sent = Job(config.load({}), "fuzz", 0), trees.decode(data)
    link, node = RemoteLink(None, "127.0.0.1"), ""
    for frame in map(trees.encode, sent[:8]) if isinstance(sent, list) else [data]:
        try:
            message = msgspec.msgpack.decode(frame, type=Upward)
            if isinstance(message, Digest):
                link, node = RemoteLink(None, "127.0.0.1"), message.node
                job.roster.accept(message, link)
            elif isinstance(message, Delta):
                job.roster.accept_delta(node, message, link)
        except (msgspec.DecodeError, NodeRefusedError):
            continue
    snapshot = job.snapshot()
    job.progress.note(snapshot, 0.0)
    suspicion(snapshot)
    diagnose(snapshot)
    for member in job.roster.members:
        snapshot.details |= {rank: detail for rank, detail in member.evidence.items() if rank in snapshot.ranks}
    job.verdict = diagnose(snapshot)
    job.episodes.note(job.verdict.findings)
    live_overview(job, snapshot)
    federation._job_series(job, []).render(False)


def recording_seeds():
    for version in ("2.10", "2.4", "1.5", "1.0"):
        for odd in ("all_reduce", "broadcast", None):
            recorders = [Recorder(rank, {"0": range(3), "1": (0, 2)}, version) for rank in range(3)]
            for each in recorders:
                each.collective()
                if each.rank != 1:
                    each.collective("all_gather_into_tensor", group="1")
                    each.batch(("send", 2 - each.rank), ("recv", 2 - each.rank))
                each.state = "scheduled"
                if each.rank or odd:
                    each.collective("all_reduce" if each.rank else odd)
                else:
                    each.transfer("recv", 1)
                for entry in each.entries:
                    entry["frames"] = entry["frames"][:3]
            yield trees.encode([each.dump() for each in recorders])
    yield as_torch_pickle(_recent().dump())
    yield as_json(_recent().dump())


def _recent():
    recorder = Recorder(0, {"0": range(2)})
    recorder.collective()
    recorder.transfer("send", 1)
    return recorder


def _read_here(paths, focus):
    """In this process, where the fuzzer sees the coverage."""
    for path in paths:
        try:
            yield path, readers._decode(readers._read(path, focus))
        except msgspec.DecodeError as error:
            yield path, str(error)


def flight_recorders(data, folder):
    """A list of the ranks' dumps, or else one file's bytes."""
    for path in folder.iterdir():
        path.unlink()
    dumps = trees.decode(data)
    is_job = isinstance(dumps, list)
    for rank, content in enumerate([pickle.dumps(dump, 2) for dump in dumps[:8]] if is_job else [data]):
        (folder / f"trace_rank_{rank}").write_bytes(content)
    # Arbitrary pickles need the limits of the real readers.
    with mock.patch.object(loading, "read_all", _read_here if is_job else readers.read_all):
        try:
            found = flight_recorder.examine(folder)
        except flight_recorder.RecordingError:
            return
    _show(found.diagnosis, found.snapshot)
