"""What a snapshot holds on whether a rank learns. Bundles store it by field name, as they do the rest."""

from __future__ import annotations

from msgspec import Struct

from distobs.model.frames.frame import Frames


class NonFinite(Struct, omit_defaults=True):
    loss_step: int | None = None  # where the current run of bad losses began
    loss_batch: int = 0  # the same, counted in batches
    loss: str = ""
    streak: int = 0  # steps in a row with a bad loss; a long run is rounded down
    frames: Frames = ()
    weights_step: int | None = None
    parameter: str = ""
    scaler: bool = False


class Learning(Struct, omit_defaults=True):
    """Whether its steps change the weights, what data they read, and how its loss has gone."""
