"""The tensor dumper within one process."""

import contextlib
import io
import math
import os
import re
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from distobs import config
from distobs.dumper import dump_loader, get_tensor_info, stats
from distobs.dumper.core import Dumper
from distobs.dumper.filters import Filter
from distobs.dumper.storage import buffers, value_copies
from distobs.dumper.storage.writer import writer
from distobs.dumper.values import tensors_in
from distobs.model import dump_format
from support.jobs import until

SAMPLE = Path(__file__).parents[1] / "dumps" / "v1"


@pytest.fixture
def make(tmp_path):
    def make(environ=None, **fields):
        quiet = {"enable": True, "dir": tmp_path, "exp_name": "run", "enable_output_console": False}
        return Dumper(quiet | fields, environ or {})

    return make


def files(dumper):
    dumper.flush()
    paths = sorted(
        Path(dumper.status()["folder"]).glob("*.pt"), key=lambda p: dump_format.parse_file_name(p.name)["dump_index"]
    )
    return {path.name: torch.load(path, weights_only=True) for path in paths}


def index(dumper):
    dumper.flush()
    (path,) = Path(dumper.status()["folder"]).glob(dump_format.INDEX_PATTERN)
    return dump_format.read_index(path)[1]


@contextlib.contextmanager
def held_writer():
    gate = threading.Event()
    writer.submit(gate.wait)
    try:
        yield
    finally:
        gate.set()


def one_pass(dumper):
    model = nn.Linear(3, 2, bias=False)
    nn.init.ones_(model.weight)
    dumper.set_ctx(layer_id=0)
    dumper.dump("hidden", hidden := model(torch.ones(2, 3)), dims="t h")
    dumper.set_ctx(layer_id=None)
    hidden.sum().backward()
    dumper.dump_model(model)
    dumper.dump("note", lambda: {"lr": 0.1})


def test_newer_layout(make):
    dumper = make(enable_grad=True, enable_model_value=True)
    dumper.step()
    one_pass(dumper)
    found = files(dumper)
    assert list(found) == [
        "step=1___rank=0___dump_index=1___name=hidden___recompute_status=disabled___layer_id=0.pt",
        "step=1___rank=0___dump_index=2___name=grad__hidden.pt",
        "step=1___rank=0___dump_index=3___name=param__weight___recompute_status=disabled.pt",
        "step=1___rank=0___dump_index=4___name=note___recompute_status=disabled.pt",
    ]
    hidden, gradient, weight, note = found.values()
    assert (
        list(hidden["meta"])
        == "step rank dump_index name recompute_status layer_id world_rank world_size dims distobs".split()
    )
    assert hidden["value"].requires_grad and type(weight["value"]) is nn.Parameter and note["value"] == {"lr": 0.1}
    assert gradient["meta"]["distobs"]["tags"] == {"layer_id": 0} and gradient["meta"]["dims"] == "t h"
    assert [entry["file"] for entry in index(dumper)] == list(found)


def test_older_layout_and_a_pattern_set_before_it_is_known(make):
    dumper = make(filter="layer_id=[0-3]|name=(param|note)")
    dumper.on_forward_pass_start()
    one_pass(dumper)
    dumper.dump("other", 1)
    found = files(dumper)
    assert dumper.status()["folder"].endswith("/sglang_dump_run") and dumper.get_state()["forward_pass_id"] == 1
    assert list(found)[0:3:2] == [
        "forward_pass_id=1___rank=0___dump_index=1___name=hidden___layer_id=0.pt",
        "forward_pass_id=1___rank=0___dump_index=3___name=grad__param__weight.pt",
    ]
    _, weight, _, note = found.values()
    assert type(weight["value"]) is torch.Tensor and note["meta"]["megatron_parallel_info"] == {"megatron_error": True}


def test_format_1_still_opens():
    (path,) = SAMPLE.glob(dump_format.INDEX_PATTERN)
    entries = dump_format.read_index(path)[1]
    assert [entry["kind"] for entry in entries] == ["value", "grad", "param", "param_grad", "value"]
    for entry in entries:
        saved = torch.load(SAMPLE / entry["file"], weights_only=True)
        assert saved["meta"]["name"] == entry["name"] == dump_format.parse_file_name(entry["file"])["name"]
        assert entry["name"] == "note" or stats.stats_of(saved["value"])["hash"] == entry["stats"]["hash"]


def test_variables():
    environ = {"SGLANG_DUMPER_ENABLE": "TRUE", "DUMPER_ENABLE_GRAD": "yes", "DISTOBS_DUMPER_MAX_DISK": "2KiB"}
    dumper = Dumper(environ=environ)
    dumper.configure_default(enable=False, sync=True)
    wanted = {"enable": True, "enable_grad": False, "max_disk": 2048, "sync": True, "dir": "/tmp"}
    assert wanted.items() <= dumper.get_state()["config"].items() and not Dumper(environ={}).may_enable
    (warning,) = config.misspellings(environ | {"DISTOBS_DUMPER_ENABEL": "1"})
    assert "did you mean DISTOBS_DUMPER_ENABLE?" in warning


def test_a_default_yields_to_its_variable_even_if_the_setting_is_unknown():
    dumper = Dumper(environ={"DUMPER_OF_A_LATER_SGLANG": "1"})
    dumper.configure_default(of_a_later_sglang=False, sync=True)
    assert dumper.get_state()["config"]["sync"]


@pytest.mark.parametrize(("fields", "error", "text"), [
    ({"enabel": True}, TypeError, "'enable'"), ({"enable": 1}, TypeError, "bool"),
    ({"grafter_enable": True}, ValueError, "grafting"), ({"source_patcher_config": "a"}, ValueError, "patching"),
    ({"exp_name": "../up"}, ValueError, "inside"), ({"filter": "layer_id = 3"}, ValueError, "not valid"),
    ({"filter": "open('x')"}, ValueError, "not allowed"), ({"filter": "name.__class__"}, ValueError, "not allowed"),
    ({"collective_timeout": "x" * 300}, ValueError, "not 'x{80}'$"),
])  # fmt: skip
def test_bad_settings_change_nothing(make, fields, error, text):
    dumper = make()
    with pytest.raises(error, match=text):
        dumper.configure(sync=True, **fields)
    assert not dumper.get_state()["config"]["sync"]


@pytest.mark.parametrize(("text", "kept"), [
    ("layer_id == 3 and search('att', name)", True), ("match('tt', name)", False), ("missing < 3", False),
    ("missing < 3 or name.startswith('a')", True), ("0 < layer_id % 2 <= 1", True), ("layer_id not in (3, 4)", False),
])  # fmt: skip
def test_expressions(text, kept):
    assert bool(Filter(text, older=False).accepts({"name": "attn", "layer_id": 3})) is kept


def test_any_name_or_tag_reads_back(make, tmp_path):
    dumper, texts = make(), ["a/b", "../../x", "a___b=c_", "é\n%41\0", "x" * 999]
    for text in texts:
        dumper.dump(text, 1, **{text: text}, rank=7, odd=math.nan)
    dumper.dump("many", 1, **{f"tag{n}": n for n in range(99)})
    for text, (name, saved) in zip(texts, files(dumper).items(), strict=False):
        assert saved["meta"]["name"] == saved["meta"][text] == text
        assert (saved["meta"]["rank"], saved["meta"]["distobs"]["tags"]["rank"]) == (0, 7)
        assert dump_format.SHORTENED in name or dump_format.parse_file_name(name)[text] == text
    assert len(index(dumper)) == 6 and [path.name for path in tmp_path.iterdir()] == ["run"]


def test_files_hold_the_values_at_the_call(make):
    dumper, base = make(), torch.arange(1 << 21, dtype=torch.float32)
    values = [base, base[5:9], base[:6].view(2, 3).t(), base[:0], base[3], base[:4].view(torch.complex64).conj()]
    values += [base[:4].bfloat16(), base[:4].to_sparse()]
    expected, nested = [value.clone() for value in values], {"a": [base[:2]]}
    with held_writer():
        for value in (*values, nested):
            dumper.dump("x", value)
        base.zero_()
        nested["a"].append(1)
    *saved, inside = (content["value"] for content in files(dumper).values())
    torch.testing.assert_close([*saved, inside], [*expected, {"a": [torch.arange(2.0)]}], rtol=0, atol=0)
    assert saved[1].untyped_storage().nbytes() == 16 and dumper.status()["errors"] == 0


def test_a_full_queue_waits(make):
    dumper = make(max_memory="1MiB")
    thread = threading.Thread(target=lambda: [dumper.dump("x", torch.full((100_000,), n)) for n in range(5)])
    with held_writer():
        thread.start()
        until(lambda: dumper.get_state()["dump_index"] == 2)
        assert writer.queued == 1 and writer.queued_bytes + writer.pool.bytes <= 1 << 20
    thread.join()
    assert [int(saved["value"][-1]) for saved in files(dumper).values()] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("reason", ["quota", "disk is full"])
def test_no_room_stops_dumping_once(make, tmp_path, capfd, monkeypatch, reason):
    dumper = make(sync=True, max_disk=10_000 if reason == "quota" else 1 << 30)
    dumper.dump("x", torch.ones(1000))
    if reason != "quota":
        monkeypatch.setattr("distobs.dumper.storage.folder.open", lambda *_: open("/dev/full", "wb"), raising=False)  # noqa: SIM115
    for _ in range(3):
        dumper.dump("x", torch.ones(10_000))
    status = dumper.status()
    assert (status["dumps"], status["errors"], status["dropped"]) == (1, 1, 3) and reason in status["stopped"]
    assert capfd.readouterr().err.count("has stopped") == 1 and len(list((tmp_path / "run").iterdir())) == 2


def test_failures_are_counted_and_modules_are_not_called(make):
    dumper, freed = make(filter="name != 'bad' or name > 1"), torch.ones(9)
    freed.untyped_storage().resize_(0)
    for name, value in (("bad", 1), ("a", lambda: 1 / 0), ("b", [threading.Lock()]), ("c", freed)):
        dumper.dump(name, value)
    with dumper.capture_output() as captured:
        dumper.dump_dict("d", types.SimpleNamespace(lr=0.1, run=print))
        dumper.dump("module", nn.Linear(1, 1))
    assert dumper.status()["errors"] == 4 and list(captured) == ["d_lr", "module"]


def test_hooks_on_leaves_do_not_pile_up_or_outlive_the_dumper(make):
    dumper, weight = make(enable_grad=True, enable_value=False), nn.Parameter(torch.ones(2))
    for _ in range(3):
        dumper.dump("w", weight)
        dumper.dump("w", weight)
        weight.sum().backward()
        dumper.step()
    dumper.dump("w", weight)
    dumper.dump("h", hidden := weight * 2)
    dumper.configure(enable=False)
    hidden.sum().backward()
    assert [entry["step"] for entry in index(dumper)] == [0, 1, 2] and not weight._backward_hooks


def test_context_is_restored_and_belongs_to_its_thread(make):
    dumper = make(every_n_steps=2)
    dumper.set_ctx(phase="outer")
    dumper.ctx(lambda phase: {"phase": phase})(lambda _: dumper.dump("x", 1))("inner")
    dumper.dump("x", 1)
    dumper.dump("x", 1, phase="own")
    (thread := threading.Thread(target=dumper.dump, args=("x", 1))).start()
    thread.join()
    dumper.step()
    dumper.dump("not sampled", 1)
    assert [entry["tags"].get("phase") for entry in index(dumper)] == ["inner", "outer", "own", None]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2)])

    def forward(self, input_ids):
        return self.layers[0](input_ids)


def test_module_hooks(make):
    dumper, model = make(non_intrusive_mode="all"), Model()
    dumper.register_non_intrusive_dumper(model)
    model.forward(input_ids=torch.ones(2))
    dumper.reset()
    model(torch.ones(2))
    assert [(e["name"].removeprefix("non_intrusive__"), e["tags"].get("layer_id")) for e in index(dumper)] == [
        ("input_ids", None), ("layers.0.inputs.0", 0), ("layers.0.output", 0), ("output", None),
    ]  # fmt: skip
    assert "forward" not in vars(model) and not model.layers[0]._forward_hooks


def test_the_hooks_of_two_models_tag_their_own_role(make):
    dumper = make()
    models = {role: Model() for role in ("draft", "target", None)}
    for role, model in models.items():
        dumper.register_non_intrusive_dumper(model, spec_role=role)
    for model in models.values():
        model(input_ids=torch.ones(2))
    assert [entry["tags"] for entry in index(dumper)] == [{"spec_role": "draft"}, {"spec_role": "target"}, {}]
    assert next(iter(files(dumper))).endswith("___name=input_ids___recompute_status=disabled___spec_role=draft.pt")


def test_a_loaded_framework_is_asked(make, monkeypatch):
    """Megatron is not installed: a module of its name stands in, with one of its functions."""
    state = types.SimpleNamespace(get_tensor_model_parallel_rank=lambda: 1)
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    (dumper := make(include_parallel_rank_in_filename=True)).dump("x", 1)
    ((name, saved),) = files(dumper).items()
    assert name.endswith("___tp_rank=1.pt")
    assert saved["meta"]["megatron_parallel_info"] == {"tp_rank": 1, "megatron_error": True}


def test_console_and_loader(make, monkeypatch, tmp_path):
    dumper = make(enable_output_console=True)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        dumper.dump("shown", torch.ones(300), save=False)
    line = r"\[Dumper, rank=0, t=\S+\] \[Dumper.Value\] \S+pt type=.* device=cpu id=\d+ sample_value=tensor\(\[(1\.(, )?){5}\]\)\n"
    assert re.fullmatch(line, out.getvalue()) and "mean=1.0 " in get_tensor_info(torch.ones(3))
    dumper.dump("a/b", 5, layer_id=1)
    assert len(files(dumper)) == 1
    monkeypatch.setenv("SGLANG_DUMP_LOADER_DIR", str(tmp_path / "run"))
    assert dump_loader.load("a/b", layer_id=1) == 5


def test_cleanup_deletes_only_this_runs_dumps(make, tmp_path):
    for name in ("run", "dump_other"):
        make(exp_name=name, sync=True).dump("old", 1)
    (tmp_path / "run" / "mine.pt.txt").touch()
    (dumper := make(cleanup_previous=True)).dump("new", 1)
    assert [entry["name"] for entry in index(dumper)] == ["new"] and len(files(dumper)) == 1
    assert (tmp_path / "run" / "mine.pt.txt").exists() and len(list(tmp_path.glob("dump_other/*.pt"))) == 1


@pytest.mark.parametrize("stats_only", [False, True])
def test_the_path_of_a_cuda_tensor_with_host_memory_in_its_place(make, monkeypatch, stats_only):
    value = torch.arange(12.0).view(3, 4).t()
    expected = stats.stats_of(value)
    pinned = []
    monkeypatch.setattr(writer, "pool", buffers.Pool())
    monkeypatch.setattr(buffers, "_pinned", lambda size: pinned.append(size) or torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(value_copies, "_ORDINARY", frozenset())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    dumper = make(stats_only=stats_only)
    with held_writer(), monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", True)
        dumper.dump("x", value)
        value.zero_()
    (line,) = index(dumper)
    assert pinned and (line["file"] is None) == stats_only
    assert line["stats"] == expected | {"norm": pytest.approx(expected["norm"])}


def test_statistics_only(make):
    (dumper := make(stats_only=True)).dump("x", torch.tensor([3, math.nan, -4, math.inf]))
    (entry,) = index(dumper)
    wanted = {"shape": [4], "dtype": "float32", "norm": 5, "min": -4, "max": 3, "non_finite": 2}
    assert wanted.items() <= entry["stats"].items() and entry["file"] is None and not files(dumper)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8, torch.complex64, torch.float8_e5m2])
def test_statistics_do_not_depend_on_how_they_are_computed(dtype):
    """The second way is a GPU's, run here on the CPU."""
    source = torch.randn(300_002) * 9
    value = source.to(dtype)[1:]
    measured = stats.measure(value, may_read=False)
    found = stats.stats_of(value.clone())
    assert measured.stats() == found | {"norm": pytest.approx(found["norm"])}
    assert found["norm"] == pytest.approx(value.to(torch.complex128).norm().item())
    assert len({found["hash"], *(stats.stats_of(other.to(dtype))["hash"] for other in (-source[1:], source[:-1]))}) == 3


@pytest.mark.slow
def test_a_live_capture_does_not_depend_on_the_variables_of_the_scripts_dumper():
    code = "from distobs.dumper.live.action import dumper_slot; print(dumper_slot.own())"
    environ = os.environ | {"DUMPER_ENABLE": "1", "DUMPER_FILTER": "layer_id = 3"}
    done = subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True, text=True, timeout=120)
    assert done.stdout == "None\n", done.stderr


def test_tensors_in():
    loop = [{"logits": torch.ones(1)}]
    loop.append(loop)
    assert [path for path, _ in tensors_in(loop)][:2] == [".0.logits", ".1.0.logits"]


def test_compiled_code(make):
    dumper = make(enable=False)

    def function(x):
        dumper.set_ctx(layer_id=1)
        dumper.dump("y", x + 1)
        return x * 2

    graphs = []
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.ones(1))
    assert len(graphs) == 1
    dumper.configure(enable=True)
    assert compiled(torch.ones(1)).item() == 2
    torch.compiler.reset()
    assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
    assert [(saved["value"].item(), saved["meta"]["layer_id"]) for saved in files(dumper).values()] == [(2, 1)]
