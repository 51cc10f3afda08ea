"""What a Python process of the job pays at its start if it is no rank and never imports torch."""

import json
import os
import statistics
import subprocess
import sys
import time

from harness import report

ROUNDS = 200
LIMIT_MS = 10


def milliseconds(variables):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=os.environ | variables, check=True)
    return (time.perf_counter() - began) * 1000


def start_up():
    watching = json.loads(subprocess.check_output([sys.executable, "-m", "distobs", "env", "--json"]))
    pairs = [(milliseconds(watching), milliseconds({})) for _ in range(ROUNDS)]
    added = statistics.median(watched - plain for watched, plain in pairs)
    plain = statistics.median(plain for _, plain in pairs)
    yield report("Added to a helper's start / its start", added, plain, "ms", LIMIT_MS / plain)
