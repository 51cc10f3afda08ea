"""`distobs diff` and `distobs dump show`, on folders that the tests write in SGLang's layouts and ours."""

import itertools
import json
import math
import os
import pty
import re
import subprocess
import weakref
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from rich.cells import cell_len
from torch.distributed.tensor.placement_types import Shard, _StridedShard

from distobs.agent import dump_listing
from distobs.cli.main import main
from distobs.dumper.stats import stats_of
from distobs.model import dump_format
from distobs.tensor_diff import measure, placements
from support.jobs import need

X = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
NAN, INF = math.nan, math.inf
HOSTILE = "<script>alert(1)</script>\x1b[31m\n[bold]../a___b=c 漢字" + "長" * 200


class Folder:
    """`old` and `new` are SGLang's layouts; `ours` adds the index, and `stats` is the index alone."""

    def __init__(self, path, layout="new", world_size=1):
        self.path, self.layout, self.world_size, self.counts = path, layout, world_size, {}
        path.mkdir(parents=True)

    def add(self, name, value, step=0, rank=0, meta=None, shard=None, **tags):
        self.counts[rank] = index = self.counts.get(rank, 0) + 1
        fields = {"forward_pass_id": step + 1} if self.layout == "old" else {"step": step}
        fields |= {"rank": rank, "dump_index": index, "name": name}
        fields |= ({} if self.layout == "old" else {"recompute_status": "disabled"}) | tags
        meta = fields | {"world_rank": rank, "world_size": self.world_size} | (meta or {})
        file = "___".join(f"{key}={field}" for key, field in fields.items()) + ".pt"
        if self.layout in ("ours", "stats"):
            file = dump_format.file_name(fields) if self.layout == "ours" else None
            meta["distobs"] = {"version": 1, "tags": tags, "shard": shard}
            entry = {"file": file, "name": name, "step": step, "rank": rank, "dump_index": index, "tags": tags}
            entry |= {"kind": None, "bytes": 0}
            entry |= {"dims": meta.get("dims"), "shard": shard, "stats": None if file else stats_of(value)}
            header = {"format": "distobs-dump", "version": 1, "rank": rank, "world_size": self.world_size}
            with (self.path / dump_format.index_name(rank, 1)).open("a") as lines:
                lines.writelines(json.dumps(line) + "\n" for line in [header] * (index == 1) + [entry])
        if file:
            self.last = self.path / file
            self.last.parent.mkdir(exist_ok=True)
            torch.save({"value": value, "meta": meta}, self.last)
        return self

    def __str__(self):
        return str(self.path)


@pytest.fixture
def new(tmp_path):
    numbers = itertools.count()
    return lambda *args, **kwargs: Folder(tmp_path / f"run{next(numbers)}", *args, **kwargs)


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def document(*arguments):
    result = cli(*arguments, "--json")
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert cli(*arguments).exit_code == cli(*arguments, "--all").exit_code == result.exit_code
    return found | {"exit": result.exit_code}


def diff(*arguments):
    return document("diff", *arguments)


def pick(found, *keys):
    return tuple(found[key] for key in keys)


def parallel(dims, **axes):
    info = {f"{axis}_{key}": n for axis, place in axes.items() for key, n in zip(("rank", "size"), place, strict=True)}
    return {"dims": dims, "megatron_parallel_info": info}


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


@pytest.fixture
def samples():
    shared = os.environ.get("TEST_SHARED_DATA")
    if not shared or not (folder := Path(shared, "samples", "sglang")).is_dir():
        pytest.skip("SGLang's sample dumps are not at hand (TEST_SHARED_DATA)")
    return folder


@pytest.mark.parametrize(("a", "b"), list(itertools.product(["v0.5.9/sglang_dump_", "v1.0.1/"], repeat=2)))
def test_sglangs_own_dumps_in_any_mix(samples, a, b):
    same = diff(samples / f"{a}baseline", samples / f"{b}baseline")
    assert (same["exit"], same["counts"]["identical"]) == (0, 9)
    found = diff(samples / f"{a}baseline", samples / f"{b}target")
    assert (found["exit"], found["compared"], found["counts"]["differs"]) == (1, 9, 3)
    assert pick(found["first_divergence"], "name", "layer", "step") == ("hidden", "0", 2 if "0.5" in a else 1)


@pytest.mark.parametrize(("a", "b"), list(itertools.product(["old", "new", "ours", "stats"], repeat=2)))
def test_the_first_divergence_is_first_in_execution_order_in_any_mix_of_layouts(new, a, b):
    runs = [new(a), new(b)]
    for run, step, layer in itertools.product(runs, range(2), range(12)):
        wrong = run is runs[1] and step == 1 and layer >= 9
        run.add(f"non_intrusive__layers.{layer}.output", X * (layer if wrong else 1), step=step)
    found = diff(*runs)
    assert (found["exit"], found["counts"]["identical"], found["counts"]["differs"]) == (1, 21, 3)
    assert pick(found["first_divergence"], "module", "step", "ranks") == ("layers.9", 2 if a == "old" else 1, [0])


def test_the_text_begins_with_the_verdict_and_then_gives_the_table(new):
    a = new().add("x", torch.tensor([[3.0, 4.0]]), layer_id=2).add("old", X)
    b = new().add("x", torch.tensor([[3.0, 5.0]]), layer_id=2).add("young", X)
    text = cli("diff", a, b).stdout
    assert text.startswith("First divergence: x layer_id=2\n  step 0, rank 0\n")
    assert re.search(r"x layer_id=2 +1.0e\+00 +2.5e-01 +0.994692 +0/0\n +worst \[0, 1\]: 4 in A, 5 in B", text)
    assert re.search(r"Only in A:\n.*\n.* old\n\nOnly in B:\n.*\n.* young\n", text)


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        (X, X * (1 + 1e-5), "close"),
        (X, X * 1.001, "differs"),  # which SGLang's quadratic measure passes
        (X * 1e-6, X * 1.1e-6, "differs"),
        (X * 1e30, X * 1.001e30, "differs"),
        (X * 1e30, X * 1.00001e30, "close"),
        (X.double() * 1e300, X.double() * 1.001e300, "differs"),
        (X.double(), X.double() * (1 + 1e-7), "differs"),
        (X, X.bfloat16(), "close"),
        (X, X.half(), "close"),
        (X, X.to(torch.float8_e4m3fn), "close"),
        (X.bfloat16(), X.bfloat16() * 1.04, "differs"),
        (X, changed(X, (1, 1), NAN), "differs"),
        (changed(X, (1, 1), NAN), X, "differs"),
        (changed(X, (1, 1), NAN), changed(X, (1, 2), NAN), "differs"),
        (changed(X, (1, 1), INF), changed(X, (1, 1), -INF), "differs"),
        (changed(X, (1, 1), NAN), changed(X, (1, 1), NAN), "identical"),
        (changed(X, 0, -INF), changed(X * (1 + 1e-6), 0, -INF), "close"),
        (changed(X, 0, -1e9), changed(X * 1.01, 0, -1e9), "differs"),  # a mask hides nothing
        (changed(X, 0, 0.0), changed(X, 0, 1e-6), "close"),
        (X * 0, X, "differs"),
        (X, X * 0, "differs"),
        (torch.zeros(3), -torch.zeros(3), "close"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "differs"),
        (torch.tensor([5]), torch.tensor([5], dtype=torch.int32), "close"),
        (X > 0, X > 0.5, "differs"),
        (torch.complex(X, X), torch.complex(X, -X), "differs"),
        (X.to_sparse(), X, "identical"),
        (X.t().contiguous().t(), X, "identical"),
        (X[0, 1], X[0, 1].clone(), "identical"),
        (X[None, None], X, "identical"),
        (X, X.t(), "differs"),
        (torch.empty(0, 3), torch.empty(0, 3), "identical"),
        (X.to("meta"), X, "unchecked"),
        ({"lr": 0.1, "t": [X]}, {"lr": 0.1, "t": [X + 1]}, "differs"),
        ({"lr": 0.1}, {"lr": 0.1 + 1e-9}, "close"),
        ({"lr": 0.1}, {"rate": 0.1}, "differs"),
        (1.0, NAN, "differs"),
        ("text", "other", "differs"),
        (None, X, "differs"),
    ],
    ids=itertools.count(),
)
def test_what_passes(new, a, b, status):
    found = diff(new().add("x", a), new().add("x", b))
    assert (found["tensors"][0]["status"], found["exit"]) == (status, {"differs": 1, "unchecked": 2}.get(status, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [100_001, 1 << 18])
def test_the_figures_of_a_tensor_of_many_blocks(new, dtype, length):
    generator = torch.Generator().manual_seed(1)
    a = torch.randn(3, length, generator=generator, dtype=dtype)
    b = a + 1e-2 * torch.randn(a.shape, generator=generator, dtype=dtype)
    row = diff(new().add("x", a), new().add("x", b))["tensors"][0]
    a, b = a.double(), b.double()
    relative = (a - b).abs() / a.abs().clamp_min(a.square().mean().sqrt())
    assert pick(row, "max_abs", "max_rel") == pytest.approx(((a - b).abs().max().item(), relative.max().item()), 1e-4)
    assert row["cosine"] == pytest.approx(torch.cosine_similarity(a.flatten(), b.flatten(), 0).item(), abs=1e-6)
    index = divmod(int(relative.argmax()), a.shape[1])
    assert row["worst"] == {"index": list(index), "a": a[index].item(), "b": b[index].item()}


@given(st.integers(0, 1000), st.sampled_from([1e-9, 1e-4, 1.0, 1e6]), st.sampled_from([1e-6, 2e-5, 1e-3]))
def test_the_quick_way_agrees_with_float64(seed, scale, noise):
    a, error = torch.randn(2, 50, generator=torch.Generator().manual_seed(seed)) * scale
    b, tolerance = a + error * noise, measure.Tolerance(5e-5, 1e-8)
    quick, careful = (
        measure.compare_tensors(a, b, tolerance),
        measure.compare_tensors(a.double(), b.double(), tolerance),
    )
    assert (quick.status, quick.max_rel) == (careful.status, pytest.approx(careful.max_rel, 1e-4))


def test_tolerances_can_be_set_but_none_lets_a_nan_pass(new):
    a, b = new().add("x", X), new().add("x", X + 0.01)
    assert [diff(a, b, *flags)["exit"] for flags in ([], ["--rtol", 0.1], ["--atol", 0.1], ["--atol", 1e-3])] == [
        1,
        0,
        0,
        1,
    ]
    first = diff(a, new().add("x", changed(X, (2, 3), NAN)), "--rtol", 1e9, "--atol", 1e9)["first_divergence"]
    assert (first["non_finite"], first["worst"]["index"], first["worst"]["b"]) == ([0, 1], [2, 3], "nan")


def test_what_is_on_one_side_only_fails_unless_allowed(new):
    a, b = new(world_size=2), new(world_size=2)
    a.add("x", X).add("x", X, rank=1).add("gone", X)
    b.add("x", X)
    found = diff(a, b)
    assert found["exit"] == 1
    assert {(t["name"], *t["ranks_a"]) for t in found["tensors"] if t["status"] == "only_in_a"} == {
        ("x", 1),
        ("gone", 0),
    }
    assert diff(b, a)["counts"]["only_in_b"] == 2
    assert diff(a, b, "--allow-missing")["exit"] == 0


def test_nothing_compared_is_an_error_that_says_what_to_try(new):
    a, later, tagged = new().add("x", X), new().add("x", X, step=30), new().add("x", X, host="b")
    for flags in (
        [later],
        [later, "--allow-missing"],
        [tagged],
        [a, "--filter", "y"],
        [a, "--steps", "4-"],
        [a, "--exclude", "x"],
    ):
        assert pick(diff(a, *flags), "exit", "compared") == (2, 0)
    assert "--step-offset 30" in diff(a, later)["notes"][0]
    assert diff(a, later, "--step-offset", 30)["exit"] == diff(a, tagged, "--ignore-tag", "host")["exit"] == 0


def test_repeated_names_pair_in_order_and_gradients_without_context_find_ours(new):
    theirs, ours = new(), new("ours")
    for layer in (2, 1, 0):
        theirs.add("grad__h", X * layer)
        ours.add("grad__h", X * layer + (layer == 1), layer_id=layer)
    found = diff(theirs, ours)
    assert (found["compared"], found["counts"]["differs"], found["first_divergence"]["layer"]) == (3, 1, "1")


def test_a_pipeline_is_followed_up_the_ranks_and_back(new):
    def run(wrong):
        folder = new(world_size=2)
        for name, layer in [*(("h", n) for n in range(4)), *(("grad__h", n) for n in (3, 2, 1, 0))]:
            folder.add(name, X + wrong(name, layer), rank=layer // 2, layer_id=layer)
        return folder

    good = run(lambda name, layer: 0)
    forward = diff(good, run(lambda name, layer: name != "h" or layer >= 1))["first_divergence"]
    backward = diff(good, run(lambda name, layer: name != "h" and layer <= 2))["first_divergence"]
    assert pick(forward, "name", "layer", "ranks") == ("h", "1", [0])
    assert pick(backward, "name", "layer", "ranks") == ("grad__h", "2", [1])


def test_runs_that_disagree_on_the_order_follow_a(new):
    found = diff(new().add("x", X).add("y", X).add("z", X), new().add("z", -X).add("y", -X).add("x", X))
    assert [tensor["name"] for tensor in found["tensors"]] == ["x", "y", "z"]


def test_odd_names_read_back_from_sglangs_folders_and_ours_without_an_index(new):
    theirs, ours, long = new(), new("ours"), new("ours").add(HOSTILE, X, key=HOSTILE)
    for name in ("a/b", "a___b", "50%41", "é"):
        theirs.add(name, X, shape=(1, 2)), ours.add(name, X, shape=(1, 2))
    assert pick(diff(theirs, ours), "exit", "compared") == (0, 4)
    bare = new("ours").add(HOSTILE, X, key=HOSTILE)
    (bare.path / dump_format.index_name(0, 1)).unlink()
    assert pick(diff(bare, long)["tensors"][0], "name", "tags", "status") == (HOSTILE, {"key": HOSTILE}, "identical")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_corrupt_and_foreign_files_are_named_and_the_rest_is_compared(new, tmp_path):
    a, b = new(), new("ours")
    for name in ("cut", "gone", "trap", "bare", "fine"):
        a.add(name, X)
    b.add("cut", X).last.write_bytes(b.last.read_bytes()[:300])
    b.add("gone", X).last.unlink()
    b.add("trap", Trap(tmp_path / "sprung"))
    torch.save(X, b.add("bare", X).last)
    b.add("fine", X)
    (b.path / "model.pt").write_text("not a dump")
    with (b.path / dump_format.index_name(0, 1)).open("a") as index:
        index.write('{"file": "step=0')
    found = diff(a, b)
    assert pick(found, "exit", "compared", "foreign") == (2, 2, [str(b.path / "model.pt")])
    reasons = {re.search("name=([a-z]+)", each["file"])[1]: each["reason"] for each in found["unreadable"]}
    assert "damaged" in reasons["cut"] and "missing" in reasons["gone"] and "not safe" in reasons["trap"]
    assert not (tmp_path / "sprung").exists()
    assert "name=cut" in "".join(cli("diff", a, b).stdout.split())
    assert diff(a, b, "--filter", "fine")["exit"] == 0
    assert pick(document("dump", "show", b), "exit", "checked") == (2, 2)


def test_a_newer_format_is_refused_with_advice(new):
    in_file, in_index = new().add("x", X, meta={"distobs": {"version": 2}}), new("ours").add("x", X)
    (in_index.path / dump_format.index_name(0, 1)).write_text('{"format": "distobs-dump", "version": 2}\n')
    for run in (in_file, in_index):
        for result in (cli("diff", run, run), cli("dump", "show", run)):
            assert result.exit_code == 2 and "version 2" in result.output and "Upgrade distobs" in result.output


def test_bad_usage_names_its_cause(new, tmp_path):
    run = new().add("x", X)
    assert diff(tmp_path, run)["exit"] == 0  # the folder above a single run
    new().add("x", X)
    for arguments, message in [
        ([run], "two runs"),
        ([run, run, "--across-ranks"], "two runs"),
        ([run, tmp_path / "absent"], "No such file"),
        ([run, run.last], "Not a directory"),
        ([run, new()], "holds no dumps"),
        ([run, tmp_path], "2 runs (run0, run1)"),
        ([run, run, "--rtol", "nan"], "finite"),
        ([run, run, "--filter", "("], "regular expression"),
        ([run, run, "--steps", "5-3"], "backwards"),
        ([run, run, "--dims", "x", "h[xp]"], "unknown axis"),
        ([run, run, "--html", tmp_path / "no" / "r.html"], "no folder"),
    ]:
        result = cli("diff", *arguments)
        assert result.exit_code == 2 and message in result.output, result.output
    assert "Example" in cli("diff", "--help").output and "Example" in cli("dump", "show", "--help").output


def test_only_one_pair_is_held_at_a_time(new, monkeypatch):
    runs = [new(world_size=4), new(world_size=4)]
    for run, name, rank in itertools.product(runs, "xyz", range(4)):
        run.add(name, X, rank=rank)
    loaded, held, load = [], [], torch.load

    def counting(*args, **kwargs):
        saved = load(*args, **kwargs)
        loaded.append(weakref.ref(saved["value"]))
        held.append(sum(each() is not None for each in loaded))
        return saved

    monkeypatch.setattr(torch, "load", counting)
    assert cli("diff", *runs).exit_code == 0
    assert (len(loaded), max(held)) == (24, 2)


def test_statistics_prove_equality_or_a_difference_but_not_closeness(new):
    def outcome(b, a=X):
        found = diff(new("stats").add("x", a), new("stats").add("x", b))
        return found["tensors"][0]["status"], found["exit"]

    assert outcome(X.clone()) == ("identical", 0)
    assert outcome(X * 1.01) == outcome(changed(X, 0, NAN)) == outcome(X.t()) == ("differs", 1)
    assert outcome(X.flip(0)) == outcome(X * (1 + 1e-6)) == ("unchecked", 2)
    assert outcome(torch.tensor([1, 2]), torch.tensor([2, 1])) == ("differs", 1)


def sharded(folder, tensor, mesh, kinds, spoil=None):
    """As torch's own placements cut it."""
    mesh = torch.tensor(mesh)
    shard = {"global_shape": list(tensor.shape), "mesh": mesh.tolist(), "placements": kinds}
    for coordinate in itertools.product(*map(range, mesh.shape)):
        local, rank = tensor, int(mesh[coordinate])
        for text, place, count in zip(kinds, coordinate, mesh.shape, strict=True):
            kind, *numbers = text.split(":")
            if kind == "partial":
                local = local * {"sum": (0.25, 0.75), "avg": (0.5, 1.5)}[numbers[0]][place]
            elif kind != "replicate":
                dim = int(numbers[0])
                cut = Shard(dim) if kind == "shard" else _StridedShard(dim, split_factor=int(numbers[1]))
                local = cut._split_tensor(local, count, with_padding=False)[0][place]
        folder.add("w", local + (rank == spoil), rank=rank, shard=shard)
    return folder


@pytest.mark.parametrize(
    ("mesh", "kinds", "blamed"),
    [
        ([0, 1, 2], ["shard:0"], [0, 1, 2]),
        ([4, 3, 2, 1, 0], ["shard:0"], [0, 1, 2, 3, 4]),  # the last shard is empty
        ([0, 1], ["replicate"], [1]),
        ([0, 1], ["partial:sum"], [0, 1]),
        ([[0, 1], [2, 3]], ["shard:0", "shard:0"], [0, 1, 2, 3]),
        ([[0, 1], [2, 3]], ["replicate", "shard:1"], [0, 1]),
        ([[0, 1], [2, 3]], ["shard:1", "partial:avg"], [0, 1, 2, 3]),
        ([[0, 1], [2, 3]], ["strided_shard:0:2", "shard:0"], [0, 1, 2, 3]),
    ],
)
def test_placements_are_undone(new, mesh, kinds, blamed):
    whole, size = new().add("w", X[:7]), torch.tensor(mesh).numel()
    good, bad = (sharded(new("ours", size), X[:7], mesh, kinds, spoil) for spoil in (None, 1))
    other = sharded(new("ours", 2), X[:7], [0, 1], ["shard:1"])
    assert diff(whole, good)["exit"] == diff(good, whole)["exit"] == diff(other, good)["exit"] == 0
    first = diff(whole, bad)["first_divergence"]
    assert first["ranks"] == diff(bad, whole)["first_divergence"]["ranks"] == blamed
    if "partial" not in str(kinds):
        assert first["worst"].get("rank", 1) == 1
        assert diff(good, bad)["first_divergence"]["ranks"] == [1]


def test_a_missing_or_strange_shard_is_never_filled_in(new):
    whole, shard = new().add("w", X), {"global_shape": [8, 12], "mesh": [0, 1], "placements": ["shard:0"]}
    found = diff(whole, new("ours", 2).add("w", X[:4], shard=shard))
    assert found["exit"] == 2 and "rank 1 did not dump" in found["tensors"][0]["note"]
    for odd in (
        {"placements": ["ragged"]},
        {"mesh": "x"},
        {"global_shape": [9, 12]},
        {"placements": ["strided_shard:0:0"]},
    ):
        run = new("ours", 2).add("w", X[:4], shard=shard | odd).add("w", X[4:], rank=1, shard=shard | odd)
        assert diff(whole, run)["tensors"][0]["status"] == "unchecked"
    with pytest.raises(placements.CannotJoin):
        placements.recipes([])


def test_the_statistics_of_shards_add_up(new):
    parts = sharded(new("stats", 2), X, [0, 1], ["shard:0"])
    assert "statistics agree" in diff(new("stats").add("w", X), parts)["tensors"][0]["note"]
    assert diff(new("stats").add("w", X * 1.01), parts)["exit"] == 1


@pytest.mark.parametrize(
    ("dims", "part"),
    [
        ("s[cp] h[tp]", lambda cp, tp: X.chunk(2)[cp].chunk(2, 1)[tp]),
        ("s[cp:zigzag] h[tp]", lambda cp, tp: torch.cat([X.chunk(4)[cp], X.chunk(4)[3 - cp]]).chunk(2, 1)[tp]),
        ("s[cp,tp] h", lambda cp, tp: X.chunk(2)[cp].chunk(2)[tp]),
        ("s[tp,cp] h", lambda cp, tp: X.chunk(2)[tp].chunk(2)[cp]),
        ("s h[tp:partial] # cp:replicated", lambda cp, tp: X * (0.25, 0.75)[tp]),
        ("h[tp] 1 s[cp]", lambda cp, tp: X.chunk(2)[cp].chunk(2, 1)[tp].t()[:, None]),
        ("(s*h)[tp] # cp:replicated", lambda cp, tp: X.flatten().chunk(2)[tp]),
    ],
)
def test_sglangs_dims_are_undone(new, dims, part):
    whole, good, bad = new().add("x", X, meta={"dims": "s h"}), new(world_size=4), new(world_size=4)
    for run, (rank, (tp, cp)) in itertools.product((good, bad), enumerate(itertools.product(range(2), repeat=2))):
        run.add("x", part(cp, tp) + (run is bad and rank == 3), rank=rank, meta=parallel(dims, cp=(cp, 2), tp=(tp, 2)))
    assert diff(whole, good)["exit"] == diff(good, whole)["exit"] == 0
    first = diff(whole, bad)["first_divergence"]
    assert 3 in first["ranks"] and first["worst"].get("rank") == (None if "partial" in dims else 3)
    good.last.unlink()
    assert diff(whole, good)["exit"] == 2


def test_a_data_parallel_rank_without_tokens_is_left_out(new):
    run = new(world_size=2)
    for rank, value in enumerate([X[:0], X]):
        run.add("x", value, rank=rank, meta=parallel("t h # dp:=moe_dp", moe_dp=(rank, 2)))
    assert pick(diff(new().add("x", X), run), "exit", "compared") == (0, 1)


def test_shards_that_nothing_describes_can_pass_but_are_not_blamed(new):
    whole, right, swapped = new().add("x", X), new(world_size=2), new(world_size=2)
    for rank in range(2):
        right.add("x", X.chunk(2, 1)[rank], rank=rank), swapped.add("x", X.chunk(2, 1)[1 - rank], rank=rank)
    assert [diff(whole, run)["exit"] for run in (right, swapped)] == [0, 2]
    copies = new(world_size=2).add("x", X).add("x", X, rank=1)
    assert pick(diff(right, copies), "exit", "compared") == (0, 2)
    assert [diff(whole, run, "--dims", "x", "s h[tp]")["exit"] for run in (right, swapped)] == [0, 1]


@pytest.mark.parametrize("layout", ["new", "stats"])
@pytest.mark.parametrize("odd", [0, 2])
def test_across_ranks_blames_the_odd_replica(new, layout, odd):
    run = new(layout, 4)
    for name, rank in itertools.product("xy", range(4)):
        run.add(name, X + (name == "y" and rank == odd), rank=rank)
    found = diff(run, "--across-ranks")
    assert (found["exit"], *pick(found["first_divergence"], "name", "ranks")) == (1, "y", [odd])
    assert diff(run, "--across-ranks", "--filter", "x")["exit"] == 0


def test_across_ranks_does_not_take_shards_for_replicas(new):
    mesh, kinds = [[0, 1], [2, 3]], ["replicate", "shard:0"]
    assert diff(sharded(new("ours", 4), X, mesh, kinds), "--across-ranks")["exit"] == 0
    assert diff(sharded(new("ours", 4), X, mesh, kinds, 3), "--across-ranks")["first_divergence"]["worst"]["rank"] == 3
    for run in (sharded(new("ours", 2), X, [0, 1], ["shard:0"]), new().add("x", X)):
        assert pick(diff(run, "--across-ranks"), "exit", "compared") == (2, 0)


@pytest.mark.parametrize("layout", ["old", "ours", "stats"])
def test_show_lists_a_run_and_its_first_non_finite_tensor(new, layout):
    run = new(layout, 2)
    for layer, rank in itertools.product(range(30), range(2)):
        run.add("h", changed(X, 0, INF) if layer > 27 or (layer, rank) == (27, 1) else X, rank=rank, layer_id=layer)
    found = document("dump", "show", run)
    assert (found["exit"], len(found["records"])) == (1, 60)
    assert pick(found["first_non_finite"], "tags", "ranks", "non_finite") == ({"layer_id": "27"}, [1], 12)
    assert pick(found["records"][0], "shape", "dtype", "norm") == ([8, 12], "float32", pytest.approx(X.norm().item()))
    text = cli("dump", "show", run).stdout
    assert text.startswith("First non-finite tensor: h layer_id=27\n") and text.count("layer_id=27") == 3
    assert [cli("dump", "show", run, "--filter", only).exit_code for only in ("layer_id=1", "absent")] == [0, 2]


def test_piped_text_is_plain_and_fits_80_columns(new):
    a, b = new("ours"), new("ours")
    a.add(HOSTILE, X, step=10**9, key=HOSTILE).add("a" + HOSTILE, X).add("m" * 25, X * 1e30)
    b.add(HOSTILE, changed(X, 0, NAN), step=10**9, key=HOSTILE).add("m" * 25, -X)
    (b.path / "\x1b]0;title\x07").touch()
    for arguments in (["diff", a, b], ["diff", a, b, "--all"], ["dump", "show", b]):
        text = CliRunner().invoke(main, list(map(str, arguments))).output
        assert "[bold]" in text and not re.search("[\x00-\x09\x0b-\x1f]", text)
        assert max(map(cell_len, text.splitlines())) <= 80


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_progress_bar_and_colour_unless_it_is_refused(new, no_color):
    ours, theirs = pty.openpty()
    command = ["distobs", "diff", str(new().add("x", X)), str(new().add("x", -X))]
    env = os.environ | {"TERM": "xterm", "NO_COLOR": no_color}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        output = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:
            while True:
                output += terminal.read(4096)
    assert process.returncode == 1 and b"Reading" in output and b"First divergence" in output
    assert bool(re.search(rb"\x1b\[[0-9;]*[39][0-8](;[0-9;]*)?m", output)) == (not no_color)


def test_the_report_is_one_file_with_a_plot_in_light_and_dark(new, tmp_path):
    a, b = new("ours").add(HOSTILE, X), new("ours").add(HOSTILE, X)
    for layer, error in enumerate([0, 1e-6, 1e-2, 1e-1, NAN]):
        a.add("h", X, layer_id=layer), b.add("h", X * (1 + error), layer_id=layer)
    report = tmp_path / "report.html"
    assert cli("diff", a, b, "--html", report).exit_code == 1
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        tab = playwright.chromium.launch(executable_path=need("chromium"), args=flags).new_page()
        trouble, requested, backgrounds = [], [], set()
        tab.on("console", lambda message: trouble.append(message.text))
        tab.on("dialog", lambda dialog: trouble.append(dialog.message))
        tab.on("request", lambda request: requested.append(request.url))
        tab.goto(report.as_uri())
        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert tab.inner_text("h1") == "First divergence: h layer_id=2"
        assert "<script>alert(1)</script>" in tab.text_content("#identical")
        heights = [float(dot.get_attribute("cy")) for dot in tab.query_selector_all("#plot circle")][1:]
        assert len(heights) == 5 and heights == sorted(set(heights), reverse=True)
        assert (trouble, requested, len(backgrounds)) == ([], [report.as_uri()], 2)


@pytest.mark.parametrize("layout", ["new", "stats"])
@pytest.mark.parametrize("values", [[NAN, NAN], [INF, -INF], []])
def test_figures_that_have_no_finite_value_to_stand_on_are_missing(new, layout, values):
    run = new(layout).add("x", torch.tensor(values))
    (listed,) = document("dump", "show", run)["records"]
    assert pick(listed, "norm", "min", "max", "non_finite") == (None, None, None, len(values))
    (row,) = diff(run, run)["tensors"]
    assert pick(row, "status", "max_abs", "max_rel", "cosine") == ("identical", None, None, None)


def test_no_error_is_given_where_no_pair_of_values_is_finite(new):
    (row,) = diff(new().add("x", torch.tensor([NAN, 1])), new().add("x", torch.tensor([NAN, NAN])))["tensors"]
    assert pick(row, "status", "max_abs", "max_rel", "cosine") == ("differs", None, None, None)


def test_a_norm_of_0_in_an_earlier_releases_index_stays_only_if_it_is_true(new):
    run = new("stats").add("nan", torch.tensor([NAN, NAN])).add("zero", torch.tensor([NAN, 0]))
    (index,) = run.path.iterdir()
    index.write_text(index.read_text().replace('"norm": null', '"norm": 0.0'))
    assert [each["norm"] for each in document("dump", "show", run)["records"]] == [None, 0]
    assert [row["stats"]["norm"] for row in dump_listing._read(index, "")["rows"]] == [None, 0]
