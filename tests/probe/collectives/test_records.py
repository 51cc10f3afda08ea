"""What the probe records of each operation. tests/release/run.sh repeats these on a torch whose groups take hooks."""

import contextlib

import pytest

from distobs.model.channel_names import BALANCE_MODULUS
from support.jobs import PATIENT, RELEASE, Job, torchrun_of_release

# A rank reads its own file, as the agent would.
READER = """
    import json, linecache, threading, warnings, weakref
    from distobs.probe.shm.recorder import recorder
    from distobs.probe.sources.collectives.channels import channels
    from distobs.probe.sources.collectives.operations import operations
    from distobs.protocol import layout

    warnings.simplefilter("ignore")

    def calls():
        table = recorder.memory[layout.TABLE_AT : layout.TABLE_AT + int(recorder.cells[layout.TABLE_USED])]
        return {number: record for kind, number, record in map(json.loads, table.splitlines()) if kind == "call"}

    def recorded(action):
        first = int(recorder.cells[layout.HEAD]) + 1
        action()
        found = []
        for index in range(first, int(recorder.cells[layout.HEAD]) + 1):
            offset = layout.RING_AT + index % layout.RING_EVENTS * layout.EVENT.size
            _, elements, kind, call, *_, seq, _ = layout.EVENT.unpack_from(recorder.memory, offset)
            if kind == layout.OP_EVENT:
                found.append(calls()[call] | {"elements": elements, "seq": seq})
        return found

    def awaited():
        call = calls().get(recorder.cells[layout.WAIT_CALL])
        return call and [call["op"], call["channel"], recorder.cells[layout.WAIT_SEQ]]
"""

ON_THE_HOST = """
    import torch.distributed._functional_collectives as functional
    from concurrent.futures import ThreadPoolExecutor
    from datetime import timedelta
    from distobs.probe.attachment import attachment
    from distobs.probe.sources.collectives.splits import splits

    rank = toy.join()
    world, other, ones, said = dist.group.WORLD, 1 - rank, torch.ones, {}
    two = lambda: [ones(3), ones(3)]
    has_meta = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "Meta")
    forms = {
        "all_reduce": lambda: dist.all_reduce(ones(3)),
        "coalesced": lambda: dist.all_reduce_coalesced([ones(3), ones(4)]),
        "all_gather": lambda: dist.all_gather(two(), ones(3)),
        "into_tensor": lambda: dist.all_gather_into_tensor(ones(6), ones(3)),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(ones(3), ones(6)),
        "broadcast": lambda: dist.broadcast(ones(3), 1),
        "reduce": lambda: dist.reduce(ones(3), 1),
        "gather": lambda: dist.gather(ones(3), two() if rank else None, 1),
        "scatter": lambda: dist.scatter(ones(3), two() if rank else None, 1),
        "all_to_all": lambda: dist.all_to_all_single(ones(4), ones(4)),
        "barrier": dist.barrier,
        "monitored": dist.monitored_barrier,
        "transfer": lambda: (dist.recv if rank else dist.send)(ones(3), other, tag=7),
        "functional": lambda: functional.all_reduce(ones(3), "sum", world).wait(),
        "meta": lambda: has_meta and dist.all_reduce(ones(3, device="meta")),
    }
    fields = lambda call: [call[name] for name in ("op", "channel", "peer", "elements")]
    said["forms"] = {name: list(map(fields, recorded(form))) for name, form in forms.items()}
    said["kernel"] = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
    said["has_hooks"] = hasattr(world, "register_pre_hook")

    def reductions():
        for op in (dist.ReduceOp.MAX, dist.ReduceOp.SUM, dist.ReduceOp.MAX):
            dist.all_reduce(ones(1), op)
        dist.reduce(ones(1), 0, dist.ReduceOp.MIN)
        functional.all_reduce(ones(3), "max", world).wait()

    said["reductions"] = [call.get("reduction") for call in recorded(reductions)]

    def exchange(sends, receives):
        dist.all_to_all_single(ones(sum(receives), 5), ones(sum(sends), 5), receives, sends)
        splits.add_balances(mark := {})
        start = splits._rings["0"].cell + channels.by_name["0"].issued % splits._rings["0"].entries * 5
        return [list(recorder.cells[start + 1 : start + 5]), mark["balances"]["0"]]

    said["splits"] = [exchange([[1, 2], [3, 4]][rank], [[1, 3], [2, 4]][rank]), exchange([1, 1], [1, 1 + other])]

    def in_a_pool():
        with ThreadPoolExecutor() as pool:
            pool.submit(dist.all_reduce, ones(1)).result()

    said["pool"] = [frame[2] for frame in recorded(in_a_pool)[0]["frames"]]
    short = dist.new_group(timeout=timedelta(seconds=500))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=700))
    said["timeouts"] = attachment.identity["timeouts"]

    def helper(*_):
        dist.all_reduce(ones(1))

    def left():
        helper()

    def right():
        helper()

    class Layer(nn.Module):
        forward = helper

    def nested(depth):
        return nested(depth - 1) if depth else helper()

    def places():
        for _ in range(2):
            for each in (Layer(), left, right, helper, lambda: nested(1), lambda: nested(2)):
                each()

    names = lambda call: [frame[2] for frame in call["frames"]]
    said["places"] = [names(call)[: names(call).index("places")] for call in recorded(places)]

    before = channels.by_name["0"].issued
    if rank:
        try:
            dist.all_gather([ones(2), ones(2)], ones(3))
        except RuntimeError:
            said["refused"] = True
    said["after_refusal"] = recorded(helper)[0]["seq"] - before
    said["checksum"] = channels.by_name["0"].checksum

    group = dist.new_group()
    kept = ones(1)  # gloo's thread would need the GIL to free it, which an old torch holds as it destroys a group
    dist.all_reduce(kept, group=group)
    reference = weakref.ref(group)
    dist.destroy_process_group(group)
    del group
    said["freed"] = reference() is None

    # C++ holds the first of these past the interpreter's end, and the second has no more than a name there.
    getattr(torch._C._distributed_c10d, "_set_process_group", id)(dist.new_group())
    store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
    own = dist.ProcessGroup(store, rank, 2)
    own._register_backend(torch.device("cpu"), own.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, 2))
    own._set_default_backend(own.BackendType.GLOO)
    own._set_group_name("own")
    torch._C._distributed_c10d._register_process_group("own", own)
    said["outside"] = [call["channel"] for call in recorded(lambda: [own.allreduce([kept]).wait(), helper()])]
    del own
    reached(f"done{rank}", **said)
"""

ON_A_DEVICE = """
    import torch.distributed.checkpoint as dcp
    from support import simulated_gpu as gpu

    rank = toy.join()
    gpu.install()
    said, tensor = {}, gpu.on_gpu(torch.ones(3))
    numbers = lambda action: [[call["channel"], call["seq"]] for call in recorded(action)]
    reduce = lambda **options: dist.all_reduce(tensor, **options)
    said["halves"] = numbers(lambda: [reduce(), dist.all_reduce(torch.ones(1)), dist.barrier(), reduce()])

    def capture():
        with gpu.capture(gpu.Graph()):
            reduce()

    said["captured"] = numbers(capture) if rank else []

    def saving():
        future = dcp.async_save({"weight": torch.ones(4)}, checkpoint_id="saved")
        reduce()
        future.result()

    said["saving"] = sorted({channel for channel, _ in numbers(saving)})
    channels.add_counts(mark := {})
    said["marked"] = {name: count for name, (count, _) in mark["counts"].items()}

    class Reduces(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            reduce()
            work = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
            if work:
                threading.Thread(target=watch).start()
                work.wait()
            else:
                gate("seen")
                dist.all_reduce(torch.ones(1))
            return gradient

    def watch():
        while not (found := awaited()):
            time.sleep(0.01)
        said["in_backward"] = found[:2]
        open("seen.gate", "w").close()

    launches = said["launches"] = []
    gpu.before_launch(lambda: launches.append(awaited()))
    reduce()
    reduce(async_op=True)
    launches.append(awaited())
    Reduces.apply(torch.ones(1, requires_grad=True)).backward()
    background = threading.Thread(target=reduce)
    background.start()
    background.join()
    gpu.before_launch(None)

    order = said["order"] = []
    gpu.before_launch(lambda: order.append("launch"))
    operations.on_device_op = lambda *given: order.append(given[2:]) or (lambda: order.append("after"))
    reduce()
    # gloo cannot coalesce, so something that looks around stands in for the launch of a batch.
    launch_batch = lambda *_: said.update(batch=awaited())
    gpu._replace_beneath_wrappers(dist.ProcessGroup, "_end_coalescing", lambda _: launch_batch)
    dist.group.WORLD._end_coalescing(torch.device("cpu"))
    said["after_batch"] = awaited()
    gpu.synchronize()
    reached(f"done{rank}", **said)
    gate()
"""


def start(folder, script):
    return contextlib.closing(Job(folder, READER + script, torchrun_of_release(2), **PATIENT))


@pytest.fixture(scope="module")
def on_the_host(tmp_path_factory):
    with start(tmp_path_factory.mktemp("host"), ON_THE_HOST) as job:
        assert job.wait() == 0, job.log
        assert not job.warnings()
        return job.reached("done0") + job.reached("done1")


def test_each_form_is_recorded_once_with_what_the_ranks_must_agree_on(on_the_host):
    for rank, said in enumerate(on_the_host):
        transfer = ["recv", "0 recv 0 7", 0, 3] if rank else ["send", "0 send 1 7", 1, 3]
        assert said["forms"] == {
            "all_reduce": [["all_reduce", "0", None, 3]],
            "coalesced": [["all_reduce", "0", None, 7]],
            "all_gather": [["all_gather", "0", None, 6]],
            "into_tensor": [["all_gather", "0", None, 6]],
            "reduce_scatter": [["reduce_scatter", "0", None, 6]],
            "broadcast": [["broadcast", "0", 1, 3]],
            "reduce": [["reduce", "0", 1, 3]],
            "gather": [["gather", "0", 1, 3]],
            "scatter": [["scatter", "0", 1, 3]],
            "all_to_all": [["all_to_all", "0", None, -1]],
            "barrier": [["barrier", "0", None, -1]],
            "monitored": [["barrier", "0", None, -1]],
            "transfer": [transfer],
            "functional": [["all_reduce", "0", None, 3]],
            "meta": [],
        }


def test_a_reduction_is_recorded_where_python_issues_it(on_the_host):
    assert on_the_host[0]["reductions"] == ["MAX", "SUM", "MAX", "MIN", None]


def test_split_sizes_are_recorded_in_elements_and_balance_only_while_they_fit(on_the_host):
    fitting, too_few = zip(*(said["splits"] for said in on_the_host), strict=True)
    assert [sizes for sizes, _ in fitting] == [[5, 10, 5, 15], [15, 20, 10, 20]]
    assert sum(balance for _, balance in fitting) % BALANCE_MODULUS == 0
    assert sum(balance for _, balance in too_few) % BALANCE_MODULUS != 0


def test_an_operation_of_a_pools_thread_has_the_line_that_started_the_thread(on_the_host):
    assert on_the_host[0]["pool"][0] == "in_a_pool"


def test_each_groups_timeout_is_known_also_after_it_has_changed(on_the_host):
    assert sorted(on_the_host[0]["timeouts"].values()) == [500, 700]


def test_a_torch_whose_groups_take_hooks_gets_no_kernel_on_its_collectives(on_the_host):
    assert [said["kernel"] for said in on_the_host] == [not said["has_hooks"] for said in on_the_host]


def test_a_helper_that_is_called_from_several_places_has_each_callers_frames(on_the_host):
    once = [
        ["helper"],
        ["helper", "left"],
        ["helper", "right"],
        ["helper"],
        ["helper", "nested", "nested", "<lambda>"],
        ["helper", "nested", "nested", "nested", "<lambda>"],
    ]
    assert on_the_host[0]["places"] == once * 2


def test_a_call_that_one_rank_has_refused_leaves_the_ranks_in_step(on_the_host):
    first, second = on_the_host
    assert (second["refused"], first["after_refusal"], second["after_refusal"]) == (True, 1, 1)
    assert first["checksum"] == second["checksum"]


def test_a_destroyed_group_is_freed_and_one_from_outside_torch_distributed_is_seen(on_the_host):
    assert [(said["freed"], said["outside"]) for said in on_the_host] == [(True, ["own", "0"])] * 2


@pytest.fixture(scope="module")
def on_a_device(tmp_path_factory):
    if RELEASE < (2, 9):
        pytest.skip("the simulated GPU needs torch.library.get_kernel")
    with start(tmp_path_factory.mktemp("device"), ON_A_DEVICE) as job:
        said = job.reached("done0") + job.reached("done1")
        job.until(lambda: "on the CPU" in job.get("/collectives").text, "the name of the host's half")
        job.finish()
        assert "Nothing was found" in job.log and not job.warnings(), job.log
    return said


def test_simulated_async_save_counts_on_the_hosts_half_and_in_no_mark(on_a_device):
    for said in on_a_device:
        assert said["halves"] == [["0", 1], ["0/cpu", 1], ["0/cpu", 2], ["0", 2]]
        assert (said["saving"], said["marked"]) == (["0", "0/cpu"], {"0": 3})


def test_simulated_capture_of_a_graph_is_not_counted(on_a_device):
    assert on_a_device[1]["captured"] == []


def test_simulated_launch_shows_as_a_wait_unless_it_is_in_the_background(on_a_device):
    waits = [["all_reduce", "0", seq] for seq in (4, 5, 6)]
    assert on_a_device[0]["launches"] == [waits[0], waits[1], None, waits[2], None]


def test_simulated_launch_of_a_batch_shows_as_a_wait_for_its_last_member(on_a_device):
    assert (on_a_device[0]["batch"], on_a_device[0]["after_batch"]) == (["all_reduce", "0", 8], None)


def test_simulated_wait_on_autograds_thread_shows(on_a_device):
    assert on_a_device[0]["in_backward"] == ["all_reduce", "0/cpu"]


def test_simulated_devices_watcher_is_called_on_both_sides_of_the_launch(on_a_device):
    assert on_a_device[0]["order"] == [[True], "launch", "after"]
