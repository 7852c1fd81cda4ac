"""A provider that keeps each request as it came, and replies with exactly what a test gives it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class Received(NamedTuple):
    path: str
    headers: dict[str, str]
    body: Any


class Recorder(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.received, self.replies = [], []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reply(self, answer, status=200):
        """Queue a JSON body, or a list of events. A function in that list is called in its turn."""
        self.replies.append((status, answer))

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.received.append(Received(self.path, headers, body))
        status, answer = (self.server.replies or [(400, {"error": "No reply is queued"})]).pop(0)
        is_whole = isinstance(answer, dict)
        self.send_response(status)
        self.send_header("content-type", "application/json" if is_whole else "text/event-stream")
        self.end_headers()
        if is_whole:
            self.wfile.write(json.dumps(answer).encode())
            return
        for event in answer:
            if callable(event):
                event()
            elif isinstance(event, str):
                self.wfile.write(f"data: {event}\n\n".encode())
            else:
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *unused):
        pass


def events_in(response):
    """Each event of a stream as it comes, parsed unless it is `[DONE]`."""
    name = None
    for line in map(bytes.decode, response):
        if line.startswith("event: "):
            name = line.removeprefix("event: ").strip()
        elif line.startswith("data: "):
            data = line.removeprefix("data: ").strip()
            event = data if data == "[DONE]" else json.loads(data)
            assert name == (None if data == "[DONE]" else event.get("type"))
            yield event
            name = None
