"""How the work is paced in a large job, so that the aggregator's share of a core stays about the same."""

LARGE_JOB_RANKS = 256  # up to here, everything is sent and judged whole every second


def is_large(ranks: int) -> bool:
    return ranks > LARGE_JOB_RANKS


def report_seconds(world_size: int) -> int:
    """Between two reports of one node."""
    return max(1, world_size // 8192)


def survey_seconds(world_size: int) -> float:
    """Between two rounds of the rules on whole digests, while nothing stands still."""
    return max(4.0, world_size / 1024) if is_large(world_size) else 0.0


def busy_seconds(world_size: int) -> float:
    """What is added to deadlines for the time that the aggregator itself takes to get through all ranks."""
    return world_size / 4096 if is_large(world_size) else 0.0
