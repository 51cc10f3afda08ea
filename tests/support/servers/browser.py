"""Chromium, watched for what no page may do: log an error, open a dialog, or ask another host."""

import contextlib

from playwright.sync_api import sync_playwright

from support.jobs import PATIENCE_SECONDS, need

_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]
PHONE = {"width": 375, "height": 740}
# The words in tables, and figures with their units, that take more than one line although they would fit on the screen.
_BROKEN_VALUES = r"""() => {
  document.querySelectorAll("main details").forEach((fold) => { fold.open = true; });
  const broken = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    if (!node.parentElement.closest("td, th")) continue;
    // In a sentence, a line may end at a hyphen or before a unit.
    const words = node.data.trim().split(/\s+/).length > 4 ? /\w+/g : /[\d.]+ (?:ms|s|min|h|[KMGT]?i?B)\b|\S+/g;
    for (const word of node.data.matchAll(words)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const boxes = [...range.getClientRects()];
      const width = boxes.reduce((sum, box) => sum + box.width, 0);
      if (new Set(boxes.map((box) => box.top)).size > 1 && width < 0.6 * innerWidth) broken.push(word[0]);
    }
  }
  return broken;
}"""


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=_FLAGS)


@contextlib.contextmanager
def visit(browser, url, within=None, expected=(), **options):
    """Every request must begin with `within`, by default the address itself. `expected` are parts of excused errors."""
    trouble, requested = [], []
    with contextlib.closing(browser.new_context(**options)) as context:
        tab = context.new_page()
        tab.set_default_timeout(1000 * PATIENCE_SECONDS)
        tab.on("console", lambda message: trouble.append(f"{message.text} ({message.location['url']})"))
        tab.on("pageerror", lambda error: trouble.append(str(error)))
        tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        tab.on("request", lambda request: requested.append(request.url))
        tab.goto(url)
        yield tab
    assert all(any(part in text for part in expected) for text in trouble), trouble
    assert all(each.startswith(within or url) for each in requested), requested


def assert_fits_a_phone(tab):
    """Opens every fold. The page must not scroll sideways, and no value in a table may break in the middle."""
    tab.set_viewport_size(PHONE)
    assert tab.evaluate(_BROKEN_VALUES) == [], tab.url
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"], tab.url
