"""Workers that something other than Ray keeps alive. Each job has two ranks, and its driver is given as `call`."""

import json

import pytest

from support.jobs import NO_STRAGGLERS, RELEASE_PYTHON, torchrun_of_release

WORK = """
import concurrent.futures, gc, multiprocessing, queue, threading, weakref
from support.ports import free_port

held = {}

def join(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    held["model"], held["optimizer"] = toy.ddp()
    held["batches"] = iter(toy.batches())

def train(steps):
    for _ in range(steps):
        toy.train_step(held["model"], held["optimizer"], next(held["batches"]))

def fail():
    activations = torch.ones(3)
    held["activations"] = weakref.ref(activations)
    raise ValueError("a bad batch")  # raises

def is_freed():
    gc.collect()
    return held["activations"]() is None

def hang():
    threading.Event().wait()  # hangs

fork = multiprocessing.get_context("fork")
"""
# Each has `start(rank)`, whose result has `call(function, *arguments)` and `close()`. A call gives what waits for it.
PROCESS_POOL = """
class start:
    def __init__(self, rank):
        self.pool = fork.Pool(1)
        self.close = self.pool.terminate
    def call(self, function, *arguments):
        return self.pool.apply_async(function, arguments).get
"""
EXECUTOR = """
class start:
    def __init__(self, rank):
        self.pool = concurrent.futures.ProcessPoolExecutor(1, fork)
        self.close = self.pool.shutdown
    def call(self, function, *arguments):
        return self.pool.submit(function, *arguments).result
"""
PIPE_CLIENT = """
class start:
    def __init__(self, rank):
        self.pipe, theirs = fork.Pipe()
        self.process = fork.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        self.close = self.process.terminate
    def call(self, function, *arguments):
        self.pipe.send((function, arguments))
        return self.result
    def result(self):
        worked, value = self.pipe.recv()
        if not worked:
            raise ValueError(value)
        return value
"""
COMMAND_LOOP = """
def serve(pipe):
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except Exception as error:
            pipe.send((False, repr(error)))
"""
THREAD_POOL = """
def serve(pipe):
    pool = concurrent.futures.ThreadPoolExecutor(2)
    def reply(future):
        pipe.send((False, "failed") if future.exception() else (True, future.result()))
    while True:
        function, arguments = pipe.recv()
        pool.submit(function, *arguments).add_done_callback(reply)
"""
DRIVERS = {
    "process pool": PROCESS_POOL,
    "executor": EXECUTOR,
    "command loop": COMMAND_LOOP + PIPE_CLIENT,
    "thread pool": THREAD_POOL + PIPE_CLIENT,
}
START = """
import contextlib
workers, port = [start(0), start(1)], free_port()
def wait(*results):
    for result in results:
        result()
wait(*[worker.call(join, rank, port) for rank, worker in enumerate(workers)])
wait(*[worker.call(train, 10) for worker in workers])
"""
END = """
for worker in workers:
    worker.close()
"""


@pytest.fixture
def drive(launch):
    def start(driver, source, **settings):
        return launch(WORK + DRIVERS[driver] + START + source + END, [RELEASE_PYTHON, "train.py"], **settings)

    return start


def states(job):
    return "".join(node["states"] for node in job.get("/api/v1/overview").json()["nodes"])


def lines_of(finding):
    return [place["text"].rpartition("# ")[2] for place in finding["where"] if place["file"].endswith("train.py")]


def report(job):
    job.wait()
    assert not job.warnings()
    return json.loads(job.cli("report", "--json", job.folder / "out").stdout)


RAISES_AND_RECOVERS = """
gate("rested")
waiting = workers[0].call(train, 5)
with contextlib.suppress(ValueError):
    wait(workers[1].call(fail))
gate("told")
assert workers[1].call(is_freed)()
wait(waiting, workers[1].call(train, 5))
"""


@pytest.mark.parametrize("driver", DRIVERS)
def test_an_exception_that_peers_wait_for_is_the_cause_until_training_goes_on(drive, driver):
    job = drive(driver, RAISES_AND_RECOVERS, **NO_STRAGGLERS)
    job.metrics(lambda metrics: metrics.per_rank("steps_total") == [10, 10])
    job.until(lambda: states(job) == "ii", "the rest")
    job.open_gate("rested")
    finding = job.finding("rank_died", cause="exception", ranks=[1], waiting_ranks=[0])
    assert finding["summary"] == "Rank 1 raised ValueError: a bad batch (step 11)."
    assert lines_of(finding)[0] == "raises"
    job.open_gate("told")
    assert job.wait() == 0, job.log
    ended = report(job)
    assert (ended["state"], ended["steps"]) == ("finished", 15)


def test_a_worker_that_is_ended_in_the_callback_that_has_replied_has_finished(launch):
    lingers = THREAD_POOL.replace("    while True:", "        hang()\n    while True:")
    job = launch(WORK + lingers + PIPE_CLIENT + START + "gate()" + END, [RELEASE_PYTHON, "train.py"], **NO_STRAGGLERS)
    job.metrics(lambda metrics: metrics.per_rank("steps_total") == [10, 10])
    job.until(lambda: states(job) == "ii", "the rest")
    job.open_gate()
    assert report(job)["state"] == "finished"


def test_an_exception_that_ends_the_driver_fails_the_run(drive):
    ended = report(drive("process pool", "wait(workers[1].call(fail))", **NO_STRAGGLERS))
    assert ended["state"] == "failed"
    assert [(each["cause"], each["ranks"], lines_of(each)) for each in ended["findings"][-1:]] == [
        ("exception", [1], ["raises"])
    ]


TAKES_TURNS = """
with contextlib.suppress(ValueError):
    wait(workers[1].call(fail))
wait(*[worker.call(train, 10) for worker in workers])
gate("rested")
wait(*[worker.call(time.sleep, 1) for worker in workers])
wait(*[worker.call(train, 10) for worker in workers])
gate("seen")
wait(workers[1].call(hang))
"""


def test_idle_workers_are_healthy_for_any_time_and_a_hang_in_a_call_is_not(drive):
    job = drive("process pool", TAKES_TURNS, DISTOBS_HANG_AFTER="7", **NO_STRAGGLERS)

    def has_rested():
        ranks = job.get("/api/v1/ranks").json()["ranks"]
        return [(rank.get("steps"), rank.get("idle_seconds", 0) > 9) for rank in ranks] == [(20, True)] * 2

    job.until(has_rested, "a rest beyond HANG_AFTER")
    assert job.verdict()["status"] == "healthy" and not job.metrics().find("finding")
    assert "2 idle (i)" in job.cli("top", "--once", job.url).stdout
    assert "Ranks 0-1 (2 ranks): idle, between calls" in job.cli("stacks", job.url).stdout
    assert "Ranks 0-1 are idle, between calls." in job.get("/stacks").text
    assert "idle for" in job.get("/").text
    job.open_gate("rested")
    job.metrics(lambda metrics: metrics.per_rank("steps_total") == [30, 30])
    books = job.get("/api/v1/report").json()
    assert books["parts"]["other"]["idle"] > 7 and books["seconds"]["stalled"] == 0 and not books["findings"]
    job.open_gate("seen")
    stalled = job.finding("job_stalled", cause="blocked", ranks=[1], waiting_ranks=[])
    assert lines_of(stalled)[0] == "hangs"


PREFETCHING = """
import queue, threading
from concurrent.futures import ThreadPoolExecutor

def make_step(model, optimizer):
    def train_step(batch):
        toy.train_step(model, optimizer, batch)
    return train_step

def main(options):
    toy.join()
    step, pool, batches = make_step(*toy.ddp()), ThreadPoolExecutor(1), queue.Queue(2)
    kind = getattr(queue, options.get("kind", "Queue"))
    threading.Thread(target=lambda: [batches.put({{"batch": each}}) for each in toy.batches(10)]).start()
    while True:
        batch = batches.get()  # starves
        {call}

main({{}})
"""


@pytest.mark.parametrize("call", ["step(**batch)", "pool.submit(step, **batch).result()"])
def test_a_script_that_waits_for_its_own_queue_of_batches_is_no_idle_worker(launch, call):
    job = launch(PREFETCHING.format(call=call), torchrun_of_release(2), DISTOBS_HANG_AFTER="5", **NO_STRAGGLERS)
    job.metrics(lambda metrics: metrics.per_rank("steps_total") == [10, 10])
    assert job.finding("job_stalled", ranks=[0, 1], severity="critical")
    assert "i" not in states(job)
