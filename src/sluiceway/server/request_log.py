"""An id on every reply. A request that gets an error is logged, and recorded for its key."""

import logging
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluiceway.features.accounts import refusals
from sluiceway.features.accounts.refusals import Refusal
from sluiceway.monitoring.http import REFUSAL
from sluiceway.openai_format.errors import ApiError
from sluiceway.queue.services import Services

log = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
UNKNOWN_KEY = "unknown"
_ID_HEADERS = (ID_HEADER.encode(), b"request-id")  # Anthropic's clients read the second.
_ENTRY = "sluiceway.log_entry"
_NAME = re.compile(r"[\w./-]{0,100}", re.ASCII)
_KEY = re.compile(r"sw-[0-9a-f]{8,}")


@dataclass(slots=True)
class Entry:
    """What is known of a request so far. The code that learns each thing fills it in."""

    id: str
    key_id: str = UNKNOWN_KEY
    job_id: str | None = None
    error: ApiError | None = None

    @classmethod
    def new(cls) -> "Entry":
        return cls(f"req_{secrets.token_hex(12)}")

    def write(self, error: ApiError, what: str) -> None:
        """Log the error's code and parameter. Its message is left out: it may quote a prompt."""
        param = f" param={_as_name(error.param)}" if error.param else ""
        log.warning(
            "Refused %s: status=%d reason=%s%s key=%s request=%s",
            *(what, error.status, error.code, param, self.key_id, self.id),
            extra={"job_id": self.job_id},
        )


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope[_ENTRY]
    return entry


class RequestLog:
    """ASGI middleware. It goes outside Starlette's, so that it also sees the reply to a bug."""

    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app, self._services = app, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = scope[_ENTRY] = Entry.new()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message["headers"],
                    *((n, entry.id.encode()) for n in _ID_HEADERS),
                ]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if (error := entry.error) and error.code != "hung_up":
                what = f"{scope['method']} {_as_name(scope['path'])}"
                entry.write(error, what)
                scope[REFUSAL] = entry.key_id, error.code
                if entry.key_id != UNKNOWN_KEY:
                    refusal = Refusal(
                        at=datetime.now(UTC),
                        request=what,
                        status=error.status,
                        reason=error.code,
                        param=error.param and _as_name(error.param),
                        job_id=entry.job_id,
                    )
                    refusals.record(self._services.redis, entry.key_id, refusal)


def _as_name(given: str) -> str:
    """Cut a caller's path or member short where it stops looking like a name. Hide any key."""
    found = _NAME.match(_KEY.sub("sw-...", given))
    return found[0] if found else ""
