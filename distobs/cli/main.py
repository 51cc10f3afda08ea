"""The `distobs` command."""

import click

from distobs import __version__
from distobs.cli.commands.demo import demo
from distobs.cli.commands.diff import diff
from distobs.cli.commands.doctor import doctor
from distobs.cli.commands.dump import dump
from distobs.cli.commands.env import env
from distobs.cli.commands.knob import knob
from distobs.cli.commands.report import report
from distobs.cli.commands.run import run
from distobs.cli.commands.runs import runs
from distobs.cli.commands.serve import serve
from distobs.cli.commands.stacks import stacks
from distobs.cli.commands.top import top


@click.group(
    commands=[run, env, demo, doctor, report, runs, top, stacks, dump, diff, knob, serve],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="distobs")
def main() -> None:
    """Names the rank, the line and the reason when a distributed PyTorch job goes wrong.

    \b
    Example:
      distobs run -- torchrun --nproc-per-node 4 train.py
    """
