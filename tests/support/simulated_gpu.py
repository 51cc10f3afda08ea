"""A simulated GPU for live gloo jobs: streams are threads, collectives return at once, syncs spin.

It models all-reduce on one stream, NCCL's flight recorder and watchdog, and autograd's own thread. It reaches into
the probe's private modules. Training scripts use only the functions in __all__.
"""

import collections
import ctypes
import hashlib
import json
import os
import queue
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist

__all__ = ["before_launch", "fail", "install", "kernel", "on_gpu", "synchronize", "unseen_all_reduce"]

c10d = torch._C._distributed_c10d
device = SimpleNamespace(stream=None, error=None, before_launch=None, library=None)
FOREVER, QUEUE_DEPTH, BALLAST = 1e6, 1024, bytes(400_000)


def install(timeout=600):
    """Call it once every group has been made."""
    device.stream = Stream()
    entries, pending = collections.deque(maxlen=2000), collections.deque()
    _queue_all_reduces(entries, pending)
    threading.Thread(target=_watchdog, args=(pending, timeout), daemon=True).start()
    _serve_flight_recorder(entries)
    _show_to_distobs()
    _give_autograd_a_thread()


def kernel(seconds):
    device.stream.launch(lambda: time.sleep(seconds))


def synchronize():
    """What `loss.item()` does."""
    device.stream.synchronize()


def on_gpu(tensor):
    tensor._simulated = True
    return tensor


def unseen_all_reduce(group):
    """Communication that bypasses torch.distributed: pynccl, DeepEP, a graph's replay."""
    backend = group._get_backend(torch.device("cpu"))
    device.stream.launch(lambda: backend.allreduce([torch.zeros(1)]).wait())


def fail(message):
    """Queue a kernel that leaves a sticky error."""

    def failing():
        time.sleep(0.4)
        device.error = message
        time.sleep(FOREVER)

    device.stream.launch(failing)


def before_launch(function):
    """Run it on the host inside each later collective call, as NCCL connects lazily there."""
    device.before_launch = function


def _spin(done):
    """A sync burns CPU, without the GIL."""
    began = time.monotonic()
    while not done():
        if time.monotonic() - began > 1:
            hashlib.sha256(BALLAST).digest()
        time.sleep(0.0005 if time.monotonic() - began < 1 else 0)


def _raise_sticky_error():
    if device.error:
        raise torch.AcceleratorError(device.error)


class Stream:
    def __init__(self):
        self.work, self.launched, self.ran = queue.SimpleQueue(), 0, 0
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            try:
                self.work.get()()
            except RuntimeError:  # a lost peer: NCCL's kernel spins on
                time.sleep(FOREVER)
            self.ran += 1

    def launch(self, function):
        _raise_sticky_error()
        _spin(lambda: self.launched - self.ran < QUEUE_DEPTH)
        self.launched += 1
        self.work.put(function)

    def synchronize(self):
        launched = self.launched
        _spin(lambda: self.ran >= launched)

    def wait_event(self, event):
        self.launch(event.flag.wait)


class Event:
    def __init__(self, enable_timing=False):
        self.flag = None

    def record(self, stream=None):
        flag = self.flag = threading.Event()

        def reach():
            flag.at = time.monotonic()
            flag.set()

        (stream or device.stream).launch(reach)

    def reached(self):
        return self.flag is None or self.flag.is_set()  # as in torch, an event that was never recorded answers true

    def query(self):
        _raise_sticky_error()
        return self.reached()

    def elapsed_time(self, other):
        return (other.flag.at - self.flag.at) * 1000


def _queue_all_reduces(entries, pending):
    twins, numbers = {}, collections.Counter()  # a twin is the "cuda:nccl" half of a group
    for group in list(dist.distributed_c10d._world.pg_group_ranks):
        if not isinstance(group, int):
            store = dist.PrefixStore("simulated" + group.group_name, dist.distributed_c10d._get_default_store())
            twins[group.group_name] = c10d.ProcessGroupGloo(store, group.rank(), group.size())
    gloo = torch.library.get_kernel("c10d::allreduce_", "CPU")

    def all_reduce(keys, tensors, group, op, sparse, async_op=True, timeout=-1):
        if not getattr(tensors[0], "_simulated", False):
            return gloo.call_boxed(keys, tensors, group, op, sparse, async_op, timeout)
        name, end = dist.ProcessGroup.unbox(group).group_name, Event()
        numbers[name] += 1
        entry = {"pg_id": name, "process_group": [name, ""], "collective_seq_id": numbers[name], "p2p_seq_id": 0}
        entry |= {"profiling_name": "nccl:all_reduce", "retired": False}
        entries.append((entry, end))  # as in torch: before the launch, and before the event is recorded
        if device.before_launch:
            device.before_launch()
        device.stream.launch(lambda: twins[name].allreduce([torch.zeros(1)]).wait())
        end.record()
        pending.append((entry, end, time.monotonic()))
        done = torch.futures.Future()
        done.set_result(tensors)
        return tensors, c10d._create_work_from_future(done).boxed()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        device.library = torch.library.Library("c10d", "IMPL")
        device.library.impl("allreduce_", all_reduce, "CPU", with_keyset=True, allow_override=True)


def _watchdog(pending, timeout):
    while True:
        time.sleep(0.1)
        try:
            while pending and pending[0][1].query():
                pending.popleft()[0]["retired"] = True
        except Exception as error:
            print("Process group watchdog thread terminated with exception:", error, file=sys.stderr, flush=True)
            os.abort()
        if pending and time.monotonic() - pending[0][2] > timeout:
            os.abort()


def _serve_flight_recorder(entries):
    def dump(request, response):
        states = [entry | {"state": "completed" if end.reached() else "scheduled"} for entry, end in list(entries)]
        response.set_content(json.dumps({"entries": states}).encode(), "application/json")
        response.set_status(200)

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(dump))
    c10d._register_handler("dump_nccl_trace_json", dump)


def _show_to_distobs():
    from distobs.probe.hooks import model_reading, readback
    from distobs.probe.sources import cuda, versions
    from distobs.probe.sources.collectives import source as collectives

    def is_simulated(tensor):
        return getattr(tensor, "_simulated", False)

    # Only the probe sees these tensors as a GPU's.
    base, gpu = torch._C.TensorBase, torch.device("cuda", 0)
    collectives.is_cpu = lambda tensor: not is_simulated(tensor) and base.is_cpu.__get__(tensor)
    model_reading.device = lambda tensor: gpu if is_simulated(tensor) else base.device.__get__(tensor)
    stand_in = SimpleNamespace(
        Event=Event,
        CUDAGraph=torch.cuda.CUDAGraph,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        current_stream=lambda _=None: device.stream,
        memory_stats=lambda _: {},
        get_device_properties=lambda _: SimpleNamespace(uuid="simulated", total_memory=1 << 36),
    )
    cuda.torch = readback.torch = type("torch", (), {"cuda": stand_in, "__getattr__": lambda _, n: getattr(torch, n)})()
    cuda.cuda.hook()
    torch._C._nccl_version, torch._C._nccl_version_suffix = lambda: (2 << 32) + (29 << 16) + 7, lambda: b""
    versions.publish()


def _give_autograd_a_thread():
    engine, pool = torch.autograd.Variable._execution_engine, ThreadPoolExecutor(1, "pt_autograd")

    class Engine:
        def __getattr__(self, name):
            return getattr(engine, name)

        def run_backward(self, *arguments, **keywords):
            return pool.submit(engine.run_backward, *arguments, **keywords).result()

    torch.autograd.Variable._execution_engine = Engine()
