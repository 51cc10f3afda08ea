"""`python -m distobs`."""

from distobs.cli.main import main

main(prog_name="distobs")
