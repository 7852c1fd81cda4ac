"""The protocol that every provider follows."""

from collections.abc import Callable
from typing import Protocol

from sluiceway.policy.calls import Call, Response
from sluiceway.schemas import Json

OnText = Callable[[str], None]


class Provider(Protocol):
    def prepare(self, call: Call) -> Json:
        """The request in the vendor's form. It is written to the ledger, so it holds no key."""

    async def send(self, body: Json, on_text: OnText) -> Response:
        """Send one request, once, and pass streamed text to `on_text` as it comes.

        Whatever the provider does is a `Response`, never an exception. The caller bounds the
        whole call by cancelling it.
        """

    async def close(self) -> None: ...
