"""The protocol that every provider follows."""

from collections.abc import Callable
from typing import Protocol

from sluiceway.calls.call import Call, Response
from sluiceway.schemas import Event, Json

OnEvent = Callable[[Event], None]


class Provider(Protocol):
    def prepare(self, call: Call) -> Json:
        """The request in the vendor's form. It is written to the ledger, so it holds no key.

        Raises `Unsupported` for a part of the call that this provider cannot take.
        """

    def ignored(self, call: Call) -> list[str]:
        """The names of the call's hints that `prepare` leaves out."""

    async def send(self, body: Json, on_event: OnEvent) -> Response:
        """Send one request, once, and pass each streamed piece to `on_event` as it comes.

        Whatever the provider does is a `Response`, never an exception. The caller bounds the
        whole call by cancelling it.
        """

    async def close(self) -> None: ...
