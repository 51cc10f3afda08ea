"""What a rank's file says about whether it learns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import msgspec

from distobs.agent.rank.file import RankFile
from distobs.model.frames.frame import Frames
from distobs.model.learning import Learning, NonFinite
from distobs.protocol import slots
from distobs.protocol.shapes import RawFrame


class LearningRecord:
    """Follows one rank's updates, data and losses. The agent's event loop owns it."""

    def __init__(self, file: RankFile, frames: Callable[[Sequence[RawFrame] | None], Frames]) -> None:
        self._file = file
        self._frames = frames

    def observe(self, now: float) -> None:
        """Called once a second."""

    def summary(self) -> Learning | None:
        return None

    def non_finite(self) -> NonFinite | None:
        raw = self._file.slot(slots.NON_FINITE)
        if not raw or not ("loss_step" in raw or "weights_step" in raw):
            return None
        return msgspec.convert({**raw, "frames": self._frames(raw.get("frames"))}, NonFinite)
