"""Nodes may keep the same code in different folders, which must not make their ranks look different."""

from __future__ import annotations

import os

from distobs.model.snapshot import Frame, Frames


class SameFrames:
    """Replaces each frame by the first one seen that has its file's name, line, function and source text."""

    def __init__(self) -> None:
        self._by_place: dict[tuple[str, int, str, str], Frame] = {}
        self._known: dict[Frame, Frame] = {}

    def __call__(self, frames: Frames) -> Frames:
        for frame in frames:
            if frame not in self._known:
                place = (os.path.basename(frame.file), frame.line, frame.function, frame.text)
                self._known[frame] = self._by_place.setdefault(place, frame)
        return tuple(self._known[frame] for frame in frames)
