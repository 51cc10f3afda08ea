"""Drivers for the tests' Ray, started with the commands of docs/ray.md."""

import json
import re
import shlex
import subprocess

from support.jobs import PATIENT, TESTS

PAGE = (TESTS.parent / "docs" / "ray.md").read_text()
COMMANDS = [line for block in re.findall(r"```sh\n(.*?)```", PAGE, re.S) for line in block.splitlines()]
NODES_OWN = "/dev/shm/runs"  # the same path on every node, and another folder
PRELUDE = """\
import os, socket, sys, time
import ray

def reached(name, **facts):
    from support.steering import reached
    os.chdir(FOLDER)
    reached(name, **facts)

def gate(name):
    while not os.path.exists(f"{FOLDER}/{name}.gate"):
        time.sleep(0.05)

def train(steps, together=True):
    import torch
    model = torch.nn.Linear(4, 1)
    model = torch.nn.parallel.DistributedDataParallel(model) if together else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()

class Member:
    def join(self, rank, size, address):
        import torch.distributed as dist
        dist.init_process_group("gloo", init_method=f"tcp://{address}", rank=rank, world_size=size)

    def run(self, work, *arguments):
        return work(*arguments)

@ray.remote(num_cpus=0)
class Policy(Member):
    pass

@ray.remote(num_cpus=0)
class Critic(Member):
    pass

def group(kind, port, nodes):
    actors = [kind.options(resources={f"node:10.99.0.{node + 1}": 0.001}).remote() for node in nodes]
    address = f"10.99.0.{nodes[0] + 1}:{port}"
    ray.get([actor.join.remote(rank, len(nodes), address) for rank, actor in enumerate(actors)])
    return actors

def each(actors, work, *arguments):
    return ray.get([actor.run.remote(work, *arguments) for actor in actors])
"""


def documented(start):
    command = next(line for line in COMMANDS if line.startswith(start))
    return shlex.split(command, comments=True)


def launch(ray, folder, source, command=None, **options):
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*.log\n")
    prelude = f"FOLDER = {str(folder)!r}\n{PRELUDE}"
    command = command or documented("distobs run ")
    return ray.launch(source, command, folder=folder, watched=False, prelude=prelude, **PATIENT | options)


def on_node(job, *command):
    """A command of distobs on the job's node."""
    return subprocess.run([*job.host.prefix, *map(str, command)], env=job.env, capture_output=True, text=True)


def announced(job, group):
    return job.until(lambda: re.findall(rf"distobs: \[{group}\] watching \d ranks? at (\S+)", job.log), group)


def recorded(job):
    return json.loads(on_node(job, "distobs", "runs", "--json").stdout)["runs"]


def fetch(ray, url, path):
    """From the node that serves it, which needs no token."""
    node, port = re.fullmatch(r"http://node(\d):(\d+)", url).groups()
    return ray.nodes[int(node)].http(f"http://127.0.0.1:{port}{path}").text


def submission(name, *variables):
    command = documented("ray job submit")
    end = command.index("--")
    return [*command[:end], f"--submission-id={name}", "--", "env", *variables, *command[end + 1 :]]
