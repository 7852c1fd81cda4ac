"""Web apps on gevent or eventlet. With `--preload`, gunicorn patches after importing them."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

APP = """
{before}
from sluiceway import Client
from sluiceway.tasks import generate

client = Client()

{after}

def serve(number):
    if number % 3 == 0:
        return generate.delay(f"Question {{number}}").get(timeout=30)["text"]
    job = client.submit(f"Question {{number}}", stream=number % 3 == 1)
    return "".join(job.stream(30)) if number % 3 == 1 else job.result(30).text

print(*Pool(90).imap(serve, range(90)), sep="\\n")
"""
GEVENT = "from gevent import monkey; monkey.patch_all(); from gevent.pool import Pool"
EVENTLET = "import eventlet; eventlet.monkey_patch(); Pool = eventlet.GreenPool"


def serve(before="", after=""):
    program = [sys.executable, "-c", APP.format(before=before, after=after)]
    return subprocess.run(program, capture_output=True, text=True, timeout=90)


@pytest.mark.parametrize(
    "patch", [{"after": GEVENT}, {"before": EVENTLET}], ids=["gevent", "eventlet"]
)
def test_ninety_requests_at_once_are_all_answered(stack, patch):
    stack.start()

    done = serve(**patch)

    expected = [f"Simulated answer to: Question {number}" for number in range(90)]
    assert done.stdout.splitlines() == expected, done.stderr


def test_eventlet_that_patches_too_late_is_told_what_to_do(stack):
    assert "ConfigError: Call eventlet.monkey_patch() before" in serve(after=EVENTLET).stderr
