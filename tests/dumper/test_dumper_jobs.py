"""The tensor dumper in real jobs: ranks, shards, metrics, forks and endings."""

import torch

from support.jobs import torchrun


def test_ranks_agree_on_a_folder_without_a_collective(launch, tmp_path):
    source = """
    from distobs import dumper
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    if os.environ["RANK"] == "1":
        dumper.dump("alone", 1)
        dumper.flush()
    dist.init_process_group("gloo")
    dumper.dump("sharded", distribute_tensor(torch.arange(5.0), init_device_mesh("cpu", (2,)), [Shard(0)]))
    dumper.step()
    dumper.flush()
    reached("dumped")
    gate("end")
    dist.destroy_process_group()
    """
    job = launch(source, torchrun(2), DISTOBS_DUMPER_ENABLE="1", DISTOBS_DUMPER_DIR=str(tmp_path / "dumps"))
    job.reached("dumped", 2)
    metrics = job.metrics(lambda metrics: metrics.per_rank("dumper_dumps_total", kind="value") == [1, 2])
    assert metrics.per_rank("dumper_forward_passes_total") == [1, 1]
    assert metrics.per_rank("dumper_file_size_bytes_count") == [1, 2]
    job.finish()
    assert "warning" not in job.log
    (folder,) = (tmp_path / "dumps").iterdir()
    saved = torch.load(next(folder.glob("*rank=1*sharded*")), weights_only=True)
    assert saved["value"].tolist() == [3, 4]
    assert saved["meta"]["distobs"]["shard"] == {
        "global_shape": [5], "offset": [3], "mesh": [0, 1], "mesh_dim_names": None, "coordinate": [1],
        "placements": ["shard:0"],
    }  # fmt: skip


def test_forked_ranks_and_uncaught_exceptions_lose_nothing(launch, tmp_path):
    source = """
    import distobs.dumper.stats
    from distobs import dumper
    from distobs.dumper import dumper as same

    def burst(name):
        for number in range(100):
            same.dump(name, torch.ones(9) * number)

    def rank(number):
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=number, world_size=2)
        burst("child")

    dumper.configure(enable=True, enable_output_console=False)
    burst("parent")
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
    burst("parent")
    raise RuntimeError("the end")
    """
    job = launch(source, watched=False, DUMPER_DIR=str(tmp_path / "dumps"))
    assert job.wait() == 1 and "the end" in job.log, job.log
    names = [[path.name.split("___")[3] for path in folder.glob("*.pt")] for folder in (tmp_path / "dumps").iterdir()]
    assert sorted(names) == [["name=child"] * 200, ["name=parent"] * 200]


def test_the_scripts_dumper_leaves_a_graph_whole_while_it_is_off(launch):
    source = """
    from distobs import dumper

    @torch.compile(backend="eager", fullgraph=True)
    def step(x):
        dumper.on_forward_pass_start()
        dumper.dump("x", x)
        dumper.step()
        return x + 1

    assert step(torch.ones(1)).item() == 2
    assert isinstance(dumper.dumper, dumper.Dumper) and "step" not in vars(dumper.dumper)
    """
    job = launch(source, watched=False)
    assert job.wait() == 0, job.log


def test_a_child_inherits_no_lock_that_the_writer_held(launch):
    source = """
    import threading
    from distobs.dumper.storage.writer import writer

    lock, taken = threading.Lock(), threading.Event()

    def work():
        with lock:
            taken.set()
            time.sleep(0.2)  # stands for a slow disk

    writer.submit(work)
    taken.wait()
    if not os.fork():
        os._exit(lock.locked())
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    job = launch(source, watched=False)
    assert job.wait() == 0, job.log
