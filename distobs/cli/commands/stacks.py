"""`distobs stacks`: ranks grouped by where they stand, the odd ones first."""

from __future__ import annotations

import sys

import click

from distobs.cli.options import pid_option, resolve, setting_flags


@click.command()
@click.argument("target", required=False)
@pid_option
@click.option("--ranks", metavar="RANKS", help="Only these ranks, as in 0-3,7.")
@click.option("--all", "everything", is_flag=True, help="Every thread, and the frames of torch and Python too.")
@click.option("--json", "as_json", is_flag=True, help="Print the groups as JSON, with every thread and frame.")
@setting_flags(["dir", "token"])
def stacks(
    target: str | None, pid: int | None, ranks: str | None, everything: bool, as_json: bool, **flags: object
) -> None:
    """Print the ranks' stacks, with equal ones grouped.

    The ranks that a finding blames come first, then the smallest groups.

    TARGET is a run id, an address, an incident bundle or a folder of bundles. Without it, the job that you are
    running on this machine. Exits with 0 if all is well, 1 on a finding, 2 if it cannot tell.

    \b
    Examples:
      distobs stacks
      distobs stacks --ranks 2 --all
      distobs stacks --pid 4242
    """
    from distobs.cli import stack_listing, subjects, terminal

    subject = subjects.find_subject(target, pid, resolve(flags))
    listing = stack_listing.fetch(subject, ranks)
    if as_json:
        terminal.show_json(listing, subject.notes)
    else:
        terminal.show(stack_listing.lines(subject, listing, everything))
    sys.exit(terminal.exit_status(subject.diagnosis) if listing.groups else 2)
