"""Dumps from CUDA graphs, and CUDA's core dumps, in one job on the simulated GPU."""

import os
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from distobs.model.dump_format import INDEX_PATTERN, read_index
from distobs.probe import cuda_cores
from support.jobs import Job, torchrun

SERVER = """
import gc, weakref
from distobs.dumper import Dumper
from distobs.dumper.cuda_graphs import graphs
from distobs.dumper.storage import buffers, value_copies
from support import simulated_gpu as gpu
toy.join()
gpu.install()

# The simulated GPU moves no data, so the dumper's two copies are made kernels here.
def clone(tensor):
    copy = gpu.on_gpu(torch.full_like(tensor, -1))
    gpu.current_stream().launch(lambda: copy.copy_(tensor))
    return copy

def fill(buffer, source, fill_now=buffers.Buffer.fill):
    gpu.current_stream().launch(lambda: fill_now(buffer, source))
    buffer.filled = gpu.Event()
    buffer.filled.record()

torch.Tensor.clone = clone
buffers.Buffer.fill = fill
buffers.Buffer.wait = lambda buffer: buffer.filled.flag.wait()
value_copies._ORDINARY = frozenset()

def make(name, **settings):
    return Dumper({"dir": "dumps", "exp_name": name, "cuda_graph_enable": True, "enable_output_console": False} | settings)

late = make("late", filter="name != 'unwanted'")
sampled = make("sampled", enable=True, every_n_steps=2, cuda_graph_budget_mb=1)
x = gpu.on_gpu(torch.zeros(2))
graph = gpu.Graph()
late.set_ctx(phase="warm-up")
sampled.step()
with gpu.capture(graph):
    for layer in range(2):
        gpu.current_stream().launch(lambda: x.add_(1))
        late.ctx(layer_id=layer)(lambda: late.dump("x", x))()
    late.dump("unwanted", x)
    late.dump("on_the_host", torch.ones(1))
    late.step()
    sampled.dump("x", x)
    sampled.dump("large", gpu.on_gpu(torch.zeros(1 << 18)))
    side = gpu.Stream()
    side.graph = graph
    with gpu.stream(side):
        sampled.dump("aside", x)
    side.graph = None
nodes = len(graph.nodes)

graph.replay()
sampled.step()
late.configure(enable=True)
late.set_ctx(phase=None, request=7)
gpu.current_stream().launch(lambda: gate("device"))  # whoever waited for the device now would wait for ever
for _ in range(3):
    graph.replay()
    late.step()
    sampled.step()
open("device.gate", "w").close()

inductors = gpu.Graph()
code = "with gpu.capture(inductors): late.dump('x', x)"  # as a custom operator would
exec(code, globals() | {"__name__": "torch._inductor.cudagraph_trees"})
reached("compiled", nodes=len(inductors.nodes), errors=late.status()["errors"])
late.close()
sampled.close()
graph.replay()
gpu.synchronize()
copy = weakref.ref(graphs._graphs[graph].copies[0].tensor)
kept = copy() is not None
del graph
gc.collect()
variables = {name: text for name, text in os.environ.items() if "COREDUMP" in name}
reached("served", nodes=nodes, result=x.tolist(), kept=kept, freed=copy() is None, variables=variables)
gate("fault")
os.abort()  # as the driver does when it has written its file
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    job = Job(folder, SERVER, torchrun(1), DISTOBS_CUDA_CORE_DIR="the cores")
    try:
        job.reached("served")
        yield job
    finally:
        job.close()


def dumped(job, name):
    folder = job.folder / "dumps" / name
    (index,) = folder.glob(INDEX_PATTERN)
    lines = read_index(index).lines
    return [(each["step"], each["tags"], torch.load(folder / each["file"])["value"][0].item()) for each in lines]


def test_each_replay_is_dumped_with_its_own_values_step_and_tags(job):
    assert dumped(job, "late") == [
        (step, {"request": 7, "layer_id": layer}, 3 + 2 * step + layer) for step in range(3) for layer in range(2)
    ]
    assert dumped(job, "sampled") == [(2, {}, 4), (4, {}, 8)]


def test_a_graph_gains_only_the_copies_that_are_wanted_and_safe_and_owns_them(job):
    (said,) = job.reached("served")
    assert (said["nodes"], said["result"], said["kept"], said["freed"]) == (2 + 3, [10, 10], True, True)
    budget, stream = job.warnings()
    assert "'large'" in budget and "cuda_graph_budget_mb" in budget
    assert "'aside'" in stream and "another stream" in stream


def test_a_graph_that_torch_compile_captures_gains_no_copy(job):
    """It takes a GPU to make one, so the job captures under the name of the module that would."""
    assert "torch.cuda.graph(" in (Path(torch.__file__).parent / "_inductor" / "cudagraph_trees.py").read_text()
    (said,) = job.reached("compiled")
    assert (said["nodes"], said["errors"]) == (0, 1)


def test_an_abort_with_core_dumps_on_names_the_file(job):
    (said,) = job.reached("served")
    cores = job.folder / "the cores"
    assert said["variables"]["CUDA_ENABLE_COREDUMP_ON_EXCEPTION"] == "1" and cores.is_dir()
    assert Path(said["variables"]["CUDA_COREDUMP_FILE"]).parent == cores
    job.open_gate("fault")
    assert job.wait() != 0
    told = job.cli("doctor", job.folder / "out", "--json").stdout
    assert f"cuda-gdb -c '{cores}/cuda-core.{socket.gethostname()}.{said['pid']}.'*" in told, job.log


def test_the_users_own_variables_for_core_dumps_stay(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"CUDA_COREDUMP_FILE": "/mine/%p"})
    assert cuda_cores.expected_file() == ""
    cuda_cores.ask_for(str(tmp_path))
    assert cuda_cores.expected_file() == f"/mine/{os.getpid()}"
    os.environ["CUDA_COREDUMP_FILE"] = "| gzip > core"
    assert cuda_cores.expected_file() == ""


@pytest.mark.parametrize("reason", ["cannot make", "CUDA started before"])
def test_core_dumps_that_cannot_be_had_are_a_warning(monkeypatch, tmp_path, capfd, reason):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("distobs.probe.log._said", set())
    monkeypatch.setattr(torch.cuda, "_initialized", reason != "cannot make")
    (tmp_path / "file").touch()
    cuda_cores.ask_for(str(tmp_path / "file" / "cores"))
    assert reason in capfd.readouterr().err and not os.environ


def test_a_folder_for_core_dumps_that_hangs_does_not_hang_the_job(monkeypatch, tmp_path, capfd):
    answered = threading.Event()
    monkeypatch.setattr(cuda_cores, "os", SimpleNamespace(environ={}, makedirs=lambda *_, **__: answered.wait()))
    monkeypatch.setattr(cuda_cores, "FOLDER_SECONDS", 0.01)
    monkeypatch.setattr("distobs.probe.log._said", set())
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    cuda_cores.ask_for(str(tmp_path))
    answered.set()
    assert "no answer within 0.01 s" in capfd.readouterr().err and not cuda_cores.os.environ
