"""The documents in which a rank says whether it learns. `slots.py` gives them their slots."""

from typing import TypedDict

from distobs.protocol.shapes import RawFrame


class RawNonFinite(TypedDict, total=False):
    """See `snapshot.NonFinite`."""

    loss_step: int
    loss_batch: int
    loss: str
    streak: int
    frames: list[RawFrame]
    weights_step: int
    parameter: str
    scaler: bool


class RawUpdates(TypedDict, total=False):
    """Whether the optimizers' steps change the weights."""


class RawData(TypedDict, total=False):
    """What the training loader reads."""


class RawLosses(TypedDict, total=False):
    """The loss and the gradient norm of recent steps."""
