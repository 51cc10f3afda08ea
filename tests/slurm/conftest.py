import os

from support.servers.slurm import project, slurm

__all__ = ["project", "slurm"]

# These take a quarter of an hour, so only `make test-slurm` runs them.
collect_ignore_glob = [] if "TEST_SLURM_ALL" in os.environ else ["test_every_*"]
