"""What is read from outside a job: the input of the rules."""

from __future__ import annotations

from msgspec import Struct

from distobs.model.snapshot import Frames, Thread


class OutsideError(Exception):
    """The message is for the user."""


class Arguments(Struct, frozen=True, omit_defaults=True):
    """Of the call to torch.distributed that a rank is in, as far as its variables show them."""

    peer: int | None = None
    tag: int | None = None
    members: str = ""  # of a new group
    names_a_group: bool = False


class Reading(Struct, omit_defaults=True):
    """One rank at one moment. Counters are the training thread's, unless they say otherwise."""

    at: float
    threads: list[Thread] = []  # the training thread first; none if the stack could not be read
    error: str = ""
    stopped: bool = False
    in_io: bool = False
    cpu_seconds: float = 0.0
    process_cpu_seconds: float = 0.0
    wakes: int = 0  # times that it gave up the CPU to wait
    backward_wakes: int = 0  # the same, of autograd's threads for the GPUs
    collective_wakes: int = 0  # the same, of gloo's workers
    variables: int = 0  # a checksum of the script's local numbers and tensors' addresses
    arguments: Arguments = Arguments()

    @property
    def frames(self) -> Frames:
        return self.threads[0].frames if self.threads else ()


class Watched(Struct, omit_defaults=True):
    pid: int
    readings: list[Reading] = []
    on_device: bool = False  # its host may run ahead of a GPU
    loaders: list[Thread] = []


class Observation(Struct, omit_defaults=True):
    world_size: int
    ranks: dict[int, Watched]
    gone: list[int] = []  # ranks that belong on this machine and have no process
    jumps: dict[str, list[str]] = {}  # per loop on a stack, as `file:line`: `leave`, `skip`, both or neither
