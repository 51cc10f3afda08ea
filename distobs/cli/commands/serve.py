"""`distobs serve`: an aggregator of its own."""

from __future__ import annotations

import os

import click

from distobs import config
from distobs.cli.errors import CannotTell
from distobs.cli.options import resolve, setting_flags

_FOR_RANKS = ("aggregator", "linger", "keep_dumps", "registry", "knobs", "disable", "termination_log")


@click.command()
@setting_flags(name for name in config.FIELDS if name not in _FOR_RANKS)
def serve(**flags: object) -> None:
    """Serve a job's pages and metrics from a process of its own.

    This aggregator outlives the job's nodes. Without it, rank 0's node does that work.

    \b
    Example:
      DISTOBS_TOKEN=... distobs serve
      DISTOBS_TOKEN=... DISTOBS_AGGREGATOR=host:26000 distobs run -- torchrun ...
    """
    import asyncio

    from distobs.service import standalone

    settings = resolve(flags, serves=True)
    if not settings.token:
        raise CannotTell("distobs serve needs DISTOBS_TOKEN: the job's agents must give the same one")
    try:
        asyncio.run(standalone.serve(settings))
    except OSError as error:
        raise CannotTell(f"port {settings.port} cannot be used: {os.strerror(error.errno or 0).lower()}") from None
