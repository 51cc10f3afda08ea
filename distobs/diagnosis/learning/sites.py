"""The lines at which a rank trains, for the findings on what it learns."""

from __future__ import annotations

from distobs.model.snapshot import Frames, RankState


def backward_frames(state: RankState) -> Frames:
    return state.learning.frames if state.learning else ()


def step_frames(state: RankState) -> Frames:
    return state.model.frames if state.model else ()
