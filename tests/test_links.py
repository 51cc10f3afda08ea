"""Every relative link and picture in the Markdown files leads to a file, and every anchor to a heading."""

import functools
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt  # rich requires it

ROOT = Path(__file__).resolve().parents[1]
# Not by git, which a copy of the tree may lack.
FOLDERS = [each for each in ROOT.iterdir() if each.is_dir() and not each.name.startswith(".") and each.name != "build"]
PAGES = sorted(
    {*ROOT.glob("*.md"), *(page for each in FOLDERS for page in each.rglob("*.md") if "node_modules" not in page.parts)}
)


@functools.cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them of the headings: without punctuation, and numbered where one comes again."""
    seen = Counter()
    for opening, heading in zip(blocks(page), blocks(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children if part.type in ("text", "code_inline"))
            name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def links(page):
    for block in blocks(page):
        for part in block.children or ():
            if part.type in ("link_open", "image"):
                yield part.attrs["href" if part.type == "link_open" else "src"]
        for part in (block, *(block.children or ())):
            if part.type in ("html_block", "html_inline"):
                yield from re.findall(r'(?:href|src)="(.*?)"', part.content)


def is_broken(page, link):
    address = urlsplit(link)
    if address.scheme or address.netloc:
        return False
    target = page.parent / unquote(address.path) if address.path else page
    if not target.exists():
        return True
    return bool(address.fragment) and target.suffix == ".md" and unquote(address.fragment) not in anchors(target)


def broken_links(page):
    return [link for link in links(page) if is_broken(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    assert broken_links(page) == []


def test_the_pages_are_found():
    assert {ROOT / "README.md", ROOT / "docs" / "install.md", ROOT / "helm" / "distobs" / "README.md"} <= set(PAGES)


def test_a_missing_file_picture_or_heading_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# Under `distobs run`, twice?\n\n## Limits\n## Limits\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n\n"
        "[a](other.md#under-distobs-run-twice) [b](other.md#limits-1) [c](#top) [d](https://example.org/x) `[e](code)`\n\n"
        "| Table |\n|---|\n| [f](gone.md) |\n\n"
        '[over two\nlines](other.md#comment) [g](#limits) ![h](gone.png) <img src="lost.png">\n'
    )
    assert broken_links(page) == ["gone.md", "other.md#comment", "#limits", "gone.png", "lost.png"]
