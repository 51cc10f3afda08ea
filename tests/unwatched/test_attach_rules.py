"""The rules for jobs seen from outside: on recorded samples, on the stacks in bundles, and on simulated NCCL ranks."""

import gzip
from pathlib import Path

import msgspec
import pytest

from distobs.aggregator.incidents import bundle
from distobs.host.launchers import placement
from distobs.model.snapshot import GIL_HELD_SECONDS, Frame, Thread
from distobs.unwatched.attach import loops, notes, rules
from distobs.unwatched.attach.evidence import Arguments, Observation, Reading, Watched
from distobs.unwatched.attach.rank_comparison import RankComparison
from faults import score

TESTS = Path(__file__).parents[1]
CASES = {path.stem: path for path in TESTS.glob("faults/**/*.py")}
PATIENCE = 6.0
TIMES = range(20)


def find(observation):
    return rules.find(RankComparison(observation, PATIENCE))


# Where stacks cannot single the culprits out, so that they are only among the suspects.
AMBIGUOUS = {"tags_disagree", "barrier_in_cleanup", "half_the_shards_short", "new_group_skipped"}


@pytest.mark.parametrize("path", sorted(TESTS.glob("samples/*.json.gz")), ids=lambda path: path.name.split(".")[0])
def test_recorded_samples(path):
    case = score.Case(CASES[path.name.split(".")[0]])
    observation = msgspec.json.decode(gzip.decompress(path.read_bytes()), type=Observation)
    finding = find(observation)
    if case.healthy:
        assert finding is None and rules.is_moving(RankComparison(observation, PATIENCE))
    elif case.name in AMBIGUOUS:
        assert set(finding.ranks) > set(case.expect["ranks"])
    else:
        assert finding.ranks == case.expect["ranks"]
        assert finding.where and finding.advice and finding.kind in case.expect["kind"]
        assert finding.cause in (None, case.expect.get("cause", finding.cause))


def from_bundle(path):
    """As if each stack stayed as it is. None unless the job hangs with all of its ranks alive."""
    snapshot = bundle.read(path).snapshot
    stacks = {rank: detail.stacks for rank, detail in snapshot.details.items() if detail.stacks}
    states = snapshot.ranks.values()
    if len(stacks) < snapshot.world_size or any(not state.alive for state in states):
        return None
    if max(state.idle for state in states) < 0.5:
        return None
    ranks = {}
    for rank, each in stacks.items():
        threads = [thread for thread in each.threads if thread.role in ("training", "other")]
        starved = each.gil_age > GIL_HELD_SECONDS and not threads[0].holds_gil
        stopped = bool(snapshot.ranks[rank].stopped_for)
        readings = [
            Reading(at, threads, "", stopped, each.in_io, at * (each.cpu or 0), wakes=at * 200 * starved)
            for at in TIMES
        ]
        ranks[rank] = Watched(rank, readings, loaders=[thread for thread in each.threads if thread.role == "loader"])
    return Observation(snapshot.world_size, ranks)


def test_no_bundle_of_a_hang_has_only_innocent_ranks_blamed():
    hangs = ("rank_stuck", "collective_mismatch", "deadlock", "job_stalled")
    judged = {}
    for path in sorted(TESTS.glob("bundles/*.zip")):
        expect = score.Case(CASES[path.stem]).expect
        is_a_hang = any(kind in expect["kind"] for kind in hangs) and "rank_died" not in expect["kind"]
        if is_a_hang and (observation := from_bundle(path)):
            finding = find(observation)
            judged[path.stem] = (finding.ranks if finding else [], expect["ranks"])
    assert {name for name, (named, guilty) in judged.items() if not set(named) & set(guilty)} == set()
    assert sum(named == guilty for named, guilty in judged.values()) >= 18


# Simulated ranks: there is no GPU here.
def line(number, text, loops=(10,), guard=""):
    return Frame("/src/train.py", number, "main", text, loops, guard)


def torch(file, function):
    return Frame(f"/usr/lib/python3.11/site-packages/torch/{file}", 1, function)


def c10d(function):
    return torch("distributed/distributed_c10d.py", function)


def rank(*frames, cpu=1.0, steps=0, on_device=True, **arguments):
    threads = [Thread("MainThread", frames, "training", holds_gil=False)]
    counters = [
        {"cpu_seconds": at * cpu, "process_cpu_seconds": at * cpu, "backward_wakes": at * steps} for at in TIMES
    ]
    readings = [Reading(at, threads, arguments=Arguments(**arguments), **counters[at]) for at in TIMES]
    return Watched(1, readings, on_device)


def job(*ranks, world_size=None, gone=()):
    return Observation(world_size or len(ranks), dict(enumerate(ranks)), list(gone))


ITEM = line(14, "total += loss.item()")
SPINS = [(ITEM,), (line(14, "if loss > best:"),), (torch("cuda/__init__.py", "synchronize"), line(14, "sync()"))]
LOADING = (torch("utils/data/dataloader.py", "__next__"), line(10, "for batch in loader:"))
BARRIER_AFTER = (c10d("barrier"), line(20, "dist.barrier()", ()))


@pytest.mark.parametrize("spin", SPINS)
def test_ranks_that_spin_for_the_gpu_are_victims(spin):
    finding = find(job(rank(*spin), rank(*LOADING, cpu=0), rank(*spin)))
    assert (finding.kind, finding.cause, finding.ranks, finding.waiting_ranks) == ("rank_stuck", "input", [1], [0, 2])


def test_one_victim_that_spins_is_not_blamed_for_being_alone():
    assert find(job(rank(ITEM), rank(*LOADING, cpu=0), rank(*LOADING, cpu=0))).ranks == [1, 2]


def test_a_job_that_is_always_found_waiting_for_its_gpu_is_healthy_if_backward_passes_run():
    comparison = RankComparison(job(*[rank(ITEM, steps=3)] * 3), PATIENCE)
    assert rules.find(comparison) is None and rules.is_moving(comparison)


def test_a_hung_gpu_looks_like_its_victims_so_all_are_suspects():
    finding = find(job(*[rank(ITEM)] * 3))
    assert (finding.kind, finding.cause, finding.ranks) == ("job_stalled", None, [0, 1, 2])
    assert "nvidia-smi" in " ".join(finding.evidence)


def test_a_rank_that_only_logs_a_value_is_not_singled_out():
    logs = line(13, "print(loss.item())", guard="if rank == 0")
    assert find(job(rank(logs), rank(ITEM), rank(ITEM))).ranks == [0, 1, 2]


def test_a_rank_that_left_the_loop_is_named_while_the_others_spin():
    finding = find(job(rank(ITEM), rank(ITEM), rank(*BARRIER_AFTER)))
    assert (finding.kind, finding.ranks, finding.severity) == ("collective_mismatch", [2], "warning")


def test_ranks_that_wait_alike_are_not_blamed_alone_when_the_job_has_other_nodes():
    finding = find(job(rank(ITEM), rank(ITEM), world_size=4))
    assert finding.ranks == [0, 1, 2, 3] and "ranks 2-3, which cannot be seen" in finding.summary


def test_a_rank_without_a_process_is_what_the_others_wait_for():
    finding = find(job(rank(ITEM), rank(ITEM), world_size=3, gone=[2]))
    assert (finding.kind, finding.ranks, finding.waiting_ranks) == ("rank_missing", [2], [0, 1])


def test_a_rank_that_waits_for_a_stuck_subgroup_is_not_singled_out():
    pair = rank(c10d("all_reduce"), line(18, "reduce(x)", ()), cpu=0, on_device=False, names_a_group=True)
    assert find(job(pair, pair, rank(*BARRIER_AFTER, cpu=0, on_device=False))).ranks == [0, 1, 2]


def test_a_rank_whose_partner_in_a_subgroup_went_on_is_not_singled_out():
    waits = rank(c10d("all_reduce"), line(18, "dist.all_reduce(x, group=pair)", ()), cpu=0, on_device=False)
    went_on = rank(*BARRIER_AFTER, cpu=0, on_device=False)
    assert find(job(waits, went_on, went_on)).ranks == [0, 1, 2]


@pytest.mark.parametrize(
    ("body", "jumps"), [("def closure(): return 1", []), ("if done: return", ["leave"]), ("continue", ["skip"])]
)
def test_the_ways_out_of_a_loop_are_its_own(tmp_path, body, jumps):
    (path := tmp_path / "train.py").write_text(f"def main():\n    for batch in loader:\n        {body}\n")
    assert loops.jumps([Frame(str(path), 3, "main", loops=(2,))]) == {f"{path}:2": jumps}


def test_a_suspended_job_is_no_finding():
    suspended = job(*[Watched(7, [Reading(at, stopped=True) for at in TIMES])] * 2)
    assert find(suspended) is None
    assert any("kill -CONT 7 7" in note for note in notes.about(RankComparison(suspended, PATIENCE), found=False))


@pytest.mark.parametrize(("scope", "words"), [("1", "ptrace_scope=0"), ("3", "reboot"), ("0", "SYS_PTRACE")])
def test_the_way_to_permission_follows_yama(tmp_path, scope, words):
    (tmp_path / "scope").write_text(f"{scope}\n")
    assert words in notes.permission(1, 0, tmp_path / "scope")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=5 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=a SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_ID=0", 5),
        ("RANK=0 WORLD_SIZE=8 SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_STEP_ID=0", 3),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", None),
        ("RANK=8 WORLD_SIZE=8", None),
        ("RANK=-1 WORLD_SIZE=8", None),
        ("RANK=0 WORLD_SIZE=99999999", None),
    ],
)
def test_the_rank_in_an_environment(variables, expected):
    found = placement(dict(pair.split("=") for pair in variables.split()))
    assert (found and found.rank) == expected
