"""A TCP relay on loopback that plays a bad network between one process and its server.

with Relay(stack.database_url) as link:
    stack.worker(SLUICEWAY_DATABASE_URL=link.url)
    link.silence()
    ...
    link.heal()
"""

import asyncio
import socket
import sys
import threading
from collections import deque
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
WINDOW = 1 << 20  # Bytes on their way in one direction, beyond which the sender has to wait.
PIECE = 1 << 14  # A limited link delivers this much at a time, so that it trickles.


class Relay:
    """`url` is the given URL with the relay's port. Each fault lasts until `heal`.

    The kernel still acknowledges what a silenced link is sent, as it would behind a stuck proxy.
    So TCP keepalives do not notice the silence; only a timeout in the program does.
    """

    def __init__(self, url):
        self._target = urlsplit(url)
        if self._target.hostname != LOOPBACK:
            raise ValueError(f"A relay leads only to {LOOPBACK}.")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relay", daemon=True)
        self._listener = None
        self._links = set()
        self._silences_new = False
        self._awaited = ()
        self._latency, self._bytes_per_second = 0, None

    def __enter__(self):
        # As for a private server, a bound socket keeps the port ours while nothing listens.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((LOOPBACK, 0))
        self.port = self._reservation.getsockname()[1]
        if sys.platform != "linux":
            self._reservation.close()
        self._thread.start()
        self.heal()
        return self

    def __exit__(self, *exception):
        self.refuse()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._reservation.close()

    @property
    def url(self):
        address = self._target.netloc.rpartition(":")[0]
        return self._target._replace(netloc=f"{address}:{self.port}").geturl()

    @property
    def connections(self):
        """How many are open now."""
        return len(self._links)

    def refuse(self):
        """Drop the open connections and refuse new ones."""
        self._run(self._refuse())

    def silence_open(self):
        """Pass nothing on the connections that are open, not even their end. New ones work."""
        self._run(self._silence(new_ones=False))

    def silence(self):
        """Pass nothing on any connection. New ones are accepted, and hear nothing."""
        self._run(self._silence(new_ones=True))

    def silence_after(self, *texts):
        """Silence each connection once it has passed these bytes to the server, in this order."""
        self._awaited = texts

    def slow(self, *, latency=0, bytes_per_second=None):
        """Add seconds to each round trip, or limit each direction of each connection."""
        self._latency, self._bytes_per_second = latency, bytes_per_second

    def heal(self):
        """End every fault. What a silenced connection was sent is delivered late."""
        self.slow()
        self._run(self._heal())

    def _run(self, step):
        asyncio.run_coroutine_threadsafe(step, self._loop).result()

    async def _refuse(self):
        if self._listener:
            self._listener.close()
            self._listener = None
        await asyncio.sleep(0.01)  # Connections that were just accepted are still being set up.
        for link in list(self._links):
            link.abort()
        await asyncio.sleep(0.01)

    async def _silence(self, new_ones):
        self._silences_new |= new_ones
        for link in self._links:
            link.is_silent = True

    async def _heal(self):
        self._silences_new, self._awaited = False, ()
        for link in list(self._links):
            link.is_silent = False
            link.client.deliver()
            link.server.deliver()
        self._listener = self._listener or await self._loop.create_server(
            lambda: _Link(self).client, LOOPBACK, self.port, reuse_address=True, backlog=1024
        )


class _Link:
    """A client's connection to the relay, and the relay's own to the server."""

    def __init__(self, relay):
        self.relay, self.is_silent = relay, relay._silences_new
        self._passed = 0  # How many of the texts of `silence_after` have reached the server.
        self.client, self.server = _End(self), _End(self)
        self.client.other, self.server.other = self.server, self.client
        self._connecting = relay._loop.create_task(self._connect())
        relay._links.add(self)

    async def _connect(self):
        loop, port = self.relay._loop, self.relay._target.port
        try:
            await loop.create_connection(lambda: self.server, LOOPBACK, port)
        except OSError:
            self.server.connection_lost(None)

    def passed_to_server(self, data):
        awaited = self.relay._awaited
        if self._passed < len(awaited) and awaited[self._passed] in data:
            self._passed += 1
            self.is_silent |= self._passed == len(awaited)

    def abort(self):
        self.relay._links.discard(self)
        self._connecting.cancel()
        for end in (self.client, self.server):
            if end.transport:
                end.transport.abort()


class _End(asyncio.Protocol):
    """One side of a link. What it receives waits in a queue until it is due at the other."""

    def __init__(self, link):
        self._link, self._relay, self._loop = link, link.relay, link.relay._loop
        self.transport = self.other = self._timer = None
        self.is_writable = self._is_lost = False
        self._queue, self._queued_bytes = deque(), 0  # Of (due, data); b"" is the end.
        self._wire_free_at = 0

    def connection_made(self, transport):
        self.transport = transport
        self.resume_writing()

    def pause_writing(self):
        self.is_writable = False

    def resume_writing(self):
        self.is_writable = True
        self.other.deliver()

    def connection_lost(self, error):
        self.transport, self.is_writable, self._is_lost = None, False, True
        self._queue.append((0, b""))
        self.deliver()

    def data_received(self, data):
        now, delay = self._loop.time(), self._relay._latency / 2
        if rate := self._relay._bytes_per_second:
            for start in range(0, len(data), PIECE):
                piece = data[start : start + PIECE]
                self._wire_free_at = max(self._wire_free_at, now) + len(piece) / rate
                self._queue.append((self._wire_free_at + delay, piece))
        else:
            self._queue.append((now + delay, data))
        self._queued_bytes += len(data)
        self.deliver()

    def deliver(self):
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._queue and not self._link.is_silent and self.other.is_writable:
            due, data = self._queue[0]
            if due > self._loop.time():
                self._timer = self._loop.call_at(due, self.deliver)
                break
            self._queue.popleft()
            self._queued_bytes -= len(data)
            if data:
                self.other.transport.write(data)
                if self is self._link.client:
                    self._link.passed_to_server(data)
            else:
                self.other.transport.close()
        if self._is_lost and self.other._is_lost:
            self._relay._links.discard(self._link)
        if not self.transport:
            return
        if self._queued_bytes > WINDOW:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()
