"""The models of requests, replies, jobs and the ledger, as callers see them and as stored."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import count
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidationInfo, field_validator

from sluiceway.errors import JobFailed, Kind

Json = dict[str, Any]
Text = str | list[int]  # To embed. A list is its token ids.
KindName = Literal["chat", "embeddings"]
Dialect = Literal["chat", "responses", "messages"]  # OpenAI's two APIs, and Anthropic's.
Priority = Literal["high", "medium", "low"]
State = Literal["queued", "waiting", "running", "succeeded", "failed", "cancelled"]
Source = Literal["provider", "cache", "shared", "stale", "offline", "fallback", "replay"]
Grouping = Literal[
    "day", "account", "api_key", "user", "run", "entity", "provider", "model", "prompt_version"
]
Billing = Literal[
    "held",  # The call is in flight, and its maximum cost is reserved in the budgets.
    "billed",  # The provider reported its usage.
    "uncertain",  # It was sent, and neither usage nor an error came back: the hold counts as spent.
    "rejected",  # The provider refused it, and does not charge for that.
    "unsent",  # It was never sent, as when the connection was refused.
]
Reason = Literal[  # Why a job waits.
    "turn",  # For its place in the backlog, or for a free slot.
    "rpm",
    "tpm",
    "max_concurrency",
    "rate_limit",  # The provider answered 429.
    "paused",
    "outage",
    "twin",  # For the answer to an identical call in flight.
    "prompt_cache",  # For another job to put a prefix that they share into the provider's cache.
    "holds",  # For calls in flight to release what they reserved in a budget.
    "budget",  # For the next period of a spent budget.
    "backoff",
    "countdown",
    "caller",  # For an HTTP caller who has gone to send the request again.
    "batch",  # For its provider's next batch, or for the one that it is in.
]

PRIORITIES: tuple[Priority, ...] = get_args(Priority)  # SQL stores a priority as its index here.
FALLBACK_SOURCES: tuple[Source, ...] = ("stale", "offline", "fallback")

# Under this member of `params`, a translation into chat form lists the hints that it left out.
LEFT_OUT = "left_out"

USER_PARAMS = ("safety_identifier", "user")  # What OpenAI's APIs call the end user.

MAX_TEXTS = 2048
MAX_NAME = 255
# Names are stored in text columns, where PostgreSQL does not allow NUL.
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME, pattern=r"^[^\x00]*$")]
Usd = Annotated[Decimal, PlainSerializer(lambda usd: f"{usd:f}", str, when_used="json")]


class FrozenModel(BaseModel):
    """An immutable model. Its validator is built at first use, which keeps importing cheap."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Request(FrozenModel):
    """A request as it is stored: templates are rendered, and the schema is JSON.

    `messages` and `params` are in chat form, unless the request came over HTTP in another
    `dialect`. Then `messages` is that API's own list of turns or items, and `params` has the other
    members of the caller's body, both as they were sent.
    """

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    messages: list[Json]
    priority: Priority = "medium"
    route: Name = "default"
    max_tokens: int | None = Field(None, gt=0, le=100_000_000)
    temperature: float | None = Field(None, ge=0)
    params: Json = Field(default_factory=dict)
    json_schema: Json | None = Field(None, alias="schema")  # Pydantic has its own `schema`.
    # With `name`, `description` or `strict` here, the schema goes to OpenAI's APIs as written.
    schema_options: Json | None = None
    fallback: Any = None
    account: Name = "default"
    user: Name | None = None  # The end user, within the account.
    run: Name | None = None
    key: Name | None = None
    entity: Name | None = None
    history: int = Field(0, ge=0, le=10_000)
    prompt_version: Name | None = None
    metadata: Json = Field(default_factory=dict)
    deadline: float | None = Field(None, gt=0)
    cache: bool | None = None
    stream: bool = False
    batch: bool = False
    replay: Name | None = None
    texts: list[Text] = Field(default_factory=list)  # To embed. Then `messages` is empty.
    dimensions: int | None = Field(None, gt=0, le=100_000)
    # Only the HTTP API sets these five.
    api_key: Name | None = None  # The id of the key that sent it.
    dialect: Dialect | None = None
    body_order: list[str] = Field(default_factory=list)  # The names of the body's members.
    headers: dict[str, str] = Field(default_factory=dict)  # Those for the provider, such as betas.
    http_digest: str | None = None  # A hash of the request and its sender, which a repeat shares.
    # Whether it was given as a prompt or a template. This is not stored.
    is_prompt: bool = Field(False, exclude=True)

    @property
    def kind(self) -> KindName:
        return "embeddings" if self.texts else "chat"

    def stored(self) -> Json:
        return self.model_dump(by_alias=True, exclude_defaults=True)

    def stored_json(self) -> str:
        return self.stored_bytes().decode()

    def stored_bytes(self) -> bytes:
        """The stored JSON in UTF-8. As text, one emoji would make it take four times the memory."""
        return self.__pydantic_serializer__.to_json(self, by_alias=True, exclude_defaults=True)


def reasoning_in(message: Json) -> str | None:
    """The readable reasoning in an assistant's message, wherever its vendor puts it."""

    def texts(node: Any, *keys: str) -> list[str]:
        items = [each for each in node if isinstance(each, dict)] if isinstance(node, list) else []
        return [each[key] for each in items for key in keys if isinstance(each.get(key), str)]

    if found := next(filter(None, texts([message], "reasoning_content", "reasoning")), None):
        return found
    paragraphs = ["".join(texts(message.get("reasoning_details"), "text", "summary"))]
    for extra in given.values() if isinstance(given := message.get("extra_content"), dict) else ():
        match extra:
            case {"content": list(blocks)}:
                paragraphs += texts(blocks, "thinking")
            case {"output": list(items)}:
                for item in items:
                    if isinstance(item, dict) and item.get("type") == "reasoning":
                        paragraphs += texts(item.get("content"), "text")
                        paragraphs += texts(item.get("summary"), "text")
    return "\n\n".join(filter(None, paragraphs)) or None


@dataclass(frozen=True, slots=True)
class Event:
    """A piece of an answer as it is written. A tool call's `text` is a piece of its arguments.

    Only the HTTP API reads `raw` events, whose `text` is the provider's own server-sent events.
    """

    type: Literal["text", "reasoning", "tool_call", "raw"]
    text: str
    index: int | None = None  # These three are a tool call's: its place in `Reply.tool_calls`.
    id: str | None = None
    name: str | None = None


class Vectors(FrozenModel):
    """The vectors of a job's texts, packed. A text that the provider refused has none."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    dimensions: int
    float32: bytes = Field(b"", repr=False)  # One after another.
    refused: dict[int, str] = Field(default_factory=dict)  # A text's position, and the reason.

    @classmethod
    def of(cls, vectors: Iterable[list[float] | None], refused: Any) -> Self:
        given = list(filter(None, vectors))
        float32 = b"".join(array("f", vector).tobytes() for vector in given)
        return cls(dimensions=len(given[0]), float32=float32, refused=refused)

    @property
    def count(self) -> int:
        return len(self.float32) // (4 * self.dimensions or 1) + len(self.refused)

    def rows(self) -> list[bytes | None]:
        size = 4 * self.dimensions
        packed = (self.float32[start : start + size] for start in count(0, size))
        return [None if n in self.refused else next(packed) for n in range(self.count)]

    def tolist(self) -> list[list[float] | None]:
        return [unpack(row) if row else None for row in self.rows()]


def unpack(float32: bytes) -> list[float]:
    return array("f", float32).tolist()


class Reply(FrozenModel):
    """An answer, and where it came from."""

    job_id: str
    text: str
    data: Any = None
    tool_calls: list[Json] = Field(default_factory=list)
    # The whole turn in chat form, with what its vendor needs back. Append it to `messages`.
    message: Json = Field(default_factory=dict, validate_default=True)
    reasoning: str | None = Field(default_factory=lambda fields: reasoning_in(fields["message"]))
    logprobs: Json | None = None
    annotations: list[Json] = Field(default_factory=list)
    finish_reason: str | None = None
    provider: str | None = None
    model: str | None = None
    source: Source
    degraded: bool = False
    cause: Kind | None = None
    # The hints and sampling parameters that were left out, since the model does not take them.
    ignored: list[str] = Field(default_factory=list)
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    latency_ms: int = 0
    attempts: int = 0
    cost_usd: Usd = Decimal(0)
    request_id: str | None = None
    batched: bool = False
    embedding: Vectors | None = Field(None, exclude_if=lambda value: value is None)
    # The provider's own reply, if an HTTP caller's request passed through to it.
    original: Json | None = Field(None, exclude_if=lambda value: value is None, repr=False)

    @property
    def vectors(self) -> list[list[float] | None]:
        """An embedding job's vectors, in its texts' order. Each use unpacks them again."""
        return self.embedding.tolist() if self.embedding else []

    def refusals(self) -> dict[int, JobFailed]:
        """Why each text that the provider refused has no vector, by its position."""
        refused = self.embedding.refused if self.embedding else {}
        kind = self.cause or "bad_request"
        return {at: JobFailed(why, kind, self.job_id, self.provider) for at, why in refused.items()}

    def as_result(self) -> Json:
        """The reply as plain JSON, as Celery's `.get()` returns it."""
        result = self.model_dump(mode="json", exclude={"embedding"})
        if self.embedding:
            refused = {str(position): why for position, why in self.embedding.refused.items()}
            result |= {"vectors": self.vectors, "refused": refused}
        return result

    @field_validator("message")
    @classmethod
    def _whole_turn(cls, members: Json, info: ValidationInfo) -> Json:
        text, calls = info.data.get("text"), info.data.get("tool_calls")
        turn = {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        return {"role": "assistant", **turn, **members}

    def stored_json(self) -> str:
        return self.model_dump_json(exclude=self.repeated_parts())

    def row_json(self) -> str:
        """The same without defaults, and without the vectors, which have a column of their own."""
        elsewhere = self.repeated_parts() | {"embedding": {"float32"}}
        return self.model_dump_json(exclude=elsewhere, exclude_defaults=True)

    def repeated_parts(self) -> Json:
        """What to exclude from a dump so that it holds each text once. Validating restores it."""
        turn = {"role", "content", "tool_calls"}
        parts: Json = {"message": turn if self.message.keys() - turn else True}
        return (
            parts | {"reasoning": True} if self.reasoning == reasoning_in(self.message) else parts
        )


class Waiting(FrozenModel):
    """Why a job waits and, if it can be estimated, for how much longer."""

    reason: Reason
    message: str
    ahead: int | None = None
    seconds: float | None = None


class JobInfo(FrozenModel):
    """A job's current state, without its prompt or answer."""

    id: str
    state: State
    priority: Priority
    account: str
    route: str
    run: str | None
    key: str | None
    entity: str | None
    api_key: str | None = None  # The id of the key that sent it over HTTP.
    user: str | None = None
    retry_of: str | None
    retried_as: str | None = None  # The job that `retry` made of this one.
    created_at: datetime
    finished_at: datetime | None
    attempts: int
    cost_usd: Usd
    uncertain_usd: Usd = Decimal(0)  # What its calls may have been billed, beside the cost.
    provider: str | None
    source: Source | None
    degraded: bool
    error: Kind | None
    error_message: str | None
    metadata: Json = Field(default_factory=dict)
    waiting: Waiting | None = None


class Attempt(FrozenModel):
    """One request to a provider: a row of the ledger."""

    number: int
    provider: str
    model: str
    prompt_version: str | None
    started_at: datetime
    latency_ms: int | None
    billing: Billing
    error: Kind | None
    error_message: str | None
    request_id: str | None = None
    request: Json | None
    response: Any
    input_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    output_tokens: int
    reasoning_tokens: int
    price: Json | None
    cost_usd: Usd
    uncertain_usd: Usd
    hold_usd: Usd
    settled_at: datetime | None  # When `sluiceway settle` replaced its uncertain spend, the hold.
    batch: str | None = None  # The provider batch that it was a line of, by our id.


class Usage(FrozenModel):
    """What was spent. The four sums of money do not overlap."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # The part of the input that was read from a prompt cache.
    cache_write_tokens: int = 0  # The part that was written to one.
    reasoning_tokens: int = 0  # Part of the output.
    cost_usd: Usd = Decimal(0)
    uncertain_usd: Usd = Decimal(0)
    held_usd: Usd = Decimal(0)
    saved_usd: Usd = Decimal(0)
    batched_calls: int = 0  # Part of the calls.
    batch_saved_usd: Usd = Decimal(0)  # What those would have cost more if made live.
    prompt_cache_saved_usd: Usd = Decimal(0)  # Net of writes, so it may be negative.


class Budget(FrozenModel):
    """One budget in its current period."""

    scope: str  # "overall", "account:NAME", "api_key:ID", "user:ACCOUNT/NAME" or "run:NAME".
    period: str  # A day "2030-01-31", a week "2030-W05", a month "2030-01", or a run's "total".
    limit_usd: Usd | None
    cost_usd: Usd
    uncertain_usd: Usd
    held_usd: Usd
    left_usd: Usd | None  # The limit less the three sums, and never below 0.
