"""For the few commands that cannot work in an environment without torch."""

import importlib.util
import sys

from distobs.cli.options import CannotTell


def require_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise CannotTell(
            f"`distobs {command}` needs torch, and distobs's own environment ({sys.prefix}) has none. "
            "Install torch there (under pipx: `pipx inject distobs torch`), or install distobs beside your torch too."
        )
