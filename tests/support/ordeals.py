"""A job that trains until it is told to end, what it computes without distobs, and what is done to distobs meanwhile."""

import contextlib
import itertools
import os
import random
import signal
import tempfile
import threading
import time

import requests

from distobs.web.registry import PAGES
from support.jobs import PATIENT, Job, torchrun

# Each attempt starts afresh, so the weights depend on the world size and the number of steps alone.
TRAIN = """
import hashlib
if os.environ.get("REFUSE_PTRACE"):
    import ctypes
    ctypes.CDLL(None).prctl(4, 0)  # not dumpable
rank = toy.join()
model, optimizer = toy.ddp()
data, done, weights = torch.Generator().manual_seed(rank), torch.zeros(1), {}
steps, last = 0, int(os.environ.get("STEPS", 0))
while not done:
    inputs = torch.randn(8, 16, generator=data)
    toy.train_step(model, optimizer, (inputs, inputs.sin().sum(1, keepdim=True)))
    steps += 1
    done += steps == last or os.path.exists("end.gate")
    dist.all_reduce(done)
    if last or done:
        weights[steps] = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
    else:
        time.sleep(0.1)  # each step
reached("done", steps=steps, weights=weights)
dist.barrier()
dist.destroy_process_group()
"""
EVERY_PAGE = [
    *("/", "/metrics", "/node/metrics", "/sd", "/timeline", "/incidents", "/ranks/0", "/ranks/1", "/ranks/1/stacks"),
    *(f"/api/v1/{name}" for name in ("diagnosis", "overview", "status", "ranks", "stacks", "incident")),
    *(f"/{name}" for name in PAGES),
]
_unwatched = {}


def weights_without_distobs(steps):
    """Of two ranks."""
    if str(steps) not in _unwatched:
        with tempfile.TemporaryDirectory() as folder:
            job = Job(folder, TRAIN, torchrun(2), watched=False, STEPS=str(max(steps, 600)))
            with contextlib.closing(job):
                assert job.wait() == 0, job.log
                _unwatched.update(job.reached("done")[0]["weights"])
    return _unwatched[str(steps)]


def static(node, nodes=2, ranks=1):
    return torchrun(ranks, "--nnodes", str(nodes), "--node-rank", str(node), "--master-addr", "node0")


def start(network, nodes=2, source=TRAIN, **options):
    return [network.launch(node, source, static(node, nodes), **PATIENT | options) for node in range(nodes)]


def watched(aggregator, ranks=2):
    """Waits until every rank is up and is seen to go on, and nothing is found. Returns the metrics."""

    def all_up(metrics):
        return metrics.per_rank("rank_up") == [1] * ranks and len(metrics.per_rank("steps_total")) == ranks

    before = max(aggregator.metrics(all_up).per_rank("steps_total"))
    aggregator.until(lambda: aggregator.diagnosis()["status"] == "healthy", "a healthy verdict")
    return aggregator.metrics(lambda metrics: all_up(metrics) and min(metrics.per_rank("steps_total")) > before)


def assert_ends_as_without_distobs(jobs):
    """Returns the number of steps."""
    for job in jobs:
        job.finish()
    first, second = jobs[0].reached("done", 2)
    steps = first["steps"]
    assert first["weights"] == second["weights"] == {str(steps): weights_without_distobs(steps)}
    return steps


def strike(jobs, times, seed):
    """Kills or stops the agents at random moments, also while they start or recover. Yields after each time."""
    chance = random.Random(seed)
    for _ in range(times):
        job, how = chance.choice(jobs), chance.choice([signal.SIGKILL, signal.SIGSTOP])
        time.sleep(chance.uniform(0, 2))
        agent = max(job.until(job.agents, "an agent"))
        pause = chance.choice([0.1, 0.5, 2, 8])
        with contextlib.suppress(ProcessLookupError):
            os.kill(agent, how)
            if how == signal.SIGSTOP:
                time.sleep(pause)
                os.kill(agent, signal.SIGCONT)
        yield job, how


@contextlib.contextmanager
def polling(jobs, paths, clients=2, pause=0.0):
    """Asks each job for the paths, round and round. Gives the set of those answered, and a list of server errors."""
    answered, errors, stop = set(), [], threading.Event()

    def poll(job, seed):
        for path in itertools.cycle(random.Random(seed).sample(paths, len(paths))):
            if stop.wait(pause):
                return
            try:
                reply = job.host.http(job.url + path)
            except requests.RequestException:
                stop.wait(0.1)
                continue
            if reply.status_code == 500:
                errors.append((path, reply.text))
            elif reply.ok:
                answered.add(path)

    threads = [threading.Thread(target=poll, args=each) for each in zip(jobs * clients, itertools.count())]
    for thread in threads:
        thread.start()
    try:
        yield answered, errors
    finally:
        stop.set()
        for thread in threads:
            thread.join()
