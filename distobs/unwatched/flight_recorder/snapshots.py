"""A job's dumps as the snapshot that agents would have given."""

from __future__ import annotations

from collections.abc import Collection

from distobs.model.snapshot import Call, Channel, Group, Op, RankDetail, RankState, Snapshot, Thresholds
from distobs.unwatched.flight_recorder.dump import Record
from distobs.unwatched.flight_recorder.job import Job, Link

# Dumps hold no durations. `timing` decides whether ranks stand still; the rules are then told this of each.
STANDING_SECONDS = 10.0


def snapshot(job: Job, run_id: str, ranks: Collection[int], standing: bool) -> Snapshot:
    result = Snapshot(run_id, job.world_size, thresholds=Thresholds(stall_after=STANDING_SECONDS / 2), recorded=True)
    placed: dict[int, list[tuple[int, Op]]] = {rank: [] for rank in ranks}
    for rank in sorted(ranks):
        result.ranks[rank] = RankState(rank, membership="joined", idle=STANDING_SECONDS * standing)
        result.details[rank] = RankDetail(incomplete={})
    for link in job.links:
        started = {each.seq for stream in link.streams.values() for each in stream.records if each.started}
        for rank in link.ranks:
            if rank not in placed:
                continue
            state = result.ranks[rank]
            if link.pair:
                state.groups.setdefault(link.group, Group(link.members))
            else:
                # The rules compare only ranks with the same `prior`.
                comparable = link.exact and job.issued(link, rank) is not None
                state.groups[link.group] = Group(link.members, prior=0 if comparable else -1 - rank)
            if rank in link.streams:
                placed[rank] += _add_stream(job, link, state, result.details[rank], started)
    for rank, ops in placed.items():
        state, detail = result.ranks[rank], result.details[rank]
        detail.ops = [op for _, op in sorted(ops, key=lambda each: each[0])]
        for op in detail.ops if job.dumps[rank].on_host and detail.incomplete else ():
            channel = detail.calls[op.call].channel
            if op.seq > state.channels[channel].issued - (detail.incomplete or {})[channel]:
                state.phase, state.waiting = "wait", (channel, op.seq)
                break
    return result


def _add_stream(job: Job, link: Link, state: RankState, detail: RankDetail, started: set[int]) -> list[tuple[int, Op]]:
    dump, stream = job.dumps[state.rank], link.streams[state.rank]
    peer = sum(link.pair) - state.rank if link.pair else None
    channel = link.group if peer is None else f"{link.group} {stream.kind} {peer} 0"
    state.channels[channel] = Channel(link.group, stream.kind, stream.issued, peer=peer)
    assert detail.incomplete is not None
    detail.incomplete.setdefault(link.group, 0)
    detail.incomplete[channel] = stream.issued - stream.completed
    calls = {}
    for number in {record.site for record in stream.records}:
        site, calls[number] = dump.sites[number], len(detail.calls) + 1
        detail.calls[calls[number]] = Call(site.op, channel, peer, site.frames, site.via, site.api)

    def op(record: Record) -> Op:
        # `started` is recorded only with TORCH_NCCL_ENABLE_TIMING, so its lack counts only beside a peer that has it.
        reached = record.started if record.seq in started and record.seq > stream.completed else None
        age = STANDING_SECONDS + max(0.0, dump.newest - record.created)
        tensor = record.elements, record.dtype, record.shape
        return Op(calls[record.site], record.seq, 0, 0, *tensor, on_device=not dump.on_host, reached=reached, age=age)

    return [(record.place, op(record)) for record in stream.records]
