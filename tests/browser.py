"""Headless Chromium for the tests of pages. A test module imports both fixtures, ``chromium`` and ``page``."""

import shutil

import pytest

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def chromium():
    """Playwright runs an event loop in this thread until the module ends."""
    api = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*_OFFLINE, "--disable-gpu", "--no-first-run"])
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """A page with empty storage. An error in its console or a request to the network fails the test."""
    faults = []
    with chromium.new_context(viewport={"width": 1200, "height": 900}, offline=True) as context:
        context.on("console", lambda message: message.type == "error" and faults.append(message.text))
        context.on("weberror", lambda error: faults.append(str(error.error)))
        context.on("request", lambda sent: sent.url.startswith(("file:", "data:", "blob:")) or faults.append(sent.url))
        yield context.new_page()
    assert not faults
