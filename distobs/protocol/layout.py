"""The file that a probe writes and its agent reads.

Four regions follow the magic bytes:

- cells: doubles, for counters, the rank's current position and its latest losses;
- slots: JSON documents, each kept twice with a checksum, so that a torn write leaves the older one;
- table: JSON lines, append only, for what events refer to by number (calls, tensors, series);
- ring: fixed-size events, each ending in its own index, so that a torn or overwritten one is known.

Times are CLOCK_MONOTONIC, which the processes of one node share.
"""

import struct
from itertools import accumulate

from distobs.model.catalogue import STEP_BUCKETS
from distobs.protocol import slots

MAGIC = b"distobs1"
RANK_SUFFIX = ".rank"
SIGNALS_SUFFIX = ".signals"  # a named pipe, with a byte for each signal that the rank handles
TORCH_HANDLERS_SUFFIX = ".sock"
OWN_HANDLERS_SUFFIX = ".own"
HEARTBEAT_SECONDS = 0.5  # also between two samples of the training thread's line

PHASES = ("other", "input", "forward", "backward", "optimizer", "wait")
OTHER, INPUT, FORWARD, BACKWARD, OPTIMIZER, WAIT = range(len(PHASES))

# Time that is no training. For each kind, ASIDE_SECONDS has how much of each phase it took. The cell ASIDE has the
# kind that is under way, and ASIDE_FROM the phases' totals up to which its time is in ASIDE_SECONDS.
ASIDES = ("none", "startup", "evaluation", "checkpoint", "compile", "gc")
NO_ASIDE, START_UP, EVALUATION, CHECKPOINT, COMPILATION, COLLECTION = range(len(ASIDES))

COLLECTIVES = (
    "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "gather", "scatter", "all_to_all",
    "barrier", "send", "recv",
)  # fmt: skip

STEP_MODES = ("forward", "optimizer", "explicit")
BY_FORWARD, BY_OPTIMIZER, BY_CALL = range(len(STEP_MODES))

MEMBERSHIPS = ("alone", "joining", "joined", "left")
ALONE, JOINING, JOINED, LEFT = range(len(MEMBERSHIPS))

# The cell WORKER: nothing calls into the rank; something may, but a script of its own decides when it ends; or
# whatever calls into it also ends it. IDLE_SINCE is 0 during a call, and RAISED_AT is when an exception left one.
NO_WORKER, OWN_SCRIPT, KEPT_ALIVE = range(3)

(
    HEAD, TABLE_USED, HEARTBEAT, PROGRESS_AT, MEMBERSHIP, EXITING, THREAD, THREAD_IDENT,
    PHASE, WAIT_CALL, WAIT_SEQ,
    STEP_MODE, STEPS, STEP_AT, STEP_SECONDS, FORWARDS, BATCH, EPOCHS, SAMPLES,
    LOSS, LOSS_SEEN, LEARNING_RATE, LEARNING_RATE_SEEN,
    COMPILES, RECOMPILES, COMPILE_SECONDS,
    DEVICE_STEPS, DEVICE_REACHED, DEVICE_CHECKED_AT, SERIES_DROPPED, FIRST_PHASE_AT,
    MODELS, OPTIMIZERS,
    TORCH_IMPORTED_AT, LATER_IMPORT_SECONDS, RENDEZVOUS_SINCE, RENDEZVOUS_SECONDS, EARLY_COMPILE_SECONDS,
    FIRST_STEP_AT, RESUMED_STEP, ASIDE, EVALUATIONS, CHECKPOINTS, SAVED_STEP, COLLECTED_AT, LOADER_WORKERS,
    REDUCING_PASSES,
    WORKER, IDLE_SINCE, IDLE_SEEN_AT, IDLE_SECONDS, RAISED_AT,
    _SCALARS,
) = range(53)  # fmt: skip
# A ring of values begins with their count. An entry is a step, its value, and the learning rate of the step before.
RING_ENTRIES = 256
ENTRY_CELLS = 3
# Written at once, at a step's end: its number, the totals of samples, tokens and FLOPs, and its backward passes.
WORK_CELLS = 5
FLOPS_UNIT = 1e9  # a reader takes a cell above 2**63 for damaged
(
    PHASE_SECONDS, DEVICE_PHASE_SECONDS, STEP_COUNTS, OP_COUNTS, OP_BYTES, OP_WAIT_SECONDS, GC_COUNTS, GC_SECONDS,
    ASIDE_SECONDS, ASIDE_FROM, LOSS_RING, NORM_RING, WORK, FIXED_CELLS,
) = accumulate(
    (_SCALARS, len(PHASES), len(PHASES), len(STEP_BUCKETS) + 1, *[len(COLLECTIVES)] * 3, 3, 3,
     len(ASIDES) * len(PHASES), len(PHASES),
     *[1 + RING_ENTRIES * ENTRY_CELLS] * 2, WORK_CELLS)
)  # fmt: skip
CELL_COUNT = 32768
CELLS_AT = 64

# version, length, checksum. The checksum begins at the slot's start, so a document fails it in any other slot.
SLOT_HEADER = struct.Struct("<QII")
*_SLOT_STARTS, TABLE_AT = accumulate((2 * slot.size for slot in slots.ALL), initial=CELLS_AT + 8 * CELL_COUNT)
SLOTS = {slot.name: (start, slot.size) for slot, start in zip(slots.ALL, _SLOT_STARTS, strict=True)}

TABLE_SIZE = 923_808

# time, value, kind, ref, tensor, step, batch, flags, seq, index
# A step's `seq` is the index of the step before it. A span's `seq` is the index of its beginning, its `tensor` is its
# thread (0 for the one that trains), and its `batch` is 1 if it raised.
EVENT = struct.Struct("<ddIIIIIIQQ")
EVENT_KINDS = ("none", "op", "phase", "step", "gc", "compile", "span", "span_begin")
OP_EVENT, PHASE_EVENT, STEP_EVENT, GC_EVENT, COMPILE_EVENT, SPAN_EVENT, SPAN_BEGIN_EVENT = range(1, len(EVENT_KINDS))
BACKGROUND = 1
ON_DEVICE = 2
EPOCH_SHIFT = 2  # the other bits of the flags count how often the training loader has run out
RING_AT = TABLE_AT + TABLE_SIZE
RING_EVENTS = 32768

FILE_SIZE = RING_AT + RING_EVENTS * EVENT.size


def aside_cell(kind: int, phase: int) -> int:
    return ASIDE_SECONDS + kind * len(PHASES) + phase
