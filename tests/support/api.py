"""The HTTP API as a test's callers meet it: a real server, a key, and the stock SDK."""

import json
import re
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai

from sluiceway import Settings
from sluiceway.features.accounts import keys
from sluiceway.queue.changes import Actor
from sluiceway.queue.services import Services
from sluiceway.server import process
from sluiceway.server.app import create_app
from tests.support.waiting import wait_until


def new_key(account="acme", settings=None, **options):
    with closing(Services(settings or Settings())) as services:
        return keys.create(services, {"account": account, **options}, Actor("test", "client")).key


def says(text, **more):
    """A chat request's body."""
    return {"model": "default", "messages": [{"role": "user", "content": text}]} | more


class Server:
    """`sluiceway serve`, as a process."""

    def __init__(self, stack, *arguments, port=0, key=None, **environment):
        self._stack, self.key = stack, key or new_key()
        self.url = f"{self._start('--port', port, *arguments, **environment)}/v1"
        self.port = urlsplit(self.url).port
        self.sdk = self.client()

    def _start(self, *arguments, **environment):
        self.process = started = self._stack.spawn("serve", *arguments, **environment)

        def announced():
            assert started.exit_code is None, started.log
            return re.search(r"Serving (http://127.0.0.1:\d+)/v1", started.log)

        return wait_until(announced, 60, "a server")[1]

    def client(self, key=None, **options):
        options = {"max_retries": 0, "timeout": 60} | options
        client = openai.OpenAI(base_url=self.url, api_key=key or self.key, **options)
        return self._stack.enter_context(client)

    def send(self, path, body=None, key=None, headers=None):
        """Start a request, and give its connection, whose answer is still to be read."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        self._stack.callback(connection.close)
        headers = {"Authorization": f"Bearer {key or self.key}"} | (headers or {})
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def call(self, path, body=None, **options):
        """The status and the JSON."""
        with closing(self.send(path, body, **options)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)


class ServerThread(Server):
    """The same app on a thread of the test's process, which starts at once and has its clock."""

    def _start(self, *unused):
        stack = self._stack
        services = stack.enter_context(closing(Services(Settings())))
        listener = stack.enter_context(process.listen("127.0.0.1", 0))
        stack.enter_context(
            process.serving(create_app(services), listener, services.settings.server)
        )
        return process.address(listener)
