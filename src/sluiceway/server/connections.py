"""The limits on one connection: how long a request may take to arrive, and a reply to be read."""

import asyncio
from typing import Any

from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sluiceway.config.sections import ServerSettings
from sluiceway.openai_format.errors import ApiError
from sluiceway.server.request_log import ID_HEADER, Entry

MAX_HEAD_BYTES = 64_000
SLOWEST_UPLOAD = 100_000  # Bytes a second.


def headers_too_large() -> ApiError:
    return ApiError(431, "headers_too_large", "The headers are over the limit of 64 KB.")


class BoundedProtocol(HttpToolsProtocol):
    """Closes a connection that sends too slowly, has endless headers, or leaves a reply unread.

    Uvicorn bounds none of these, and the app sees nothing until the headers are whole. Only the
    callbacks of asyncio and of httptools are overridden, and the reply to what is not HTTP.
    """

    def __init__(self, limits: ServerSettings, **options: Any) -> None:
        super().__init__(**options)
        self._grace, self._send_timeout = limits.upload_timeout, limits.send_timeout
        self._clock = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None
        self._received, self._is_in_body = 0, False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        transport.set_write_buffer_limits(0)  # So writing pauses whenever any byte is left unsent.
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        self._start_timer()
        self._received += len(data)
        super().data_received(data)
        if not self._is_in_body and self._received > MAX_HEAD_BYTES:
            self._refuse(headers_too_large())

    def on_headers_complete(self) -> None:
        self._is_in_body = True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._stop_timer()
        super().on_message_complete()

    def pause_writing(self) -> None:
        # Closing would wait for the unsent bytes to be read, and so keep them for ever.
        self._unread_timer = self._clock.call_later(self._send_timeout, self._socket.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._stop_unread_timer()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._stop_unread_timer()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError(400, "invalid_http", "The request is not valid HTTP."))

    def _start_timer(self) -> None:
        if self._timer is None:
            self._timer = self._clock.call_later(self._grace, self._check_pace, 0)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._received, self._is_in_body = None, 0, False

    def _stop_unread_timer(self) -> None:
        if self._unread_timer:
            self._unread_timer.cancel()

    def _check_pace(self, received_before: int) -> None:
        if self._received - received_before >= self._grace * SLOWEST_UPLOAD:
            self._timer = self._clock.call_later(self._grace, self._check_pace, self._received)
        elif self._received:
            message = (
                f"The request took over {self._grace:g} s to arrive, at under 100 KB a second."
            )
            self._refuse(ApiError(408, "upload_too_slow", message))
        else:
            self._socket.close()

    def _refuse(self, error: ApiError) -> None:
        body, entry = to_json(error.body()), Entry.new()
        head = (
            f"HTTP/1.1 {error.status} \r\ncontent-type: application/json\r\n"
            f"{ID_HEADER}: {entry.id}\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        if not self._socket.is_closing():
            entry.write(error, "a connection")
            self._socket.write(head.encode() + body)
            self._socket.close()
