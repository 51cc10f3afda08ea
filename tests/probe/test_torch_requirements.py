"""torch's private interfaces: each one is taken away in turn, and what is put in their place is called as they are."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import distobs.probe
from distobs.probe.hooks.torch_requirements import PROFILER_NEEDS
from distobs.probe.sources.loading import import_source
from distobs.source_list import SOURCES
from support.jobs import Job

NEEDS = {listed.name: import_source(listed).needs for listed in SOURCES}
PATHS = sorted({path for paths in NEEDS.values() for path in paths})
# Importing torch is what costs, so one process does it, and forks a rank for each interface. They share an agent.
SCRIPT = """
import functools, inspect, tempfile, torch._dynamo
import distobs
from distobs.protocol import layout
from distobs.probe.shm.recorder import recorder
from distobs.probe.session import session
from distobs.probe.attachment import attachment

def start_without(path):
    # torch itself needs most of them, so it gets each back, as if under another name.
    *above, name = path.split(".")
    owner = functools.reduce(getattr, above, torch)
    if above[0] == "ops":  # it would be looked up again
        owner, name = torch.ops, above[1]
        kept = getattr(owner, name)
        setattr(owner, name, None)
    else:
        kept = vars(owner)[name]
        delattr(owner, name)
    distobs.start()
    setattr(owner, name, kept)

def renamed_arguments():
    found, wrappers = [], 0
    for function in filter(inspect.isfunction, __import__("gc").get_objects()):
        original = getattr(function, "__wrapped__", None)
        if "/distobs/probe/" in function.__code__.co_filename and inspect.isfunction(original):
            code, wrappers = function.__code__, wrappers + 1
            ours, theirs = code.co_varnames[: code.co_argcount], tuple(inspect.signature(original).parameters)
            if ours[code.co_posonlyargcount :] != theirs[code.co_posonlyargcount : len(ours)]:
                found.append(function.__qualname__)
    return {"wrappers": wrappers, "renamed": found}

def rank(number, path):
    os.environ.update(RANK=str(number), WORLD_SIZE=str(len(PATHS) + 1), LOCAL_RANK=str(number))
    os.dup2((said := tempfile.TemporaryFile()).fileno(), 2)
    start_without(path) if path else distobs.start()
    torch.manual_seed(0)
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for inputs in torch.utils.data.DataLoader(torch.ones(12, 16), batch_size=4):
        (loss := model(inputs).sum()).backward()
        optimizer.step()
    reached(
        "trained", path=path, loss=loss.item(), steps=recorder.cells[layout.STEPS], blind=attachment.identity["blind"],
        off=[name for name, source in session.sources.items() if not source.on],
        said=os.pread(said.fileno(), 10_000, 0).decode(), **({} if path else renamed_arguments()),
    )
    gate()

for number, path in enumerate(["", *PATHS]):
    if not os.fork():
        try:
            rank(number, path)
        except BaseException:
            __import__("traceback").print_exc(file=sys.stdout)
            reached("trained", path=path)
        os._exit(0)
gate()
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    source = f"PATHS = {PATHS!r}\n{SCRIPT}"
    folder = tmp_path_factory.mktemp("interfaces")
    job = Job(folder, source, watched=False, PMIX_NAMESPACE=str(folder), DISTOBS_HANG_AFTER="3600")
    try:
        said = {each["path"]: each for each in job.reached("trained", len(PATHS) + 1)}
        assert "Traceback" not in job.log, job.log
        return said
    finally:
        job.close()


def warnings(rank):
    return [line for line in rank["said"].splitlines() if "distobs: warning" in line]


def test_this_torch_has_them_all(ranks):
    assert (ranks[""]["off"], warnings(ranks[""]), ranks[""]["steps"]) == ([], [], 3)


@pytest.mark.parametrize("path", PATHS)
def test_only_the_sources_that_need_it_turn_off_with_one_warning(ranks, path):
    rank, needy = ranks[path], sorted(source for source, paths in NEEDS.items() if path in paths)
    assert sorted(rank["off"]) == rank["blind"] == needy
    (warning,) = warnings(rank)
    assert all(word in warning for word in (f"torch.{path},", *needy))
    assert (rank["loss"], rank["steps"]) == (ranks[""]["loss"], 0 if "steps" in needy else 3)


def test_every_private_name_that_the_probe_spells_out_is_listed():
    # The last three are used only where present. Without the raw stream, the cuda source turns off at its first use.
    listed = " ".join([*PATHS, *PROFILER_NEEDS, "_nccl_version", "_inductor", "_cuda_getCurrentRawStream"])
    unlisted = set()
    for file in Path(distobs.probe.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and re.fullmatch(
                r"(torch|dist|c10d)(\.\w+)*\._[A-Za-z]\w*", ast.unparse(node)
            ):
                unlisted |= set() if re.search(rf"\b{node.attr}\b", listed) else {f"{file.name}: {ast.unparse(node)}"}
    assert not unlisted


def test_a_wrapper_takes_the_keywords_of_what_it_wraps(ranks):
    """Lightning, for one, calls `DistributedDataParallel(module=...)`."""
    assert (ranks[""]["wrappers"] >= 8, ranks[""]["renamed"]) == (True, [])


def run_dormant(before="", after=""):
    script = f"""if True:
        import os, sys, torch
        from distobs.probe.session import session
        {before}
        session.boot()
        session.torch_imported()
        {after}
    """
    return subprocess.run([sys.executable, "-c", script], env={}, capture_output=True, text=True, check=True)


@pytest.mark.slow
def test_a_process_that_is_no_rank_imports_only_the_sources_that_watch_it():
    done = run_dormant(after="print(*sys.modules)")
    loaded = {name.removeprefix("distobs.probe.sources.") for name in done.stdout.split()}
    assert {"groups", "steps"} <= loaded
    assert (loaded & {"exits", "handlers", "overhead"}, done.stderr) == (set(), "")


@pytest.mark.slow
def test_the_warning_also_names_sources_that_are_disabled_or_not_yet_wanted():
    done = run_dormant(before="os.environ['DISTOBS_DISABLE'] = 'numerics'; del torch._C._current_graph_task_id")
    (warning,) = done.stderr.splitlines()
    assert (
        "has no torch._C._current_graph_task_id, so the steps, collectives, numerics, updates, batches, gradients and work sources are off"
        in warning
    )
