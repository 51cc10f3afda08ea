"""The CUDA and NCCL paths, against stand-ins. No GPU is involved, so these check our logic, not the drivers."""

import asyncio
import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

from distobs.agent.metrics.gpu import Gpus
from distobs.agent.rank import history
from distobs.dumper.storage import buffers
from distobs.model.flight_recorder import count_incomplete
from distobs.probe.hooks.readback import Readback
from distobs.probe.shm.recorder import recorder
from distobs.probe.sources import cuda as cuda_source
from distobs.probe.sources.steps.clock import Clock
from distobs.protocol import layout, records
from support.recorders import Recorder

DEVICE = torch.device("cuda", 3)


@pytest.fixture
def gpu(monkeypatch):
    """A device whose events complete only when the test says so. They have no `synchronize` to call."""
    device = SimpleNamespace(now=0.0, done=-1.0, capturing=False, streams=set(), clock=Clock(), readback=Readback())

    class Event:
        def __init__(self, enable_timing=False):
            self.at = None

        def record(self, stream):
            assert not device.capturing
            self.at = device.now
            device.streams.add(stream)

        def query(self):
            assert not device.capturing
            return self.at <= device.done

        def elapsed_time(self, other):
            assert other.query()
            return (other.at - self.at) * 1000

    for name, value in {
        "Event": Event,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: device.capturing,
        "current_stream": lambda which: which,
        "memory_stats": lambda which: {"allocated_bytes.all.current": 5},
        "get_device_properties": lambda which: SimpleNamespace(uuid="u", total_memory=9),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(cuda_source, "clock", device.clock)
    monkeypatch.setattr(cuda_source, "readback", device.readback)
    monkeypatch.setattr(recorder, "cells", memoryview(bytearray(8 * layout.CELL_COUNT)).cast("d"))
    device.source = cuda_source.Cuda()
    device.source.on, device.source._device = True, DEVICE
    device.clock.after_step[device.source._after_step] = None
    return device


def step(gpu):
    """One second of forward, two of backward, and four from DDP's last bucket to the end."""
    clock = gpu.clock
    clock.switch(layout.FORWARD)
    gpu.now += 1
    clock.switch(layout.BACKWARD)
    gpu.now += 2
    if clock.on_tail:
        clock.on_tail()
    gpu.now += 4
    clock.switch(layout.OTHER)
    clock.end_step()


def test_device_times_are_read_only_after_the_device_has_got_there(gpu):
    for _ in range(3):
        step(gpu)
    assert recorder.cells[layout.DEVICE_STEPS] == 0
    gpu.done = gpu.now
    step(gpu)
    times = recorder.cells[layout.DEVICE_PHASE_SECONDS : layout.DEVICE_PHASE_SECONDS + len(layout.PHASES)]
    assert (recorder.cells[layout.DEVICE_STEPS], times[layout.FORWARD], times[layout.BACKWARD], times[layout.WAIT]) == (
        1,
        1,
        2,
        4,
    )
    assert (gpu.streams, gpu.source.failed) == ({DEVICE}, False)


def test_the_allocators_figures_are_series_and_a_missing_one_is_absent(gpu):
    step(gpu)
    recorded = {
        metric.declared.name: [recorder.cells[cell] for cell in metric._cells.values()] for metric in gpu.source.metrics
    }
    assert (recorded["distobs_cuda_allocated_bytes"], recorded["distobs_cuda_reserved_bytes"]) == ([5], [])


def test_nothing_touches_cuda_during_a_graph_capture(gpu):
    for _ in range(2):
        step(gpu)
    gpu.source._before_operation(1, DEVICE)
    gpu.capturing, gpu.source._capturing, recorder.cells[layout.PROGRESS_AT] = True, 1, 0
    gpu.source._check_progress()
    gpu.source._before_operation(2, DEVICE)
    for _ in range(3):
        step(gpu)
    assert not gpu.source.failed


def test_a_stalled_rank_learns_which_operation_its_device_has_reached(gpu):
    for index in (10, 20, 30):
        gpu.now += 1
        gpu.source._before_operation(index, DEVICE)
    gpu.done = 2
    gpu.source._check_progress()
    assert 20 <= recorder.cells[layout.DEVICE_REACHED] < 30


def test_a_coalesced_batch_is_as_complete_as_its_closing_entry():
    def entry(name, collective, pair, state="scheduled", group="1"):
        return {
            "process_group": [group, ""],
            "pg_id": int(group),
            "profiling_name": f"nccl:{name}",
            "state": state,
            "is_p2p": bool(pair),
        } | {
            "collective_seq_id": collective,
            "p2p_seq_id": pair,
        }

    entries = [entry("all_reduce", 1, 0, "completed", group="0"), entry("all_reduce", 1, 0, "completed")]
    for pair, state in ((1, "completed"), (2, "scheduled")):
        entries += [entry("send 0->1", 1, pair), entry("recv 0<-1", 1, pair), entry("coalesced", 1, pair, state)]
    entries += [entry("all_gather", 2, 0, "started"), entry("all_reduce", 3, 0)]
    groups = {"0": list(range(8)), "1": [2, 6], "2": [2, 3]}
    assert count_incomplete(entries, groups) == {"0": 0, "1": 2, "1 send 6 0": 1, "1 recv 6 0": 1}


def test_what_has_no_event_is_not_taken_for_unreached(gpu):
    gpu.source._before_operation(10, DEVICE)
    gpu.capturing = True
    gpu.source._before_operation(20, DEVICE)
    gpu.capturing, gpu.done, recorder.cells[layout.HEAD] = False, gpu.now, 20
    gpu.source._check_progress()
    assert recorder.cells[layout.DEVICE_REACHED] >= 20


def test_a_barrier_before_set_device_does_not_settle_the_device(gpu, monkeypatch):
    monkeypatch.setattr(cuda_source.model_reading, "device", lambda _: DEVICE)
    first, gpu.source._device = torch.device("cuda", 0), None
    gpu.source._before_operation(1, first)
    gpu.source._meet(torch.nn.Linear(1, 1))
    gpu.streams.clear()
    for index, device in enumerate((DEVICE, first), 2):
        gpu.source._before_operation(index, device)
    assert (gpu.streams, [index for index, _ in gpu.source._operations]) == ({DEVICE}, [2])


def test_a_capture_on_another_stream_stops_our_queries_and_the_agents(gpu, monkeypatch):
    identity, asked = {"setup": {"nccl": "2"}}, []

    async def call(name, *_):
        asked.append(name)
        return SimpleNamespace(reason="timeout")

    monkeypatch.setattr(cuda_source, "attachment", SimpleNamespace(publish_identity=identity.update))
    rank = SimpleNamespace(gone=False, identity=identity, cells=recorder.cells, call=call)
    gpu.readback.after(SimpleNamespace(query=lambda: asked.append("query")), None)
    for change, expected in ((1, []), (-1, ["query", "dump_nccl_trace_json"])):
        gpu.source._count_captures(change)
        gpu.source._after_step()
        asyncio.run(history.refresh_incomplete(rank, 1))
        assert asked == expected


def test_a_forked_child_never_destroys_an_event(gpu):
    gpu.source._before_operation(1, DEVICE)
    event = weakref.ref(gpu.source._operations[0][1])
    gpu.source.after_fork()
    gpu.source._operations.clear()  # as the interpreter's shutdown would
    gc.collect()
    assert event() is not None


def test_entries_that_never_complete_are_not_counted_but_each_of_a_batch_is():
    nccl = Recorder(0, {"0": [0, 1]})

    def add(name, state, new_number=False):
        last = nccl.entries[-1]
        number = last["collective_seq_id"] + new_number
        changes = {"profiling_name": f"nccl:{name}", "state": state, "retired": False, "collective_seq_id": number}
        nccl.entries.append(last | changes)
        return count_incomplete(nccl.entries, nccl.groups)["0"]

    nccl.collective()
    add("all_gather_into_tensor_coalesced", "scheduled", True)  # captured in a graph
    assert add("all_reduce", "completed", True) == 0
    for state, count in (("completed", 0), ("scheduled", 1)):
        add("_broadcast_oop", "scheduled", True)
        add("_broadcast_oop", "scheduled")
        assert add("ALLGATHER_coalesced", state) == count
    add("broadcast", "scheduled", True)
    add("broadcast", "scheduled")
    assert add("coalesced", "scheduled") == 3


def test_an_operation_on_the_host_does_not_hide_an_unfinished_one_of_the_same_group():
    fields = {"kind": layout.OP_EVENT, "ref": 1, "tensor": 0, "step": 0, "batch": 0, "value": 1, "time": 0, "number": 0}
    events = [SimpleNamespace(seq=seq, flags=layout.ON_DEVICE * (seq % 2), **fields) for seq in (4, 3, 2, 1)]
    calls = {1: {"op": "all_reduce", "channel": "0", "peer": None, "frames": [], "via": "", "api": ""}}
    file = SimpleNamespace(
        records=lambda kind: calls if kind is records.CALL else {}, events=lambda: events, slot={}.get
    )
    cells = [0] * layout.CELL_COUNT
    rank = SimpleNamespace(file=file, cells=cells, incomplete=(0, {"0": 1}), frames=tuple, error=lambda _: None)
    assert [history.detail(rank, 32).incomplete for _ in range(2)] == [{"0": 2}] * 2


def test_a_pinned_copy_leaves_torch_nothing_to_do_on_the_host(monkeypatch):
    copy, pending = torch.Tensor.copy_, []

    def watched(target, source, **options):
        pending.append(source.is_conj() or source.is_neg())
        return copy(target, source, **options)

    monkeypatch.setattr(buffers, "_pinned", lambda size: torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(torch.Tensor, "copy_", watched)
    for value in (conjugate := torch.tensor([1 + 2j]).conj(), conjugate.imag):
        buffer = buffers.PinnedBuffer(256)
        buffer.fill(value)
        assert buffer.tensor(value.dtype, value.shape).item() == value.item()
    assert pending and not any(pending)


def test_nvml_figures_are_in_base_units_and_a_missing_one_is_absent(monkeypatch):
    def unsupported(*_):
        raise LookupError

    nvml = SimpleNamespace(
        NVMLError=LookupError,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID={"GPU-u": "handle"}.__getitem__,
        nvmlDeviceGetUtilizationRates=lambda _: SimpleNamespace(gpu=50),
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(used=7),
        nvmlDeviceGetTemperature=unsupported,
        nvmlDeviceGetPowerUsage=lambda _: 250_000,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert Gpus().figures("u") == {"gpu_utilization_ratio": 0.5, "gpu_memory_used_bytes": 7, "gpu_power_watts": 250}
