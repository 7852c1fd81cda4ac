"""The dashboard as a visitor meets it: in Chromium, on a desktop and on a phone.

The fixture `page` is in tests/observability/conftest.py.
"""

from contextlib import ExitStack, closing

from playwright.sync_api import expect

from sluiceway import Settings
from sluiceway.dashboard import Login, create_app
from sluiceway.queue.services import Services
from sluiceway.server import process

SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 800}}


class Site(ExitStack):
    """A dashboard on a thread of the test's process. It starts at once, on the stack's clock."""

    def __init__(self, login, port, options):
        super().__init__()
        self.login = login
        services = self.enter_context(closing(Services(Settings())))
        listener = self.enter_context(process.listen("127.0.0.1", port))
        self.url, self.port = process.address(listener), listener.getsockname()[1]
        app = create_app(services, login, **options)
        self.enter_context(process.serving(app, listener, services.settings.server))

    def visit(self, page, path="/"):
        """Sign in with the dashboard's link, and open this page."""
        page.goto(f"{self.url}{path}{'&' if '?' in path else '?'}token={self.login.secret}")


def serve_dashboard(stack, login=None, port=0, **options):
    """Start a dashboard with the stack's present settings, and the options of `create_app`."""
    return stack.enter_context(Site(login or Login.from_environment(), port, options))


def each_width(page):
    """Give the page each screen's size in turn, and yield that screen's name."""
    for name, size in SCREENS.items():
        page.set_viewport_size(size)
        yield name


def assert_fits(page):
    """Check that the page as a whole does not scroll sideways."""
    width = page.evaluate("document.documentElement.scrollWidth")
    assert width <= page.viewport_size["width"], page.url


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def done(page, message):
    """Wait for the message that says what an action did."""
    expect(page.get_by_role("status")).to_contain_text(message)
