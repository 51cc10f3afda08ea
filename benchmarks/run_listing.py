"""`distobs runs` beside a program that only parses each record, as whole commands on generated records."""

import json
import random
import tempfile
from pathlib import Path

import msgspec
from harness import report
from recordings import measure

COUNTS = (2500, 10_000)
RUNS = 3
PARSE = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*/run.json"):
    json.loads(path.read_bytes())
"""


def kinds_of_run():
    """Half of the runs last for over four minutes, and so have a full history. One in five has findings."""
    from support.run_records import record, with_attempt, with_finding

    noise = random.Random(0)
    for number in range(100):
        hosts = [f"gpu-{host:04}" for host in noise.sample(range(512), noise.choice([1, 1, 2, 4, 8, 64]))]
        points = 256 if number % 2 else noise.randrange(1, 256)
        made = record(points=points // 2 if number % 10 == 1 else points, hosts=hosts, input=noise.uniform(0.001, 0.05))
        if number % 10 == 1:
            with_attempt(
                with_finding(made, "rank_died", "exception", hosts[0], critical=True), points // 2, repeated=50
            )
        yield with_finding(made, host=hosts[0]) if number % 10 == 2 else made


def write_records(root, count, kinds):
    root.mkdir()
    for number in range(count):
        made = kinds[number % len(kinds)]
        made = msgspec.structs.replace(made, run_id=f"run-{number}", started=made.started - 600 * number)
        (root / made.run_id).mkdir()
        (root / made.run_id / "run.json").write_bytes(msgspec.json.encode(made))


def least_cpu(*commands):
    """They take turns, as the machine's speed varies."""
    rounds = [[measure(*command) for command in commands] for _ in range(RUNS)]
    return [min(each) for each in zip(*rounds, strict=True)]


def run_listing():
    from support.run_records import record

    with tempfile.TemporaryDirectory() as name:
        few, many = (Path(name, str(count)) for count in COUNTS)
        for root, count in zip((few, many), COUNTS, strict=True):
            write_records(root, count, list(kinds_of_run()))
        peer, table, document, by_host, fewer = least_cpu(
            ("python", "-c", PARSE, many),
            ("distobs", "runs", "--dir", many),
            ("distobs", "runs", "--dir", many, "--json"),
            ("distobs", "runs", "--dir", many, "--by-host"),
            ("distobs", "runs", "--dir", few),
        )
        assert table[3].count("\n") - 1 == len(json.loads(document[3])["runs"]) == COUNTS[1], table[3][-1000:]
        assert "straggler" in by_host[3] and not peer[3], (by_host[3], peer[3])
        for flag, ours in (("", table), (" --json", document), (" --by-host", by_host)):
            yield report(f"runs{flag} on 10,000 / parsing, CPU", ours[0], peer[0], "s", 2)
        yield report("runs on 10,000 / on 2,500, CPU", table[0], fewer[0], "s", 4.4)
        short = Path(name, "short")  # what is done for each record counts most where there is little to parse
        write_records(short, COUNTS[1], [record(points=5, input=0.05)])
        peer, table = least_cpu(("python", "-c", PARSE, short), ("distobs", "runs", "--dir", short))
        yield report("runs on 10,000 of five seconds / parsing, CPU", table[0], peer[0], "s", 2)
