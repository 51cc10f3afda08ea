"""Chromium, watched for what no page may do: log an error, open a dialog, or ask another host."""

import contextlib

from playwright.sync_api import sync_playwright

from support.jobs import PATIENCE_SECONDS, need

_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]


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
