"""A comparison as one HTML file that loads nothing else."""

from __future__ import annotations

from importlib import resources

import jinja2

from distobs.tensor_diff import wording
from distobs.tensor_diff.plot import error_plot
from distobs.tensor_diff.wording import Document

MAX_ROWS = 1000
_TITLES = {
    "differs": "Different",
    "unchecked": "Undecided",
    "only_in_a": "Only in A",
    "only_in_b": "Only in B",
    "close": "Within tolerance",
    "identical": "Identical",
}


def render(document: Document) -> str:
    templates = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.one_line(value) if type(value) is str else value,
    )
    tables = [
        (status, title, [tensor for tensor in document["tensors"] if tensor["status"] == status])
        for status, title in _TITLES.items()
    ]
    template = templates.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(document=document, plot=error_plot(document), tables=tables, most=MAX_ROWS, say=wording)
