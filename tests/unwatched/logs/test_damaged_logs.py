"""Seeded fuzzing of the log readers, which needs no atheris."""

import random

import pytest
from fuzz import logs


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_log_gets_a_sound_verdict(seed, tmp_path):
    noise = random.Random(seed)
    texts = logs.seeds()
    for _ in range(250):
        logs.logs(logs.damaged(texts, noise), tmp_path)
