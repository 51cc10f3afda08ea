"""What the probe loads, says and records in one process, with no agent."""

import json
import subprocess
import sys

DORMANT = """
import json, os, sys, torch
from distobs.probe.session import session

def arm():
    session.boot()
    session.torch_imported()
"""


def run_dormant(script):
    command = [sys.executable, "-c", DORMANT + script]
    done = subprocess.run(command, env={}, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_a_process_that_is_no_rank_imports_only_the_sources_that_watch_it():
    done = run_dormant("arm(); print(json.dumps(list(sys.modules)))")
    loaded = {name.removeprefix("distobs.probe.sources.") for name in json.loads(done.stdout)}
    assert {"groups", "steps"} <= loaded
    assert (loaded & {"exits", "handlers", "overhead"}, done.stderr) == (set(), "")


def test_a_missing_interface_has_one_warning_for_all_that_need_it_though_disabled_or_not_yet_wanted():
    done = run_dormant("os.environ['DISTOBS_DISABLE'] = 'numerics'; del torch._C._current_graph_task_id; arm()")
    (warning,) = done.stderr.splitlines()
    assert "has no torch._C._current_graph_task_id, so the steps, collectives and numerics sources are off" in warning
