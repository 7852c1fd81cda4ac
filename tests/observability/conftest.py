"""The browser that the dashboard's tests drive."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import require

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    """It lasts for one module, since its event loop would be in the way of `asyncio.run`."""
    require(chromium := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, a breach of the policy, or a request elsewhere."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        yield page
        assert faults == []
