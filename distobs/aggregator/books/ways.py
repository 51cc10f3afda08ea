"""What a few ranks say of their lines and their ways, as one account of the job."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from distobs.aggregator.books.limits import cut_all, cut_line, cut_table
from distobs.aggregator.cluster.roster import Roster
from distobs.model.runs.ledger import RankWays
from distobs.model.runs.parts import STEP_PARTS
from distobs.model.runs.record import MAX_LINES, Line, Traits

MOST_RANKS_ASKED = 8
_BEARS_ON_SPEED = re.compile(
    r"(NCCL|RCCL|GLOO|UCX|FI|TORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|PYTORCH|CUDA|CUDNN|CUBLAS|NVIDIA|NVTE|HIP|ROCR|HSA"
    r"|OMP|MKL|KMP|OPENBLAS|MALLOC|TOKENIZERS|ACCELERATE|FSDP|DS|DEEPSPEED)_\w+"
    r"|LD_PRELOAD|PYTHONMALLOC|PYTHONOPTIMIZE|PYTHON_GIL|DISTOBS_(DISABLE|KNOB_\w+)"
)


def ranks_to_ask(roster: Roster) -> list[int]:
    """Rank 0, and others from all over the job. Only those that can answer, as a failed fetch may raise an alert."""
    spread = sorted({place * roster.world_size // MOST_RANKS_ASKED for place in range(MOST_RANKS_ASKED)})
    holders = {rank: roster.holder(rank) for rank in spread}
    return [rank for rank, node in holders.items() if node and not node.is_out_of_sight and node.digest.ranks[0].ledger]


def telling_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return cut_table({name: value for name, value in variables.items() if _BEARS_ON_SPEED.fullmatch(name)})


def versions_in(setup: Mapping[str, str]) -> dict[str, str]:
    """A rank's set-up has some of its variables too."""
    return cut_table({name: value for name, value in setup.items() if not name.isupper()})


def job_traits(ways: Sequence[RankWays]) -> Traits:
    ranks = [each.traits for each in ways]
    if not ranks:
        return Traits()
    return Traits(
        loader_workers=min((each.loader_workers for each in ranks if each.loader_workers is not None), default=None),
        reductions_per_step=max(each.reductions_per_step for each in ranks),
        checkpoints=max(each.checkpoints for each in ranks),
        savers=cut_all(list(dict.fromkeys(saver for each in ranks for saver in each.savers)), 4),
        saved_by_one=len(ranks) > 1 and sum(1 for each in ranks if each.checkpoints) == 1,
        evaluations=max(each.evaluations for each in ranks),
        evaluated_by_one=len(ranks) > 1 and sum(1 for each in ranks if each.evaluations) == 1,
        compiles=max(each.compiles for each in ranks),
        recompiles=max(each.recompiles for each in ranks),
    )


def joint_lines(accounts: Sequence[Mapping[str, list[Line]]]) -> dict[str, list[Line]]:
    """Of several ranks or attempts, as if their samples had been taken together."""
    joint = {}
    for part in STEP_PARTS:
        lists = [account.get(part, []) for account in accounts]
        own = _joint([[line for line in lines if not line.worker] for lines in lists])
        workers = _joint([[line for line in lines if line.worker] for lines in lists])[: MAX_LINES // 2]
        if own or workers:
            joint[part] = workers + own[: MAX_LINES - len(workers)]
    return joint


def _joint(lists: list[list[Line]]) -> list[Line]:
    total = sum(lines[0].samples / max(lines[0].share, 1e-6) for lines in lists if lines)
    samples: Counter[tuple[str, int]] = Counter()
    described = {}
    for line in (line for lines in lists for line in lines if line.samples):
        samples[line.file, line.line] += line.samples
        described[line.file, line.line] = line
    return [
        replace(cut_line(described[place]), samples=count, share=round(count / max(total, count), 4))
        for place, count in samples.most_common(MAX_LINES)
    ]
