"""A rank's part of its node's digest."""

from __future__ import annotations

import time

import msgspec

from distobs.agent.joining import joining
from distobs.agent.rank import recorder_history
from distobs.agent.rank.rank import Rank
from distobs.host.process import FreeMemory
from distobs.model.channel_names import HOST_HALF
from distobs.model.masking.secrets import mask_text
from distobs.model.snapshot import Channel, Group, Memory, RankState, Recompiles
from distobs.protocol import layout, records, slots

RECENT_CREATIONS = 32


def state(rank: Rank, host: str, node: str, free: FreeMemory | None) -> RankState:
    cells = rank.cells
    identity = rank.identity
    now = rank.died_at or time.monotonic()
    channels = _channels(rank)
    used = {channel.group for channel in channels.values()}
    call = rank.file.records(records.CALL).get(int(cells[layout.WAIT_CALL]))
    result = RankState(
        rank=rank.number,
        host=host,
        node=node,
        pid=rank.process.pid,
        uptime=now - identity["started_at"],
        membership=layout.MEMBERSHIPS[int(cells[layout.MEMBERSHIP])],
        blind=identity.get("blind", []),
        source_failures={name: mask_text(why, rank.secrets) for name, why in identity.get("failures", {}).items()},
        stopped_for=max(now - rank.stopped_at, 0.001) if rank.stopped_at else 0.0,
        ending=rank.ending(),
        steps=int(cells[layout.STEPS]),
        step_mode=layout.STEP_MODES[int(cells[layout.STEP_MODE])],
        step_seconds=rank.pace.typical,
        step_age=max(0.0, now - cells[layout.STEP_AT]) if cells[layout.STEPS] else None,
        batch=int(cells[layout.BATCH]),
        epochs=int(cells[layout.EPOCHS]),
        samples=int(cells[layout.SAMPLES]),
        loss=repr(cells[layout.LOSS]) if cells[layout.LOSS_SEEN] else None,
        phase=layout.PHASES[int(cells[layout.PHASE])],
        phase_seconds={name: cells[layout.PHASE_SECONDS + at] for at, name in enumerate(layout.PHASES)},
        idle=max(0.0, now - rank.calls.moved_at(now)),
        waiting=(call["channel"], int(cells[layout.WAIT_SEQ])) if call else None,
        channels=channels,
        groups={
            group["name"]: Group(
                group["members"], group["label"], group["prior"], timeout=_timeout(rank, group["name"])
            )
            for group in rank.file.records(records.GROUP).values()
            if group["name"] in used
        },
        windows=list(rank.pace.windows),
        rss=rank.rss,
        memory=_memory(rank, now, free),
        model=rank.model,
        marks=rank.marks,
        non_finite=rank.learning.non_finite(),
        learning=rank.learning.summary(),
        work=rank.learning.work(),
        workload=rank.learning.workload(),
        recompiles=[_recompiles(rank, function, now) for function in rank.file.slot(slots.RECOMPILES) or ()],
        setup=identity.get("setup", {}),
        device=rank.device,
        device_windows=rank.device_pace.windows,
        issues_on_device=rank.device_pace.issues_on_device,
        gpu=rank.gpu,
        past=rank.pace.past,
        joining=joining(rank),
        forward_age=None if rank.signs.forward_at is None else max(0.0, now - rank.signs.forward_at),
        writing=rank.signs.writing,
        inspected=rank.signs.inspected,
        prefetches=cells[layout.LOADER_WORKERS] > 1,
        worker=rank.worker_state(now),
    )
    result.ledger = rank.accountant.ledger(result, now, rank.sampled.counts)
    recorder_history.complete_state(rank, result, now)
    return result


def _timeout(rank: Rank, group: str) -> float | None:
    return rank.identity.get("timeouts", {}).get(group.replace(HOST_HALF, ""))


def _channels(rank: Rank) -> dict[str, Channel]:
    described = rank.file.records(records.CHANNEL).values()
    # A count above 1 means that the group is being split, which goes on long after its creation.
    creations = [each for each in described if each["kind"] == "create" and rank.cells[each["cell"]] <= 1]
    old = {record["name"] for record in creations[:-RECENT_CREATIONS]}
    return {
        record["name"]: Channel(
            record["group"],
            record["kind"],
            int(rank.cells[record["cell"]]),
            int(rank.cells[record["cell"] + 1]),
            record["peer"],
            record["tag"],
        )
        for record in described
        if record["name"] not in old
    }


def _memory(rank: Rank, now: float, free: FreeMemory | None) -> list[Memory]:
    memory = [
        Memory(samples, free.size, free.limit) if free else Memory(samples) for samples in rank.growth.rising(now)
    ]
    for samples in rank.device_growth.rising(now):
        if device := rank.file.slot(slots.DEVICE):
            memory.append(Memory(samples, device["total"] - samples[-1][1], "device"))
    return memory


def _recompiles(rank: Rank, raw: slots.RawRecompiles, now: float) -> Recompiles:
    completed = {
        "frame": rank.frames([raw["frame"]])[0],
        "frames": rank.frames(raw["frames"]),
        "reason": mask_text(raw.get("reason", "")),  # a guard quotes the values that it compares
        "age": max(0.0, now - raw["at"]),
    }
    return msgspec.convert({**raw, **completed}, Recompiles)
