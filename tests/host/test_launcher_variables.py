import pytest

from distobs.host import launchers


@pytest.mark.parametrize("options", [(), ("-u",), ("-X", "faulthandler"), ("-W", "ignore")])
def test_a_launcher_is_known_behind_the_interpreters_options(options):
    assert launchers.starts_ranks(["python", *options, "-m", "torch.distributed.run", "train.py"])
    assert not launchers.starts_ranks(["python", *options, "train.py", "torchrun"])


def test_a_run_id_names_the_job_unless_torchrun_made_it_up():
    chosen = "llama-seventy-billion-long-contexts1"  # as long as a UUID, and with as many hyphens
    assert launchers.job_name({launchers.ELASTIC_RUN: chosen}) == chosen
    for made_up in ("none", "0b5f3c1e-7a42-4d0c-9e55-1f2a3b4c5d6e"):
        assert launchers.job_name({launchers.ELASTIC_RUN: made_up}) is None


def test_a_world_size_that_no_aggregator_would_accept_gives_no_position():
    assert launchers.position({"RANK": "1", "WORLD_SIZE": str(1 << 20)}, launchers.TORCH) == (1, 1 << 20)
    assert launchers.position({"RANK": "1", "WORLD_SIZE": str(1 << 21)}, launchers.TORCH) is None
