from support.servers.slurm import project, slurm

__all__ = ["project", "slurm"]
