"""The sections of the settings file, one model for each TOML table."""

import hashlib
import re
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from sluiceway.config.vendors import (
    CLOUDS,
    VENDORS,
    PromptCache,
    SchemaMode,
    TpmCounts,
    Vendor,
    rules_of,
    vendor_at,
)
from sluiceway.schemas import FrozenModel, Json, KindName, Priority

Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Dollars = Annotated[Decimal, Field(ge=0, le=1_000_000_000)]
Allowance = Dollars | Literal["unlimited"]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):  # Pydantic would read it as 0 or 1.
        raise ValueError("must be a number")
    return value


Weight = Annotated[float, Field(ge=0.001, le=1_000_000), BeforeValidator(_not_a_flag)]
Limit = Annotated[int, Field(gt=0, le=10**9), BeforeValidator(_not_a_flag)] | Literal["unlimited"]

# `params` may not set these: they come from the request's fields, and the budget hold needs them.
UNINFORMED_CAP = 4096  # The output cap to go by until the lengths of answers are known.
RESERVED_PARAMS = frozenset(
    {"model", "messages", "input", "n", "best_of", "stream", "stream_options", "background"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"}
    | {"n_cmpl", "previous_response_id", "conversation", "prompt", "models"}
)
DEFAULT_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com/v1"}
# How the address of Claude on Vertex ends. The path of each model is added to it.
VERTEX_LOCATION = re.compile(r"/projects/[^/]+/locations/[^/]+/?$")


class Section(FrozenModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Rates(Section):
    """USD per million tokens. A part with no rate of its own follows that of input or output."""

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None
    reasoning: Dollars | None = None


class LongContext(Rates):
    above: Count  # The rates apply to the whole call once its input has more tokens than this.


class Price(Rates):
    audio_input: Dollars | None = None  # Unset, a request with audio is refused.
    audio_output: Dollars | None = None
    per_1000_calls: dict[str, Dollars] = Field(default_factory=dict)  # By a hosted tool's name.
    long_context: LongContext | None = None
    context_window: int | None = Field(None, gt=0)  # What a file that cannot be counted is held at.
    tiers: dict[str, Dollars] = Field(
        default_factory=lambda: {"flex": Decimal("0.5"), "priority": Decimal(2)}
    )


class Rule(Section):
    keywords: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1)
    text: str


class TokenCommand(Section):
    """A program that prints a token, and its arguments, which may hold secrets themselves."""

    command: list[SecretStr] = Field(min_length=1)

    @property
    def words(self) -> list[str]:
        return [word.get_secret_value() for word in self.command]


class ProviderSettings(Section):
    """One model at one endpoint."""

    kind: Literal["openai", "anthropic", "compatible", "offline"]
    model: str = ""
    base_url: str | None = None
    api_key: SecretStr | None = None
    credential: Literal["aws", "google", "azure"] | TokenCommand | None = None
    api: Literal["chat", "responses", "embeddings"] | None = None
    # Unless they are set, `vendor` comes from the URL and the next three from the vendor.
    vendor: str = "generic"
    schema_mode: SchemaMode = "native"
    tpm_counts: TpmCounts = "sum"
    reasoning_allowance: int = Field(0, ge=0)
    params: Json = Field(default_factory=dict)
    headers: dict[str, SecretStr] = Field(default_factory=dict)
    hosted_tools: list[str] = Field(default_factory=list)  # Those that HTTP callers may use.
    timeout: Positive = 600
    max_attempts: Count = 3
    max_outage: float = Field(600, ge=0)
    max_output_tokens: int | None = Field(None, ge=0)  # Unset, we choose: see calls/caps.py.
    rpm: Positive | None = None
    tpm: Positive | None = None
    input_tpm: Positive | None = None
    output_tpm: Positive | None = None
    burst: Positive = 1
    max_concurrency: Count | None = None
    prompt_cache: Literal["auto", "off"] = "auto"
    batch: bool | None = None
    batch_tokens: Count | None = None
    price: Price | Literal["free"] | None = None
    default: str | None = None
    rules: list[Rule] = Field(default_factory=list)

    @property
    def key_id(self) -> str:
        """A short digest that tells these credentials from others, and gives none of them away."""
        secrets = [
            each.get_secret_value() for each in (self.api_key, *self.headers.values()) if each
        ]
        if isinstance(self.credential, TokenCommand):
            secrets += self.credential.words
        elif self.credential:
            secrets.append(self.credential)
        return hashlib.sha256(repr([self.base_url, *secrets]).encode()).hexdigest()[:8]

    @property
    def serves(self) -> KindName:
        return "embeddings" if self.api == "embeddings" else "chat"

    @property
    def vendor_rules(self) -> Vendor:
        return rules_of(self.vendor, self.kind)

    @property
    def is_claude(self) -> bool:
        """Whether Claude itself answers on Messages, at Anthropic or in a cloud."""
        is_host = self.vendor == "anthropic" or VENDORS[self.vendor].claude is not None
        return is_host and self.kind == "anthropic"

    @property
    def is_claude_on_vertex(self) -> bool:
        """Whether calls go to Vertex's own addresses. A gateway before it may take Anthropic's."""
        if (self.kind, self.vendor) != ("anthropic", "vertex"):
            return False
        return bool(VERTEX_LOCATION.search(urlsplit(self.base_url or "").path))

    @property
    def prompt_cache_rules(self) -> PromptCache:
        rules = self.vendor_rules.prompt_cache.of(self.model)
        # Each kind of mark belongs to one wire format.
        is_native = (rules.marks == "cache_control") == (self.kind == "anthropic")
        return rules if is_native or not rules.marks else PromptCache(is_known=False)

    @property
    def has_batches(self) -> bool:
        return self.kind in DEFAULT_URLS if self.batch is None else self.batch

    @property
    def url(self) -> str:
        """The address that each API's path is added to."""
        url = urlsplit(self.base_url or DEFAULT_URLS.get(self.kind, ""))
        path = url.path.rstrip("/")
        if self.kind == "anthropic" and not (path.endswith("/v1") or self.is_claude_on_vertex):
            path += "/v1"  # Its SDK's URLs leave that out.
        return f"{url.scheme}://{url.netloc}{path}{'?' if url.query else ''}{url.query}"

    def cap_for(self, max_tokens: int | None, chosen: int | None = None) -> int:
        """A call's output cap: the request's, else the operator's, else the one that we chose."""
        named = max_tokens or self.max_output_tokens
        return (chosen or UNINFORMED_CAP) if named is None else named

    @field_validator("credential", mode="before")
    @classmethod
    def _known_credential(cls, given: Any) -> Any:
        """Name both forms in one message. Pydantic would report each form's mismatch apart."""
        command = given.get("command") if isinstance(given, dict) else None
        is_command = isinstance(given, TokenCommand) or (command and isinstance(command, list))
        if given is None or is_command or str(given) in CLOUDS:
            return given
        raise ValueError(
            'must be "aws", "google", "azure" or { command = ["PROGRAM", "ARGUMENT"] }'
        )

    @model_validator(mode="before")
    @classmethod
    def _with_vendors_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind, host = str(given.get("kind")), ""
        with suppress(ValueError):  # The worker reports a bad URL.
            host = urlsplit(str(given.get("base_url") or DEFAULT_URLS.get(kind))).hostname or ""
        usual = "anthropic" if kind == "anthropic" else "generic"
        cloud = CLOUDS.get(str(given.get("credential")))
        name = str(given.get("vendor") or vendor_at(host) or cloud or usual)
        if name not in VENDORS:
            raise ValueError(f"`vendor` must be one of {', '.join(VENDORS)}")
        vendor = rules_of(name, kind)
        defaults: Json = {
            "schema_mode": vendor.schema_mode,
            "tpm_counts": vendor.tpm_counts,
            "reasoning_allowance": vendor.reasoning_allowance,
        }
        if not vendor.has_batches:
            defaults["batch"] = False
        if kind == "anthropic":  # Its imitators ignore a schema without a word.
            defaults["schema_mode"] = "native" if name == "anthropic" else "prompt"
        if name == "llamacpp" and given.get("api") == "responses":  # So does llama.cpp there.
            defaults["schema_mode"] = "prompt"
        if given.get("api") == "embeddings":  # It has no output to hold, count or price.
            given = given | {"max_output_tokens": 0, "reasoning_allowance": 0}
            if isinstance(given.get("price"), dict):
                given["price"] = {"output": 0} | given["price"]
        return defaults | given | {"vendor": name}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.kind == "anthropic" and (self.api or self.schema_mode == "json"):
            raise ValueError('the kind "anthropic" takes no `api`, and has no JSON mode')
        if self.api == "embeddings" and self.kind == "offline":
            raise ValueError('the kind "offline" has no embeddings')
        if self.api != "embeddings" and self.max_output_tokens == 0:
            raise ValueError("`max_output_tokens` must be greater than 0")
        if self.kind != "offline" and not self.model:
            raise ValueError("set `model`")
        if self.kind == "compatible" and not self.base_url:
            raise ValueError("set `base_url` (or SLUICEWAY_BASE_URL), such as http://HOST:PORT/v1")
        if self.base_url and not self.base_url.startswith(("http://", "https://", "${")):
            raise ValueError("`base_url` must begin with http:// or https://")
        if self.credential and (self.api_key or "authorization" in map(str.lower, self.headers)):
            raise ValueError("`credential` takes the place of `api_key` and of `Authorization`")
        if self.credential in ("aws", "google", "azure") and not self.base_url:
            raise ValueError("set `base_url` to the cloud's address, which gets the `credential`")
        if self.credential == "aws" and self.has_batches:
            raise ValueError("Bedrock has no batch API of this `kind`: set `batch = false`")
        if reserved := RESERVED_PARAMS.intersection(self.params):
            raise ValueError(f"`params` may not set {', '.join(sorted(reserved))}")
        return self


class RetrySettings(Section):
    base: Positive = 1
    cap: Positive = 30


class CacheSettings(Section):
    enabled: bool = True
    ttl: Positive = 300
    stale_ttl: float = Field(0, ge=0)
    max_entries: Count = 100_000
    max_bytes: Count = 64_000_000


class ResultsSettings(Section):
    """Celery's results in Redis. Those that have gone are read from SQL."""

    ttl: Positive = 3600
    max_bytes: Count = 16_000_000


class Allowances(Section):
    daily_usd: Allowance = "unlimited"
    weekly_usd: Allowance = "unlimited"
    monthly_usd: Allowance = "unlimited"


class AccountBudget(Allowances):
    each_user: Allowances = Field(default_factory=Allowances)


class BudgetSettings(Allowances):
    daily_usd: Allowance = Decimal(10)
    timezone: str = "UTC"
    warn_at: Decimal = Field(Decimal("0.8"), gt=0, le=1)
    when_spent: Literal["fail", "wait"] = "fail"
    accounts: dict[str, AccountBudget] = Field(default_factory=dict)

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone such as Europe/Berlin") from None
        return name


class AccountSettings(Section):
    weight: Weight = 1
    max_concurrency: Limit = "unlimited"
    max_depth: Limit = "unlimited"
    keep_texts: bool | None = None  # Unset, it is as for "*", and else true.


class QueueSettings(Section):
    deadline: Positive | None = None
    max_depth: Count | None = None


class QueuesSettings(Section):
    max_total: Count | None = None
    high: QueueSettings = Field(default_factory=QueueSettings)
    medium: QueueSettings = Field(default_factory=QueueSettings)
    low: QueueSettings = Field(default_factory=QueueSettings)

    def of(self, priority: Priority) -> QueueSettings:
        return {"high": self.high, "medium": self.medium, "low": self.low}[priority]


class BatchSettings(Section):
    linger: float = Field(60, ge=0)
    poll: Positive = 30
    margin: Positive = 900
    max_share: Decimal = Field(Decimal("0.5"), gt=0, le=1)

    @property
    def tick(self) -> float:
        """Seconds between two looks at the batches and their jobs in SQL."""
        return max(0.05, min(self.linger / 4, self.poll / 2, self.margin / 20, 5))


class WorkerSettings(Section):
    lease: float = Field(15, ge=1)
    shutdown_grace: float = Field(25, ge=0)
    max_bytes: Count = 50_000_000  # Of the large requests, with their history, that run at once.
    cancel_grace: float = Field(30, ge=0)


class ServerSettings(Section):
    """The limits of one process of the HTTP API."""

    max_requests: Count = 10_000
    max_bytes: Count = 200_000_000
    upload_timeout: Positive = 10
    send_timeout: Positive = 60
    shutdown_grace: int = Field(25, ge=0)


def _as_pool(step: Any) -> Any:
    return [step] if isinstance(step, str) else step


# One step of a route: the names of interchangeable providers. A bare name is a pool of one.
Pool = Annotated[tuple[str, ...], BeforeValidator(_as_pool), Field(min_length=1)]
