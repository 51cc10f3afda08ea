"""What fuzzing has found (see tests/fuzz), each kind in full. Needs no atheris."""

import contextlib
import math
import warnings
import zipfile

import msgspec
import pytest
from fuzz import evidence, rank_files, texts

from distobs.agent.rank.rank import Rank
from distobs.aggregator.cluster.links import RemoteLink
from distobs.aggregator.cluster.roster import NodeRefusedError, Roster
from distobs.aggregator.incidents import bundle
from distobs.config import SettingError
from distobs.dumper.filters import Filter
from distobs.model import dump_format
from distobs.model.findings import Diagnosis, Finding
from distobs.model.snapshot import Group, NonFinite, Op, RankDetail, RankState, Snapshot, Window
from distobs.probe.shm.recorder import Recorder
from distobs.protocol import deltas, layout, records, slots
from distobs.protocol.wire import Delta, Digest

CALL = {"op": "barrier", "channel": "0", "peer": None, "frames": [("a.py", 1, "f")], "via": "", "api": ""}
RECORDS = {
    records.CALL: CALL,
    records.CHANNEL: {
        "name": "0",
        "group": "0",
        "kind": "collective",
        "peer": None,
        "tag": 0,
        "cell": layout.FIXED_CELLS,
    },
    records.GROUP: {"name": "0", "members": [(0, 2, 1)], "label": "", "prior": 0, "frames": []},
    records.TENSOR: {"dtype": "float32", "shape": [2]},
    records.SPAN: {"name": "load"},
}


@pytest.fixture
def file(tmp_path):
    """The writer of a rank's file with one step in it, and the agent's view of that rank."""
    writer, path = Recorder(), tmp_path / "a.rank"
    writer.attach(path, rank_files.own_identity())
    numbers = {kind: writer.describe(kind, record) for kind, record in RECORDS.items()}
    first = writer.event(1.0, 2.0, layout.OP_EVENT, numbers[records.CALL], numbers[records.TENSOR], 0, 0, 0, 1)
    writer.event(1.0, 1.0, layout.STEP_EVENT, 0, 0, 1, 0, 0, first - 1)
    writer.cells[layout.STEPS], writer.cells[layout.STEP_MODE] = 1, layout.BY_OPTIMIZER
    rank = Rank(path)
    yield writer, rank
    rank.process.close()


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e308, 99.0, -99.0])
def test_no_value_in_any_cell_stops_the_agent(file, value):
    writer, rank = file
    for index in range(layout.FIXED_CELLS + 2):
        before, writer.cells[index] = writer.cells[index], value
        rank_files.read_everything(rank)
        writer.cells[index] = before


def test_a_whole_document_in_another_slot_is_not_taken_for_that_slots(file):
    writer, rank = file
    source, _ = layout.SLOTS["identity"]
    for name, (start, _) in layout.SLOTS.items():
        writer.memory[start : start + 1024] = writer.memory[source : source + 1024]
        assert (rank.file.unchecked_slot(name) is None) == (name != "identity")


@pytest.mark.parametrize("slot", slots.ALL, ids=lambda slot: slot.name)
def test_a_document_of_another_shape_is_passed_over(file, slot):
    writer, rank = file
    before = rank.file.slot(slot)
    writer.publish(slot, [{"step": "first"}])
    assert rank.file.slot(slot) is before
    rank_files.read_everything(rank)


@pytest.mark.parametrize(("step", "is_read"), [(0, True), (-1, False), (1 << 62, False)])
def test_a_number_in_a_slot_must_lie_within_its_bounds(file, step, is_read):
    writer, rank = file
    outcomes = [slots.ChangeOutcome("id", "applied", step, "")]
    writer.publish(slots.CONTROL, outcomes)
    assert rank.file.slot(slots.CONTROL) == (outcomes if is_read else None)


def test_a_loss_that_is_not_finite_is_no_damage(file):
    writer, rank = file
    writer.cells[layout.LOSS], writer.cells[layout.LOSS_SEEN] = math.nan, 1
    assert rank_files.read_everything(rank).ranks[0].loss == "nan"


def test_damaged_records_are_left_out_and_later_ones_are_read(file):
    writer, rank = file
    for kind, record in RECORDS.items():
        for field in record:
            writer.describe(kind, {name: value for name, value in record.items() if name != field})
            writer.describe(kind, record | {field: {}})
    for kind, changed in [
        (records.CHANNEL, {"cell": layout.CELL_COUNT}),
        (records.CHANNEL, {"tag": 1 << 70}),
        (records.GROUP, {"members": [[0]]}),
        (records.CALL, {"frames": [["a.py", 1]]}),
        (records.CALL, {"handling": {"type": "KeyError"}}),
    ]:
        writer.describe(kind, RECORDS[kind] | changed)
    for line in (b"null", b"[{},1,{}]", b"[" * 5000, b'["span",9,{"name":"\xed\xa0\x80"}]', b"?"):
        at = layout.TABLE_AT + writer._table_used
        writer.describe(records.SPAN, {"name": "x" * 5000})
        writer.memory[at : layout.TABLE_AT + writer._table_used - 1] = line.ljust(layout.TABLE_AT + writer._table_used - 1 - at)  # fmt: skip
    writer.describe(records.SPAN, {"name": "later"})
    rank_files.read_everything(rank)
    found = {kind: list(rank.file.records(kind).values()) for kind in RECORDS}
    assert found == {kind: [record] for kind, record in RECORDS.items()} | {records.SPAN: [{"name": "load"}, {"name": "later"}]}  # fmt: skip


@pytest.mark.parametrize(
    "event",
    [
        (1.0, 1.0, 99, 0),
        (1.0, 1.0, layout.PHASE_EVENT, 99),
        (math.nan, 1.0, layout.GC_EVENT, 0),
        (1.0, math.inf, layout.OP_EVENT, 1),
        (1.0, 1e308, layout.STEP_EVENT, 0),
    ],
)
def test_a_damaged_event_is_left_out(file, event):
    writer, rank = file
    writer.event(*event, 0, 2, 0, 0, 0)
    assert [each.kind for each in rank_files.read_everything(rank).details[0].events] == ["op", "step"]


def test_a_step_that_follows_itself_ends_the_list(file):
    writer, rank = file
    number = writer.event(2.0, 1.0, layout.STEP_EVENT, 0, 0, 2, 0, 0, int(writer.cells[layout.HEAD]) + 1)
    assert [end.number for _, end in zip(range(3), rank.file.steps(), strict=False)] == [number]


UNSOUND = [
    ({"loss": "x"}, RankDetail(), "a loss is no number"),
    ({"loss": ""}, RankDetail(), "a loss is no number"),
    ({"step_seconds": 1e308}, RankDetail(), "out of range"),
    ({"windows": [Window(1, 1.0, 1e308)]}, RankDetail(), "out of range"),
    ({"non_finite": NonFinite(streak=9)}, RankDetail(), "not since which step"),
    ({"groups": {"0": Group([(0, 1 << 40, 1)])}}, RankDetail(), "more than 1,048,576 members"),
    ({}, RankDetail(ops=[Op(1, 1, 0)]), "an operation has no call"),
]


def saved(tmp_path, snapshot):
    manifest, diagnosis = bundle.Manifest(bundle.FORMAT, 1), Diagnosis(run_id="a", world_size=1, status="unknown")
    (tmp_path / "a.zip").write_bytes(bundle.pack(manifest, snapshot, diagnosis, {}))
    return tmp_path / "a.zip"


@pytest.mark.parametrize(("fields", "detail", "reason"), UNSOUND)
def test_a_bundle_that_the_rules_cannot_take_is_refused_with_the_reason(tmp_path, fields, detail, reason):
    with pytest.raises(bundle.BundleError, match=reason):
        bundle.read(saved(tmp_path, Snapshot("a", 1, ranks={0: RankState(0, **fields)}, details={0: detail})))


@pytest.mark.parametrize(("fields", "detail", "reason"), UNSOUND)
def test_an_agent_that_sends_such_a_digest_is_refused_with_the_reason(fields, detail, reason):
    roster, digest = Roster(), Digest("a", "a", 0, "epoch", 1, [RankState(0, **fields)], details={0: detail})
    with pytest.raises(NodeRefusedError, match=reason):
        roster.accept(digest, RemoteLink(None, "127.0.0.1"))
    assert not roster.members


@pytest.mark.parametrize("fields", [{"loss": "x"}, {"idle": math.nan}, {"non_finite": NonFinite(streak=9)}])
def test_such_a_delta_ends_its_link_and_reaches_no_rule(fields):
    roster, link = Roster(), RemoteLink(None, "127.0.0.1")
    roster.accept(Digest("a", "a", 0, "epoch", 1, [RankState(0)]), link)
    positions = msgspec.msgpack.encode([deltas._position_of(RankState(0, **fields))])
    roster.accept_delta("a", Delta(0.0, msgspec.Raw(positions)), link)
    assert (roster.states().known, link.closed) == ({}, True)


def test_a_bundle_with_an_unknown_kind_of_finding_is_refused(tmp_path):
    finding = Finding(kind="new", severity="critical", ranks=[0], summary="")
    with pytest.raises(bundle.BundleError, match="no known kind"):
        bundle.read(saved(tmp_path, Snapshot("a", 1, proven=[finding])))


def test_no_byte_of_a_bundles_zip_structure_gives_another_error(tmp_path):
    path = saved(tmp_path, Snapshot("a", 1))
    whole = path.read_bytes()
    for at in range(whole.index(b"PK\1\2"), len(whole)):
        for value in (0, 14, 0xFF):  # 14 names LZMA
            path.write_bytes(whole[:at] + bytes([value]) + whole[at + 1 :])
            with contextlib.suppress(bundle.BundleError):
                bundle.read(path)
    path.write_bytes(whole.replace(b"PK\1\2\x14\3\x14\0\0\0", b"PK\1\2\x14\3\x14\0\0\x08").replace(b"json", b"\xffson"))
    with pytest.raises(bundle.BundleError, match="damaged"):  # a name that is said to be UTF-8
        bundle.read(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_bundle_is_not_unpacked_by_a_method_that_knows_no_limit(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("manifest.json", evidence.MANIFEST)
        archive.writestr("snapshot.json", '{"run_id": "a", "world_size": 1}', method)
    with pytest.raises(bundle.BundleError, match="deflate"):
        bundle.read(tmp_path / "a.zip")


def test_a_scripts_own_mistakes_are_evidence_and_no_damage(tmp_path):
    state, detail = RankState(0, loss="-inf"), RankDetail(creations={"1": Group([(-1, 1 << 41, 1 << 40)])})
    assert bundle.read(saved(tmp_path, Snapshot("a", 1, ranks={0: state}, details={0: detail}))).snapshot.ranks


@pytest.mark.parametrize("pattern", ["x{99999999999}", "[[a]", "(?a)(?u)x"])
@pytest.mark.parametrize("form", ["{}", "search({!r}, name)"])
def test_a_bad_pattern_is_a_bad_setting_whatever_python_raises_for_it(form, pattern):
    with warnings.catch_warnings(), pytest.raises(SettingError, match="the dumper's filter"):
        warnings.simplefilter("error")
        Filter(form.format(pattern), older=False)


@pytest.mark.parametrize("value", ["é" * 200, "9" * 5000], ids=["text", "digits"])
@pytest.mark.parametrize("counter", ["step", "rank"])
def test_a_dumps_name_fits_whatever_stands_in_a_counters_place(counter, value):
    assert (
        len(dump_format.file_name({"step": 1, "rank": 0, "name": "x"} | {counter: value})) <= dump_format.MAX_FILE_NAME
    )
    assert dump_format.parse_file_name(f"{counter}={value}.pt") == {counter: value}


@pytest.mark.parametrize(
    ("target", "seeds"),
    [
        (evidence.bundles, evidence.bundle_seeds),
        (evidence.messages, evidence.message_seeds),
        (evidence.flight_recorders, evidence.recording_seeds),
        (texts.filters, texts.filter_seeds),
        (texts.rank_ranges, texts.range_seeds),
        (texts.dump_names, texts.name_seeds),
    ],
    ids=lambda function: function.__name__,
)
def test_the_fuzz_targets_still_take_their_seeds(tmp_path, target, seeds):
    for seed in list(seeds())[:4]:
        target(seed, tmp_path)
