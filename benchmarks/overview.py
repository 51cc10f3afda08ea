"""The overview's size and cost, on simulated ranks behind the real server."""

import time

from harness import get, report

from distobs.diagnosis import diagnose
from distobs.web.views.figures import FIGURES
from support.fleet import Fleet

PATHS = [f"/?figure={name}" for name in ("state", *FIGURES)]


def _cpu_ms(work):
    rounds = []
    for _ in range(5):
        began = time.process_time()
        work()
        rounds.append(time.process_time() - began)
    return 1000 * min(rounds)


def overview_size():
    for ranks in (4096, 16384):
        with Fleet(ranks, slow=ranks // 3) as fleet:
            largest = max(len(get(fleet.port, path).encode()) for path in PATHS)
            yield report(f"Overview, {ranks} simulated ranks / 500 KB", largest / 1000, 500, "KB", 1)
            if ranks == 16384:
                page = max(_cpu_ms(lambda path=path, port=fleet.port: get(port, path)) for path in PATHS)
                rules = _cpu_ms(lambda job=fleet.job: diagnose(job.snapshot()))
                yield report("Its CPU / one round of the rules", page, rules, "ms", 1)
