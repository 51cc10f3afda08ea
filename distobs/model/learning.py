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
    gradient_step: int | None = None  # since when its own gradients are bad, before they are reduced
    gradient_batch: int = 0


class Idle(Struct, omit_defaults=True, gc=False):
    """Steps in a row that have taught the model nothing. The reasons:

    - stale: the optimizer holds none of the parameters that the model trains;
    - frozen: none of its parameters requires a gradient;
    - cleared: backward leaves gradients, which are gone by the step;
    - no_backward: no backward pass comes before the step;
    - unreached: one does, and leaves no gradients;
    - zero: it leaves gradients that are all zero;
    - rate: the learning rate is zero, or too small to change a weight;
    - skipped: a GradScaler skips the step.
    """

    reason: str
    step: int  # the first that was seen
    steps: int
    seconds: float
    learnt_before: bool = False
    optimizer: str = ""  # its class
    parameters: int = 0  # how many it holds
    parameter: str = ""  # one that does not change
    model_has_gradients: bool = False  # on parameters that the optimizer does not hold
    rate: float | None = None
    earlier_rate: float | None = None  # the highest that was seen
    scheduled: bool = False  # the optimizer has a scheduler
    scale: float | None = None  # the GradScaler's
    first_scale: float | None = None
    bad_gradient_step: int | None = None  # as `NonFinite.gradient_step`
    frames: Frames = ()  # where the optimizer steps


class Draw(Struct, array_like=True, gc=False):
    """Checksums of three steps in a row. Ranks choose the same steps without talking to each other."""

    step: int  # the first
    batches: int
    losses: int
    is_varied: bool  # its batches are not all the same
    is_altered: bool  # the model was given only a part of a batch, or something larger


class Repeats(Struct, omit_defaults=True, gc=False):
    """Training passes in a row for which a shuffling DistributedSampler had the same seed and epoch."""

    passes: int
    step: int  # the first of the second pass
    epoch: int
    ran_out: bool = False  # one of them was read to its end
    has_advanced: bool = False  # its epoch has changed before
    frames: Frames = ()


class Data(Struct, omit_defaults=True, gc=False):
    """What the training loader reads."""

    draws: list[Draw] = []
    sampler: str = "other"  # distributed, shuffled, sequential, iterable or other
    shard: tuple[int, int] | None = None  # a DistributedSampler's rank and number of replicas
    groups: list[str] = []  # those over which FSDP shards and replicates the model
    averages_gradients: bool = False  # it all-reduces about as much as it trains, after backward
    exchanges: bool = False  # its forward pass has collectives other than those of DDP, FSDP and SyncBatchNorm
    noise: int | None = None  # a checksum of its seed, if the model has dropout
    twin_workers: int = 0  # how many workers the loader has, if they yield the same batches
    repeats: Repeats | None = None
    frames: Frames = ()  # where batches are drawn; one rank of a node has them


class Excursion(Struct, omit_defaults=True, gc=False):
    """The loss or the gradient norm is above the range that it had."""

    step: int  # the first that was out
    steps: int
    seconds: float
    low: float  # eight in ten of the earlier values lay between these two
    high: float
    first: float
    level: float  # the median of the latest values
    is_abrupt: bool = False  # the first value was already far out
    usual_steps: int = 0  # the longest earlier one that ended
    rates: tuple[float, float] | None = None  # the learning rate before and after a rise that came just before
    rate_step: int = 0


class Learning(Struct, omit_defaults=True, gc=False):
    """Whether its steps change the weights, what data they read, and how its loss has gone."""

    idle: Idle | None = None
    data: Data | None = None
    loss: Excursion | None = None
    gradient_norm: Excursion | None = None
    # Since when its own gradients are not finite, before they are reduced. Not under a GradScaler, which provokes that.
    bad_gradient_step: int | None = None
    frames: Frames = ()  # where backward is called; only beside something that is amiss
