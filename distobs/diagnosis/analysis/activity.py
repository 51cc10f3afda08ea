"""SHIM"""

from distobs.diagnosis.analysis.view import View
from distobs.diagnosis.rules.stopped import rank_stuck

BUSY_CPU_SHARE = rank_stuck.BUSY_CPU_SHARE
_ALL = [each for each in reversed(rank_stuck.KIND.causes) if isinstance(each, rank_stuck.Activity)]
DOING = {each.name: each.doing for each in _ALL}
ADVICE = {each.name: each.advice for each in _ALL}


def activity(view: View, rank: int) -> str | None:
    return rank_stuck.activity_of(view, rank).name
