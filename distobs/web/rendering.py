"""The template environment. The process that runs users' own handlers loads it too, so it imports no server."""

from __future__ import annotations

import base64
import hashlib
import os
import re
from collections.abc import Mapping, MutableMapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from distobs.host import syscalls
from distobs.model import text
from distobs.model.channel_names import is_default_group
from distobs.model.frames.origin import USER, origin
from distobs.model.ranks import format_ranks, name_ranks

if TYPE_CHECKING:
    from distobs.model.findings import Diagnosis

# The navigation comes from the pages' declarations, so the server sends it to that process with each request.
NAVIGATION_HEADER = "X-Distobs-Navigation"
_FOLDER = Path(__file__).with_name("templates")
_SCRIPT = (_FOLDER / "live.js").read_text(encoding="utf-8")
# Read now: by the first request, the file system that distobs is installed on may be what the job hangs on.
_TEMPLATES = {path.name: path.read_text(encoding="utf-8") for path in _FOLDER.iterdir() if path.is_file()}
SCRIPT_SOURCE = f"'sha256-{base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}'"


class _TrimmingLoader(jinja2.DictLoader):
    """Compiling a template takes megabytes for a moment, which the agent would otherwise hold for good."""

    def load(
        self, environment: jinja2.Environment, name: str, globals: MutableMapping[str, Any] | None = None
    ) -> jinja2.Template:
        template = super().load(environment, name, globals)
        syscalls.malloc_trim()
        return template


def standing(verdict: Diagnosis) -> str:
    """The word in the badge. A job that was cancelled has no finding, but may well have hung."""
    return "cancelled" if verdict.state == "cancelled" and not verdict.findings else verdict.status


def environment(extra_templates: Mapping[str, str] | None = None) -> jinja2.Environment:
    own = _TrimmingLoader(_TEMPLATES)
    loader = jinja2.ChoiceLoader([jinja2.DictLoader(dict(extra_templates or {})), own])
    templates = jinja2.Environment(loader=loader, autoescape=True, auto_reload=False)
    templates.globals.update(root="./", navigation={}, live_script=Markup(_SCRIPT))
    templates.filters.update(
        duration=text.duration,
        size=text.size,
        sentence=text.sentence,
        standing=standing,
        ranges=format_ranks,
        name_ranks=name_ranks,
        short_path=lambda file: re.sub(r"^.*(-packages|/lib/python[\d.]+)/", "", file),
        basename=os.path.basename,
        file_and_line=lambda place: (place.file, place.line),
    )
    templates.tests["users"] = lambda frame: origin(frame.file) == USER
    templates.tests["default_group"] = is_default_group
    templates.tests["containing"] = lambda items, item: item in items
    return templates


@cache
def own_templates() -> jinja2.Environment:
    """Here a name can neither reorder the text around it nor fail to encode."""
    templates = environment()
    templates.finalize = lambda value: text.printable(value) if type(value) is str else value
    return templates
