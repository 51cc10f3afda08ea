"""A step's loss is made from the ring of its passes' losses, which a GPU fills late."""

import math
from types import SimpleNamespace

import pytest

from distobs.agent.rank.learning import LearningRecord
from distobs.protocol import layout, slots


def step_loss(entries, step, passes, is_sum=True, trouble=None):
    cells = [0.0] * layout.FIXED_CELLS
    cells[layout.WORK : layout.WORK + layout.WORK_CELLS] = step, 1, 1, 1, passes
    for count, entry in enumerate(entries):
        at = layout.LOSS_RING + 1 + count % layout.RING_ENTRIES * layout.ENTRY_CELLS
        cells[at : at + 2] = entry
    cells[layout.LOSS_RING] = len(entries)
    documents = {slots.IDENTITY: {}, slots.WORKLOAD: {"sums_losses": is_sum}, slots.NON_FINITE: trouble}
    loss = LearningRecord(SimpleNamespace(cells=cells, slot=documents.get), tuple).work().loss
    return loss and float(loss)


def test_only_a_step_whose_losses_have_all_come_counts():
    entries = [(1, 1.0), (1, 2.0), (2, 4.0), (2, 8.0), (3, 16.0)]
    assert [step_loss(entries, step, 2) for step in (2, 3, 9)] == [12, 12, 12]
    assert step_loss(entries, 2, 2, is_sum=False) == 6
    assert step_loss([], 2, 2) is None


@pytest.mark.parametrize("ahead", [0, 100, 299])
def test_a_step_with_more_passes_than_the_ring_holds_is_scaled_up(ahead):
    assert step_loss([(1, 0.5)] * 300 + [(2, 0.5)] * ahead, 1, 300) == 150


def test_one_bad_pass_spoils_its_step():
    entries = [(1, 1.0), (1, 2.0), (2, 4.0)]
    assert math.isnan(step_loss(entries, 2, 2, trouble={"loss_step": 2, "streak": 1}))
