"""Alerts reach an address that fails for a while."""

import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sluiceway.monitoring.alerts import Alerts
from tests.support.waiting import wait_until


@contextmanager
def address_answering(*statuses):
    """Yields its URL and the providers that the posts named. After `statuses` it answers 204."""
    posted, left = [], list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posted.append(alert["provider"])
            if status := left.pop(0) if left else 204:  # 0 hangs up.
                self.send_response(status)
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", posted
        server.shutdown()


@pytest.mark.parametrize(("status", "tries"), [(500, 2), (429, 2), (0, 2), (400, 1)])
def test_an_alert_is_tried_again_after_a_failure_that_may_pass(status, tries):
    with address_answering(status) as (url, posted), closing(Alerts(url)) as alerts:
        alerts.breaker_opened("first", "auth", None)
        alerts.breaker_opened("second", "auth", None)
        wait_until(lambda: "second" in posted)
    assert posted == ["first"] * tries + ["second"]
