"""One file for each page, which declares it in `ROUTES` and builds its content. `page` has what they share."""

from typing import Any  # SHIM


def __getattr__(name: str) -> Any:  # SHIM
    if name != "PAGES":
        raise AttributeError(name)
    from distobs.web.registry import PAGES

    return PAGES
