"""The documents in which a rank says whether it learns. `slots.py` gives them their slots."""

from typing import Annotated, Literal, TypedDict

from distobs.protocol.shapes import Bounds, Count, Int64, RawFrame, Seconds

LARGEST_VALUE = 1e18  # a loss, norm, rate or scale is cut off here, as a reader takes a larger cell for damaged
Value = Annotated[float, Bounds(-LARGEST_VALUE, LARGEST_VALUE)]
IdleReason = Literal["stale", "frozen", "cleared", "no_backward", "unreached", "zero", "rate", "skipped"]
SamplerKind = Literal["distributed", "shuffled", "sequential", "iterable", "other"]


class RawNonFinite(TypedDict, total=False):
    """See `learning.NonFinite`."""

    loss_step: int
    loss_batch: int
    loss: str
    streak: int
    frames: list[RawFrame]
    weights_step: int
    parameter: str
    scaler: bool
    gradient_step: Count
    gradient_batch: Count


class _IdleDetails(TypedDict, total=False):
    parameter: str
    model_has_gradients: bool
    rate: Value
    earlier_rate: Value
    scheduled: bool
    scale: Value
    first_scale: Value


class RawIdle(_IdleDetails):
    """See `learning.Idle`."""

    reason: IdleReason
    step: Count
    steps: Count
    seconds: Seconds
    learnt_before: bool
    optimizer: str
    parameters: Count
    frames: list[RawFrame]


class RawUpdates(TypedDict, total=False):
    """Whether the optimizer's steps change the weights."""

    idle: RawIdle


class RawDraw(TypedDict):
    """See `learning.Draw`."""

    step: Count
    batches: Count
    losses: Count
    is_varied: bool
    is_altered: bool


class RawRepeats(TypedDict):
    """See `learning.Repeats`."""

    passes: Count
    step: Count
    epoch: Int64
    ran_out: bool
    has_advanced: bool
    frames: list[RawFrame]


class RawData(TypedDict, total=False):
    """See `learning.Data`."""

    draws: list[RawDraw]
    sampler: SamplerKind
    shard: tuple[Int64, Int64]
    groups: list[str]
    averages_gradients: bool
    exchanges: bool
    noise: Count
    twin_workers: Count
    repeats: RawRepeats
    frames: list[RawFrame]


class RawLosses(TypedDict, total=False):
    """Where backward is called. The losses and gradient norms themselves are in rings of cells."""

    frames: list[RawFrame]
