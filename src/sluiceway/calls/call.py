"""What goes to a provider and what comes back, in no vendor's terms."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from sluiceway.errors import Kind
from sluiceway.schemas import Billing, Dialect, Json, Text

BucketName = Literal["rpm", "tpm", "input_tpm", "output_tpm"]  # As the settings name the limits.
Blame = Literal["request", "account", "key", "provider"]  # Whom a fault belongs to.
INSTRUCTING_ROLES = ("system", "developer")


@dataclass(frozen=True, slots=True)
class Origin:
    """How an HTTP caller wrote a call that passes through to a provider of the same dialect."""

    dialect: Dialect
    body_order: list[str]
    headers: dict[str, str]
    params: frozenset[str]  # Which of the call's `params` are the caller's, and so in its dialect.


@dataclass(frozen=True, slots=True)
class Call:
    messages: list[Json]  # In OpenAI's chat form, as are `params` and a response's tool calls.
    max_tokens: int
    params: Json  # The provider's own with the request's over them, `temperature` included.
    schema: Json | None = None
    stream: bool = False
    schema_options: Json | None = None
    texts: list[Text] = field(default_factory=list)  # To embed, in place of `messages`.
    origin: Origin | None = None  # If it is set, `messages` are in that dialect's form.
    is_translated: bool = False  # Whether its caller spoke another dialect than chat.
    unsupported: str | None = None  # Why it could not be put in a form that the provider takes.
    counted: int | None = None  # The tokens in its prompt, if the provider has counted them.


class Unsupported(Exception):
    """A provider cannot take some part of a call. The message names that part."""


@dataclass(frozen=True, slots=True)
class Tokens:
    """A call's tokens. Every other count is a part of `input` or of `output`."""

    input: int = 0
    output: int = 0
    cached: int = 0
    cache_write: int = 0
    reasoning: int = 0
    cache_write_long: int = 0  # The part of `cache_write` that is kept longer, at a higher rate.
    audio_input: int = 0
    audio_output: int = 0


class Overrun(NamedTuple):
    """How far a provider's bills have gone beyond what its cap and its listed rates allow."""

    tokens: int = 0  # Of output, beyond the cap.
    percent: int = 100  # Of the listed rates.
    tier_percent: int = 100  # Of the default tier's rates, for a call that named no tier.


NO_OVERRUN = Overrun()


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a call or a job failed, as a value. A caller sees it as `JobFailed`."""

    kind: Kind
    message: str  # Free of keys, NUL and lone surrogates, and short enough to log.
    retry_after: float | None = None
    blame: Blame | None = None  # Set if the reply shows that its kind would blame too many.
    resend: bool = False  # The adapter has learned from it how to send the same call properly.
    is_final: bool = False  # No other try or model would fare better.
    is_server_full: bool = False  # This `rate_limit` says that a server's own queue has no room.


@dataclass(frozen=True, slots=True)
class Response:
    """How a call ended. A fault can be billed too, as a refusal is."""

    billing: Billing
    fault: Fault | None = None
    text: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    members: Json = field(default_factory=dict)  # The vendor's own, for the assistant's message.
    logprobs: Json | None = None
    annotations: list[Json] = field(default_factory=list)
    vectors: list[bytes] = field(default_factory=list)  # Of float32, one for each text.
    finish_reason: str | None = None
    model: str | None = None
    request_id: str | None = None
    tokens: Tokens = Tokens()
    compactions: tuple[Tokens, ...] = ()  # Summaries of the context, each billed as a call apart.
    # What else the reply counted, by name: uses of hosted tools, and counts that we do not know.
    counts: dict[str, int] = field(default_factory=dict)
    service_tier: str | None = None
    surcharge: Decimal = Decimal(1)  # A factor on every rate, as for inference in one region.
    cost: int | None = None  # In nano-dollars, if the provider reported it.
    limits: dict[BucketName, float] = field(default_factory=dict)  # As its headers stated them.
    body: Any = None  # JSON for the ledger.
    original: Json | None = None  # The reply as it came, if the call passed through.
