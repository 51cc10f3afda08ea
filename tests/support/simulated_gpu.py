"""A simulated GPU for live gloo jobs: streams are threads, launches return at once, and syncs spin.

It models CUDA's streams, events, graphs and sticky errors; NCCL's ordering, flight recorder and watchdog; autograd's own
thread; and, with `support.nvml`, Xids and throttling. An operation on a marked tensor waits for its peers as NCCL's
would, but moves no data. Unlike torch's, the recorder's dump needs the GIL. Training scripts use only the names in
__all__, and this file needs no other beside it.
"""

import _thread
import collections
import contextlib
import ctypes
import hashlib
import itertools
import json
import os
import queue
import sys
import threading
import time
import warnings
from concurrent.futures import Future
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

__all__ = [
    "Event", "Graph", "Stream", "before_launch", "capture", "current_stream", "fail", "install", "kernel", "on_gpu",
    "stream", "synchronize", "throttle", "unseen_all_reduce", "xid",
]  # fmt: skip

FOREVER = 1e6
QUEUE_DEPTH = 1024
WATCHDOG_SECONDS = 0.1
# A sync returns a sticky error too. Here that takes longer than the watchdog's round, which is the harder case.
SYNC_NOTICES_SECONDS = 1.0
BALLAST = bytes(400_000)
PR_SET_NAME = 15

c10d = torch._C._distributed_c10d
device = SimpleNamespace(streams=[], captures=[], error=None, failed_at=None, before_launch=None, library=None)


class _Thread(threading.local):
    stream = None
    relaxed = False  # its capture mode, which by default forbids queries while any thread captures


this_thread = _Thread()


def install(timeout=600):
    """Call it once every group has been made. The watchdog aborts the process after `timeout` seconds in an operation."""
    Stream()
    nccl = Nccl(timeout)
    nccl.take_over_operators()
    # Handlers can be added from torch 2.10 on. A build with NCCL has this one, which cannot be replaced.
    if hasattr(c10d, "_register_handler") and not torch.distributed.is_nccl_available():
        nccl.serve_flight_recorder()
    threading.Thread(target=nccl.watch, daemon=True).start()
    _give_autograd_a_thread()
    if "distobs.probe.attachment" in sys.modules:
        _show_to_distobs()


def kernel(seconds):
    current_stream().launch(lambda: time.sleep(seconds))


def synchronize():
    """Wait for all that has been launched, as `loss.item()` does in a job with one stream."""
    for each in list(device.streams):
        each.synchronize()


def on_gpu(tensor):
    tensor._simulated = True
    return tensor


def unseen_all_reduce(group):
    """Communication that bypasses torch.distributed: pynccl, DeepEP, a graph's replay."""
    backend = group._get_backend(torch.device("cpu"))
    current_stream().launch(lambda: backend.allreduce([torch.zeros(1)]).wait())


def fail(message):
    """Queue a kernel that leaves a sticky error."""

    def failing():
        time.sleep(0.4)
        device.failed_at = time.monotonic()
        device.error = message
        time.sleep(FOREVER)

    current_stream().launch(failing)


def before_launch(function):
    """Run it on the host inside each later collective call, as NCCL connects lazily there."""
    device.before_launch = function


def xid(code):
    """The driver reports an Xid for this rank's GPU. It fails no kernel: that takes `fail`."""
    with open(_nvml_file("xids"), "a") as file:
        file.write(f"{code} {0xFFFFFFFF}\n")


def throttle(reasons=0x48, megahertz=345):
    """NVML shows this clock, and these bits for why: by default, heat. It slows no kernel."""
    for name, value in (("clock_reasons", reasons), ("sm_mhz", megahertz)):
        with open(_nvml_file(name), "w") as file:
            file.write(str(value))


def _nvml_file(name):
    """The state of this rank's GPU in `support.nvml`. Without that stand-in the machine has no NVML, and nobody hears."""
    folder = os.environ.get("SIMULATED_NVML")
    return os.path.join(folder, os.environ.get("LOCAL_RANK", "0"), name) if folder else os.devnull


def current_stream():
    return this_thread.stream or device.streams[0]


@contextlib.contextmanager
def stream(chosen):
    """As `torch.cuda.stream`."""
    before = this_thread.stream
    this_thread.stream = chosen
    try:
        yield
    finally:
        this_thread.stream = before


@contextlib.contextmanager
def capture(graph):
    """As `torch.cuda.graph`, in the global mode."""
    synchronize()
    with stream(Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


# CUDA


def _spin(done):
    """A sync burns CPU, without the GIL."""
    began = time.monotonic()
    while not done():
        if device.error and time.monotonic() - device.failed_at > SYNC_NOTICES_SECONDS:
            _raise_sticky_error()
        is_long = time.monotonic() - began > 1
        if is_long:
            hashlib.sha256(BALLAST).digest()
        time.sleep(0 if is_long else 0.0005)


def _raise_sticky_error():
    if device.error:
        raise getattr(torch, "AcceleratorError", RuntimeError)(device.error)


def _spoil(graphs):
    for graph in graphs:
        graph.spoilt = True
    if graphs:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _begin_query():
    _raise_sticky_error()
    _spoil([] if this_thread.relaxed else list(device.captures))


class Stream:
    """Runs what is launched on it in order. A launch blocks while the queue is full."""

    def __init__(self):
        self.graph = None  # the one that it captures into
        self._work = queue.SimpleQueue()
        self._counting = threading.Lock()
        self._launched = 0
        self._ran = 0
        device.streams.append(self)
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            try:
                self._work.get()()
            except RuntimeError:  # a lost peer: NCCL's kernel spins on
                time.sleep(FOREVER)
            self._ran += 1

    def launch(self, function):
        _raise_sticky_error()
        if self.graph:
            self.graph.nodes.append(function)
            return
        _spin(lambda: self._launched - self._ran < QUEUE_DEPTH)
        with self._counting:
            self._launched += 1
            self._work.put(function)

    def synchronize(self):
        _spoil([self.graph] if self.graph else [])
        launched = self._launched
        _spin(lambda: self._ran >= launched)

    def query(self):
        _spoil([self.graph] if self.graph else [])
        _begin_query()
        return self._ran >= self._launched

    def wait_event(self, event):
        if event.flag and not event.graph:
            self.launch(event.flag.wait)

    def wait_stream(self, other):
        event = Event()
        event.record(other)
        self.wait_event(event)


class Event:
    """A marker in a stream."""

    def __init__(self, enable_timing=False):
        self.timed = enable_timing
        self.flag = None
        self.graph = None  # the one that it was captured in

    def record(self, stream=None):
        stream = stream or current_stream()
        flag = threading.Event()

        def reach():
            flag.at = time.monotonic()
            flag.set()

        stream.launch(reach)
        self.flag = flag
        self.graph = stream.graph

    def reached(self):
        return self.flag is None or self.flag.is_set()  # as in torch, an event that was never recorded answers true

    def query(self):
        _spoil([self.graph] if self.graph else [])
        _begin_query()
        return self.reached()

    def synchronize(self):
        _spin(self.reached)

    def elapsed_time(self, other):
        if not (self.timed and other.timed and self.flag and other.flag and self.query() and other.query()):
            raise RuntimeError("Both events must be timed, recorded and completed before calculating elapsed time.")
        return (other.flag.at - self.flag.at) * 1000


class Graph:
    """Launches that are captured once. A replay is one launch, of which torch.distributed hears nothing."""

    def __init__(self):
        self.nodes = []
        self.spoilt = False

    def capture_begin(self):
        current_stream().graph = self
        device.captures.append(self)

    def capture_end(self):
        current_stream().graph = None
        device.captures.remove(self)
        if self.spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        current_stream().launch(lambda: [node() for node in self.nodes])


def _give_autograd_a_thread():
    engine = torch.autograd.Variable._execution_engine
    passes = queue.SimpleQueue()

    def run(done, callers_stream, arguments, keywords):
        try:
            with stream(callers_stream):
                done.set_result(engine.run_backward(*arguments, **keywords))
        except BaseException as error:
            done.set_exception(error)

    def serve():
        ctypes.CDLL(None).prctl(PR_SET_NAME, b"pt_autograd_0", 0, 0, 0)
        while True:
            run(*passes.get())

    _thread.start_new_thread(serve, ())  # like torch's, it is unknown to `threading`

    class Engine:
        def __getattr__(self, name):
            return getattr(engine, name)

        def run_backward(self, *arguments, **keywords):
            if torch._C._current_graph_task_id() != -1:  # a re-entrant pass stays on its thread
                return engine.run_backward(*arguments, **keywords)
            passes.put((done := Future(), current_stream(), arguments, keywords))
            return done.result()

    torch.autograd.Variable._execution_engine = Engine()


# NCCL, as ProcessGroupNCCL drives it

# operator: (its name in the recorder, its input, its output)
OPERATORS = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("allreduce_coalesced", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("_all_gather_base", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("_reduce_scatter_base", 1, 0),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all", 1, 0),
    "send": ("send", 0, 0),
    "recv_": ("recv", 0, 0),
}
DTYPES = {torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16", torch.int64: "Long"}
CUDA_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def _pass_to_gloo(operator, group, arguments):
    """We have taken the place of the CPU's kernel. CUDA's is the same but for the back end that it asks the group for.

    `torch.library.get_kernel` would keep the GIL, and so deadlock with gloo's thread when that drops a tensor.
    """
    if torch.device("cuda") not in group._device_types:
        gloo = group._get_backend(torch.device("cpu"))
        group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return getattr(torch.ops.c10d, operator).default._handle.redispatch_boxed(CUDA_KERNELS, *arguments)


def _flatten(value):
    return [tensor for item in value for tensor in _flatten(item)] if isinstance(value, list) else [value]


def _batch_size():
    """How many transfers the enclosing `batch_isend_irecv` has. gloo cannot coalesce, so torch does not tell us."""
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "batch_isend_irecv":
        frame = frame.f_back
    return len(frame.f_locals["p2p_op_list"]) if frame else 0


def _replace_beneath_wrappers(owner, name, make):
    """Stand in for the native method itself, under whatever wrappers a tool has put around it."""
    outer = None
    inner = getattr(owner, name)
    while hasattr(inner, "__wrapped__"):
        outer, inner = inner, inner.__wrapped__
    if outer is None:
        setattr(owner, name, make(inner))
    else:
        next(cell for cell in outer.__closure__ if cell.cell_contents is inner).cell_contents = make(inner)


class Communicator:
    """Its kernels run in the order of their launch, on whichever streams. Asynchronous ones get a stream of its own."""

    def __init__(self):
        self._stream = None
        self._last = Event()
        self._last_stream = None

    def launch(self, function, end, asynchronous):
        chosen = callers = current_stream()
        if callers.graph:
            callers.launch(function)
            return
        if asynchronous:
            chosen = self._stream = self._stream or Stream()
            chosen.wait_stream(callers)
        if chosen is not self._last_stream:
            chosen.wait_event(self._last)
        chosen.launch(function)
        end.record(chosen)
        self._last = end
        self._last_stream = chosen


class Group:
    """The "cuda:nccl" half of a process group, which numbers its operations by itself. A twin gloo group does the waiting."""

    def __init__(self, group, number):
        self.number = number
        self.name = group.group_name
        self.description = group.group_desc
        self.rank = group.rank()
        self.members = dist.get_process_group_ranks(group)
        self.store = dist.PrefixStore("simulated" + self.name, dist.distributed_c10d._get_default_store())
        self.twin = c10d.ProcessGroupGloo(self.store, self.rank, group.size())
        self.communicator = Communicator()
        self.pairs = {}
        self.batch = []
        self.collectives = 0
        self.transfers = 0
        self.status = dict.fromkeys([f"last_{each}_collective" for each in ("enqueued", "started", "completed")], "-1")

    def pair(self, peer):
        """Single transfers have a communicator for each pair. Making it blocks the host until the peer comes."""
        if peer not in self.pairs:
            self.store.set(f"{self.rank} meets {peer}", "")
            while not self.store.check([f"{peer} meets {self.rank}"]):
                time.sleep(0.01)
            self.pairs[peer] = Communicator()
        return self.pairs[peer]


class Nccl:
    """The operators on marked tensors, with the flight recorder and the watchdog."""

    def __init__(self, timeout):
        self.timeout = timeout
        self.rank = dist.get_rank()
        known = [group for group in dist.distributed_c10d._world.pg_group_ranks if not isinstance(group, int)]
        self.groups = {group.group_name: Group(group, number) for number, group in enumerate(known)}
        self.entries = collections.deque(maxlen=2000)
        self.record_ids = itertools.count()
        self.pending = []
        self.works = collections.OrderedDict()  # by id, each with its end

    def take_over_operators(self):
        def waiting(original):
            def wait(work, *arguments, **keywords):
                if id(work) in self.works:
                    current_stream().wait_event(self.works[id(work)][1])  # the host goes on
                return original(work, *arguments, **keywords)

            return wait

        _replace_beneath_wrappers(dist.Work, "wait", waiting)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            device.library = torch.library.Library("c10d", "IMPL")
            for operator, description in OPERATORS.items():
                kernel = self._make_kernel(operator, *description)
                device.library.impl(operator, kernel, "CPU")

    def _make_kernel(self, operator, name, input_at, output_at):
        schema = getattr(torch.ops.c10d, operator).default._schema
        parameters = [argument.name for argument in schema.arguments]

        def kernel(*arguments):
            inputs = _flatten(arguments[input_at])
            outputs = _flatten(arguments[output_at])
            given = dict(zip(parameters, arguments, strict=False))
            if not any(getattr(tensor, "_simulated", False) for tensor in inputs + outputs):
                return _pass_to_gloo(operator, dist.ProcessGroup.unbox(given["process_group"]), arguments)
            group = self.groups[dist.ProcessGroup.unbox(given["process_group"]).group_name]
            if name in ("send", "recv"):
                end = self._transfer(group, name, given.get("dst", given.get("src")), inputs)
            else:
                asynchronous = given.get("async_op", True)
                if hooks := _hooks_of(given["process_group"]):
                    hooks.before(_hook_arguments(operator, inputs, outputs, given))
                end = self._collective(group, name, inputs, outputs, asynchronous)
                if hooks:
                    hooks.after(None)
            work = self._work(end, outputs).boxed()
            return (arguments[0], work) if len(schema.returns) == 2 else work

        kernel.__code__ = kernel.__code__.replace(co_filename="<c10d>")  # torch's is C++, and no part of the script
        return kernel

    def _work(self, end, outputs):
        done = torch.futures.Future()
        done.set_result(outputs)
        work = c10d._create_work_from_future(done)
        if end is not None:
            self.works[id(work)] = (work, end)
            if len(self.works) > 4 * QUEUE_DEPTH:
                self.works.popitem(last=False)
        return work

    def _collective(self, group, name, inputs, outputs, asynchronous):
        group.collectives += 1
        end = Event()
        entry = self._note(group, name, inputs, outputs, end)
        self._launch(group, group.communicator, [lambda: group.twin.allreduce([torch.zeros(1)])], entry, asynchronous)
        return end if asynchronous else None

    def _transfer(self, group, direction, peer, tensors):
        def post():
            return getattr(group.twin, direction)([torch.zeros(1)], peer, 0)  # NCCL ignores tags

        name = f"{direction} {group.rank}{'->' if direction == 'send' else '<-'}{peer}"
        end = Event()
        if not (size := _batch_size()):
            communicator = group.pair(peer)
            group.transfers += 1
            self._launch(group, communicator, [post], self._note(group, name, tensors, tensors, end), True)
            return end
        # A batch is one kernel with one number. Its members' entries have no events: a closing entry stands for them.
        group.transfers += not group.batch
        group.batch.append(post)
        self._note(group, name, tensors, tensors, None)
        if len(group.batch) < size:
            return None
        posts, group.batch = group.batch, []
        self._launch(group, group.communicator, posts, self._note(group, "coalesced", [], [], end), True)
        return end

    def _note(self, group, name, inputs, outputs, end):
        """As in torch, the entry is made before the launch, and so before its event is recorded."""
        entry = {
            "pg_id": group.number,
            "process_group": [group.name, group.description],
            "collective_seq_id": group.collectives,
            "p2p_seq_id": group.transfers,
            "is_p2p": name.startswith(("send", "recv", "coalesced")),
            "profiling_name": f"nccl:{name}",
            "time_created_ns": time.time_ns(),
            "timeout_ms": int(self.timeout * 1000),
            "thread_id": str(threading.get_ident()),
            "thread_name": threading.current_thread().name,
            "retired": False,
        }
        for side, tensors in (("input", inputs), ("output", outputs)):
            entry[f"{side}_sizes"] = [list(tensor.shape) for tensor in tensors]
            entry[f"{side}_dtypes"] = [DTYPES.get(tensor.dtype, "Byte") for tensor in tensors]
        noted = SimpleNamespace(fields=entry, end=end, group=group, launched_at=None)
        if not current_stream().graph:
            entry["record_id"] = next(self.record_ids)
            self.entries.append(noted)
        return noted

    def _launch(self, group, communicator, posts, entry, asynchronous):
        def run():
            for work in [post() for post in posts]:
                work.wait(timedelta(seconds=FOREVER))

        if device.before_launch:
            device.before_launch()
        communicator.launch(run, entry.end, asynchronous)
        if not current_stream().graph:
            entry.launched_at = time.monotonic()
            group.status["last_enqueued_collective"] = self._number_of(entry)
            self.pending.append(entry)

    @staticmethod
    def _number_of(entry):
        return str(entry.fields["p2p_seq_id" if entry.fields["is_p2p"] else "collective_seq_id"])

    def watch(self):
        """torch's watchdog sleeps for a further minute between a timeout and its abort; this one does not."""
        this_thread.relaxed = True
        while True:
            time.sleep(WATCHDOG_SECONDS)
            for entry in list(self.pending):
                try:
                    is_complete = entry.end.query()
                except RuntimeError as error:
                    self._abort(entry.group, str(error))
                if is_complete:
                    entry.fields["retired"] = True
                    entry.group.status["last_completed_collective"] = self._number_of(entry)
                    self.pending.remove(entry)
                elif time.monotonic() - entry.launched_at > self.timeout:
                    work = f"WorkNCCL(SeqNum={self._number_of(entry)}, Timeout(ms)={entry.fields['timeout_ms']})"
                    self._abort(
                        entry.group, f"[Rank {entry.group.rank}] Watchdog caught collective operation timeout: {work}"
                    )

    def _abort(self, group, reason):
        prefix = (
            f"[rank{self.rank}]:[E{time.strftime('%m%d %H:%M:%S').lstrip('0')}.000000000 ProcessGroupNCCL.cpp:2068]"
        )
        where = f"[PG ID {group.number} PG GUID {group.name}({group.description}) Rank {group.rank}]"
        os.write(2, f"{prefix} {where} Process group watchdog thread terminated with exception: {reason}\n".encode())
        os.abort()

    def serve_flight_recorder(self):
        def state_of(entry):
            is_complete = entry.fields["retired"] or (entry.end is not None and entry.end.query())
            return "completed" if is_complete else "scheduled"

        def dump(request, response):
            document = {
                "version": "2.10",
                "pg_config": {
                    name: {"name": name, "desc": group.description, "ranks": str(group.members)}
                    for name, group in self.groups.items()
                },
                "pg_status": {str(group.number): group.status for group in self.groups.values()},
            }
            if request.get_param("includecollectives") != "false":
                entries = [entry.fields | {"state": state_of(entry)} for entry in list(self.entries)]
                only_active = request.get_param("onlyactive") == "true"
                if entries := [entry for entry in entries if not (only_active and entry["state"] == "completed")]:
                    document["entries"] = entries
            response.set_content(json.dumps(document).encode(), "application/json")
            response.set_status(200)

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dump))  # torch would drop it at exit, without the GIL
        c10d._register_handler("dump_nccl_trace_json", dump)


# The one place at which it stands in for a real GPU


def uuid():
    return f"{int(os.environ.get('LOCAL_RANK', 0)):08x}-0000-4000-8000-000000000000"


def _hooks_of(boxed_group):
    """From torch 2.14 on, an operator calls its group's hooks. torch does not give those out, so distobs is asked."""
    source = sys.modules.get("distobs.probe.sources.collectives.source")
    registry = source and source.collectives.group_hooks
    return registry and registry.by_id.get(id(dist.ProcessGroup.unbox(boxed_group)))


def _hook_arguments(operator, inputs, outputs, given):
    arguments = c10d.PreHookArgs()
    arguments.name = getattr(
        c10d.HookOpName, operator.strip("_").removesuffix("_base").removesuffix("_coalesced").upper()
    )
    arguments.async_op = given.get("async_op", True)
    arguments.input_tensors = inputs
    arguments.output_tensors = outputs
    arguments.root = given.get("root_rank", -1)
    return arguments


def _show_to_distobs():
    from distobs.probe.attachment import attachment
    from distobs.probe.hooks import device as interface
    from distobs.probe.hooks import torch_requirements
    from distobs.probe.sources import versions
    from distobs.probe.sources.cuda.source import cuda
    from distobs.probe.sources.steps import backward
    from distobs.probe.sources.steps.source import steps

    gpu = torch.device("cuda", 0)
    plain = interface.Runtime

    class Runtime(plain):
        """Only the probe sees marked tensors as a GPU's."""

        poll_seconds = interface.DriverRuntime.poll_seconds

        def is_cpu(self, tensor):
            return not getattr(tensor, "_simulated", False) and plain.is_cpu(tensor)

        def device_of(self, tensor):
            return gpu if getattr(tensor, "_simulated", False) else plain.device_of(tensor)

        def is_initialized(self):
            return True

        def is_capturing(self):
            return current_stream().graph is not None

        def graph_types(self):
            return [Graph]

        def stream_type(self):
            return Stream

        def nccl_version(self):
            return "2.29.7"

        def has_two_back_ends(self, group):
            return True

        def only_device_in_use(self):
            return gpu

        def is_failure_of_gpu(self, error):
            return str(error) == device.error

        def identity(self, _):
            return interface.Identity(uuid(), 1 << 36)

        def memory_stats(self, _):
            return {}

        def current_stream(self, _):
            return current_stream()

        def default_stream(self, _):
            return device.streams[0]

        def new_event(self, timed=False):
            return Event(timed)

        def allow_queries_during_captures(self):
            this_thread.relaxed = True

    interface.runtime = Runtime()
    if cuda.on:
        cuda.hook()
    if steps.installed:  # torch's engine changes threads beneath `run_backward`, where ours does it above
        backward.hook_engine(type(torch.autograd.Variable._execution_engine))
    versions.publish()
    attachment.publish_identity({"absent": torch_requirements.absent_features()})  # it has NCCL's recorder now
