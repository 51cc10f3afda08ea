"""Fuzzes our own parsers with atheris, one at a time. Exits with 1 if it finds anything."""

import argparse
import importlib
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fuzz import trees

# The function that takes an input, its module, and the function that gives valid inputs.
TARGETS = {
    "rank_files": ("rank_files", "seeds"),
    "messages": ("evidence", "message_seeds"),
    "replies": ("replies", "seeds"),
    "bundles": ("evidence", "bundle_seeds"),
    "flight_recorders": ("evidence", "recording_seeds"),
    "logs": ("logs", "seeds"),
    "run_records": ("run_records", "seeds"),
    "filters": ("texts", "filter_seeds"),
    "rank_ranges": ("texts", "range_seeds"),
    "dump_names": ("texts", "name_seeds"),
}
MAX_INPUT_SECONDS = 5  # of CPU
MAX_MEMORY_BYTES = 3 << 30


class TooSlow(BaseException):
    """No `except Exception` in the product may swallow it."""


def _too_slow(*_):
    raise TooSlow


def _place(error):
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if "/distobs/" in frame.filename), frames[-1])
    return f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"


def fuzz(name, seconds, out, scratch):
    """Carries on after a finding, and keeps one input for each place that fails. Ends the process."""
    import atheris

    with atheris.instrument_imports(include=["distobs"]):
        module = importlib.import_module(f"fuzz.{TARGETS[name][0]}")
    corpus, found, runs = out / name / "corpus", set(), 0
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(getattr(module, TARGETS[name][1])()):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutate(data, most, seed):
        noise, tree = random.Random(seed), trees.decode(data)
        if name == "logs" and data and noise.random() < 0.7:
            return module.damaged([data, noise.choice(module.seeds())], noise)[:most]
        if TARGETS[name][0] == "texts" or not isinstance(tree, dict | list) or noise.random() < 0.1:
            return atheris.Mutate(data, min(most, 2 * len(data) + 64))
        return trees.encode(trees.mutate(tree, noise))[:most]

    def run(data):
        nonlocal runs
        runs += 1
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_INPUT_SECONDS)
        try:
            getattr(module, name)(data, scratch)
        except (Exception, TooSlow) as error:
            if (place := _place(error)) not in found:
                found.add(place)
                (out / name / place).write_bytes(data)
                print(f"  {out / name / place}: {str(error)[:100]!r}", flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if time.process_time() > deadline:
            print(f"{name}: {runs:,} executions, {len(found)} findings", flush=True)
            os._exit(bool(found))

    signal.signal(signal.SIGVTALRM, _too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES,) * 2)
    deadline = time.process_time() + seconds
    longest = 6000 if TARGETS[name][0] == "texts" else 1 << 18
    options = [f"-max_len={longest}", "-len_control=0", "-rss_limit_mb=0", f"-artifact_prefix={out / name}/"]
    atheris.Setup([sys.argv[0], *options, str(corpus)], run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=float, default=60, help="of CPU, for each target")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="for the corpus, logs and findings")
    parser.add_argument("--replay", type=Path, metavar="FINDING", help="run this input alone, and show the traceback")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}")
    if options.scratch:
        fuzz(options.targets[0], options.seconds, options.out, options.scratch)
    if options.replay:
        name = options.replay.parent.name
        with tempfile.TemporaryDirectory() as scratch:
            target = getattr(importlib.import_module(f"fuzz.{TARGETS[name][0]}"), name)
            return target(options.replay.read_bytes(), Path(scratch))
    options.out.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch, (options.out / f"{name}.log").open("w") as log:
            arguments = [name, f"--seconds={options.seconds}", f"--out={options.out}", f"--scratch={scratch}"]
            if subprocess.run([sys.executable, __file__, *arguments], stderr=log).returncode:
                print(f"{name} failed; see {log.name}", flush=True)
                failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
