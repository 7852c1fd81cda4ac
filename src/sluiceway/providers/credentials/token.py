"""What a credential gives, and what it raises when it gives nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from sluiceway.errors import SluicewayError

FETCH_TIMEOUT_S = 30
MAX_TOKEN_LENGTH = 16_384  # Servers refuse longer headers.


class NoToken(SluicewayError):
    """A credential gave no token. The message never quotes its source, which may print secrets."""

    def __str__(self) -> str:
        return f"The credential gave no token: {super().__str__()}"


class Outgoing(NamedTuple):
    """A request that is about to be sent. AWS's signature covers all of it."""

    method: str
    url: str
    headers: dict[str, str]
    body: object


@dataclass(frozen=True, eq=False)
class Token:
    """The means to authorise requests for a time."""

    headers: Callable[[Outgoing], dict[str, str]] = field(repr=False)  # It does no I/O.
    secrets: tuple[str, ...] = field(repr=False)
    expires_at: float | None  # A Unix time, if the source has said.

    @classmethod
    def bearer(
        cls, value: str, expires_at: float | None, more: dict[str, str] | None = None
    ) -> Self:
        is_one_word = value.isascii() and value.isprintable() and " " not in value
        if not (is_one_word and 0 < len(value) <= MAX_TOKEN_LENGTH):
            raise NoToken("its output is empty, or is not one word that a header can carry")
        headers = (more or {}) | {"authorization": f"Bearer {value}"}
        return cls(lambda _: headers, (value,), expires_at)
