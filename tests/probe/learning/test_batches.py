"""What two real ranks say of their loaders. Every step is a sampled one, so a few steps do for each way of loading."""

import pytest
import torch

from distobs.probe.sources.learning import batch_reading
from support.jobs import PATIENT, Job, torchrun_of_release

SCRIPT = """
    import gc, itertools
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, get_worker_info

    rank = toy.join()
    from distobs.probe.shm.recorder import recorder
    from distobs.probe.sources.learning.batches import Batches, batches
    from distobs.probe.sources.steps import clock
    from distobs.protocol import slots

    clock.SAMPLE_SECONDS = 0
    said, publish = {}, recorder.publish
    recorder.publish = lambda slot, document: said.update({slot: document}) or publish(slot, document)
    rows = torch.randn(96, 16)

    class Stream(IterableDataset):
        def __init__(self, shards_workers):
            self.shards_workers = shards_workers

        def __iter__(self):
            return iter(rows[get_worker_info().id :: 2] if self.shards_workers else rows)

    class Pooled(nn.Linear):
        def forward(self, inputs):
            dist.all_reduce(torch.ones(32))
            return super().forward(inputs)

    def trainer(wrap=nn.parallel.DistributedDataParallel, network=toy.network, given=lambda batch: batch, reduce=False):
        model = wrap(network())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def train(loader, most=None):
            for batch in itertools.islice(loader, most):
                optimizer.zero_grad()
                model(given(batch)).square().mean().backward()
                for parameter in model.parameters() if reduce else ():
                    dist.all_reduce(parameter.grad)
                optimizer.step()

        train.model = model
        return train

    def shuffling(data=rows[:48], kind=DistributedSampler):
        return DataLoader(data, 4, sampler=kind(data))

    def common():
        trainer()(DataLoader(rows, 4))

    def sharded():
        trainer()(shuffling(rows))

    def sliced():
        trainer(given=lambda batch: batch[rank::2])(DataLoader(rows, 4))

    def constant():
        trainer()(DataLoader(torch.ones(96, 16), 4))

    def fsdp():
        trainer(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))(DataLoader(rows, 4))

    def by_hand():
        trainer(lambda model: model, reduce=True)(DataLoader(rows, 4))

    def pooled():
        trainer(network=lambda: Pooled(16, 1))(DataLoader(rows, 4))

    def dropout():
        torch.manual_seed(rank)
        trainer(network=lambda: toy.network(nn.Dropout()))(DataLoader(rows, 4))

    def twin_workers():
        trainer()(DataLoader(Stream(False), 4, num_workers=2, multiprocessing_context="fork"))

    def own_workers():
        trainer()(DataLoader(Stream(True), 4, num_workers=2, multiprocessing_context="fork"))

    def never_set():
        train, loader = trainer(), shuffling()
        for _ in range(3):
            train(loader)

    def new_sampler():
        train = trainer()
        for _ in range(3):
            train(shuffling())

    def persistent():
        train, sampler = trainer(), BatchSampler(DistributedSampler(rows), 8, False)
        loader = DataLoader(rows, batch_sampler=sampler, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
        for _ in range(3):
            train(loader)

    def set_each_epoch():
        train, loader = trainer(), shuffling()
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            next(iter(loader))
            train(loader)

    def new_shard():
        train = trainer()
        for shard in rows.chunk(3):
            train(shuffling(shard))

    def own_shuffle():
        class Restless(DistributedSampler):
            def __iter__(self):
                return iter(torch.randperm(24).tolist())

        train, loader = trainer(), shuffling(kind=Restless)
        for _ in range(3):
            train(loader)

    def new_trial():
        loader = shuffling()
        for _ in range(3):
            gc.collect()
            trainer()(loader)

    def unshuffled():
        train, loader = trainer(), DataLoader(rows, 8, sampler=DistributedSampler(rows, shuffle=False))
        for _ in range(3):
            train(loader)

    def evaluation():
        train, held_out = trainer(), shuffling(rows[:16])
        for _ in range(5):
            train(DataLoader(rows, 4), 2)
            with torch.no_grad():
                train.model(next(iter(held_out)))
            train(DataLoader(rows, 4), 2)
            for batch in held_out:
                train.model.module(batch)

    def peeks():
        train, held_out = trainer(), shuffling(rows[:16])
        for _ in range(5):
            next(iter(held_out))
            train(DataLoader(rows, 4), 2)

    def outcome(load):
        gc.collect()  # the previous optimizer
        batches.__dict__.update(Batches().__dict__, on=True)
        said.clear()
        load()
        return said.get(slots.DATA, {})

    reached("done", rank=rank, **{name: outcome(globals()[name]) for name in WAYS})
    dist.barrier()
    dist.destroy_process_group()
"""
DRAWN = [
    "common",
    "sharded",
    "sliced",
    "constant",
    "fsdp",
    "by_hand",
    "pooled",
    "dropout",
    "twin_workers",
    "own_workers",
]
REPEATING = ["never_set", "new_sampler", "persistent"]
NOT_REPEATING = ["set_each_epoch", "new_shard", "own_shuffle", "new_trial", "unshuffled", "evaluation", "peeks"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    script = f"    WAYS = {DRAWN + REPEATING + NOT_REPEATING}{SCRIPT}"
    job = Job(tmp_path_factory.mktemp("batches"), script, torchrun_of_release(2), **PATIENT)
    try:
        said = job.reached("done", 2)
        assert job.wait() == 0 and not job.warnings(), job.log
    finally:
        job.close()
    return sorted(said, key=lambda each: each["rank"])


def agree_on(ranks, way, field):
    first, second = (each[way]["draws"][-1] for each in ranks)
    assert first["step"] == second["step"]
    return first[field] == second[field]


def those_with(said, field):
    return [way for way in DRAWN if said[way].get(field) or said[way]["draws"][-1].get(field)]


def test_checksums_are_equal_where_the_batches_and_losses_are(ranks):
    assert [way for way in DRAWN if not agree_on(ranks, way, "batches")] == ["sharded"]
    assert [way for way in DRAWN if not agree_on(ranks, way, "losses")] == ["sharded", "sliced", "dropout"]


@pytest.mark.parametrize(
    ("field", "ways"),
    [
        ("is_altered", ["sliced"]),
        ("groups", ["fsdp"]),
        ("averages_gradients", ["by_hand"]),
        ("exchanges", ["pooled"]),
        ("noise", ["dropout"]),
        ("twin_workers", ["twin_workers"]),
        ("shard", ["sharded"]),
        ("is_varied", [way for way in DRAWN if way != "constant"]),
    ],
)
def test_each_trait_is_seen_only_where_it_is(ranks, field, ways):
    assert those_with(ranks[1], field) == ways


def test_the_sampler_is_described(ranks):
    said = ranks[1]
    assert [said[way]["sampler"] for way in ("common", "sharded", "own_workers")] == [
        "sequential",
        "distributed",
        "iterable",
    ]
    assert said["sharded"]["shard"] == [1, 2]


def test_only_a_training_sampler_that_repeats_its_order_is_counted(ranks):
    passes = {way: ranks[0][way].get("repeats", {}).get("passes") for way in REPEATING + NOT_REPEATING}
    assert passes == dict.fromkeys(REPEATING, 3) | dict.fromkeys(NOT_REPEATING)


@pytest.mark.parametrize("place", [0, -1])
def test_a_checksum_sees_the_tokens_at_either_end_of_a_padded_batch(place):
    tokens = torch.zeros(8, 4096, dtype=torch.long)
    batch = {"mask": torch.ones(8, 4096), "tokens": tokens[:, :-1]}
    before = batch_reading.checksum(batch)
    batch["tokens"][:, place] = 7
    assert batch_reading.checksum(batch) != before


def test_a_batch_without_plain_memory_has_no_checksum():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    batch = [freed, torch.ones(4, device="meta"), torch.ones(2, 2).to_sparse(), torch.ones(0), "text"]
    assert batch_reading.checksum(batch) is None


@pytest.mark.parametrize(
    ("given", "altered"),
    [
        ((4, 128), True),
        ((8, 64), True),
        ((3, 2, 64), True),
        ((8, 127), False),
        ((128, 8), False),
        ((8, 128, 32), True),
    ],
)
def test_a_part_of_a_batch_or_something_far_larger_is_not_that_batch(given, altered):
    assert batch_reading.is_altered([given], [(8, 128), (8,)]) == altered
