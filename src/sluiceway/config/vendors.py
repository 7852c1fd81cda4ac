"""Where vendors differ, as one table. docs/providers.md gives the source of each entry.

To add a vendor, add a row to `VENDORS` with only what differs from the defaults:

    "acme": Vendor(
        hosts=("api.acme.example",),
        tpm_counts="used",
        schema_mode="json",
        members=("reasoning_content",),
        errors={"fleet_is_busy": "rate_limit"},
    ),
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, Literal

from sluiceway.errors import Kind
from sluiceway.schemas import Json

TpmCounts = Literal["sum", "larger", "used", "input"]
SchemaMode = Literal["native", "json", "prompt"]

# The members that vendors add to messages. Most vendors refuse a request that has another's.
MEMBERS = ("reasoning_content", "reasoning", "reasoning_details", "extra_content", "cache_control")
BATCH_WINDOW_S = 24 * 3600  # OpenAI and Anthropic end a batch after this long.


@dataclass(frozen=True)
class PromptCache:
    """How a vendor's prompt cache works."""

    is_known: bool = True  # Whether the vendor is known to have one.
    marks: Literal["cache_control", "breakpoint"] | None = None  # With none, it keeps every prompt.
    marks_from: tuple[int, ...] = ()  # The first version of GPT that takes them.
    seconds: int = 300  # How long an entry lives.

    def of(self, model: str) -> "PromptCache":
        if not self.marks_from:
            return self
        version = re.match(r"gpt-(\d+)(?:\.(\d+))?", model)
        is_recent = version and tuple(map(int, version.groups("0"))) >= self.marks_from
        return self if is_recent else AUTOMATIC


AUTOMATIC = PromptCache()
# A server of one's own keeps entries until it needs room.
IN_OWN_MEMORY = PromptCache(seconds=3600)


@dataclass(frozen=True)
class OwnServer:
    """The habits of a model server that a team runs itself, and that queues calls silently."""

    # The Prometheus gauges at /metrics that count its running calls and its waiting ones.
    gauges: tuple[str, str] | None = None
    lists_slots: bool = False  # Whether /slots says which of its slots are busy.
    says_when_full: tuple[str, ...] = ()  # Phrases of the 503 that it sends if its queue is full.
    cuts_prompts: bool = False  # Whether it drops part of a long prompt, and reports no error.


@dataclass(frozen=True)
class Vendor:
    hosts: tuple[str, ...] = ()  # Patterns for the host of `base_url`.
    catalogue: str | None = None  # Its id in genai-prices.
    regional_hosts: tuple[str, ...] = ()  # These charge `REGIONAL_SURCHARGE` times the list price.
    lists_models: bool = True
    has_batches: bool = True  # Whether it has the batch API of its provider's `kind`.
    claude: "Vendor | None" = None  # A cloud's rules for Claude, which replace these on Messages.

    # Rate limits.
    tpm_counts: TpmCounts = "sum"
    states_rpm: bool = True  # Whether its header for the limit on requests is by the minute.

    # Requests.
    takes_x_api_key: bool = True  # On Messages, whether the key also goes in that header.
    cap_name: str = "max_tokens"
    schema_mode: SchemaMode = "native"  # On OpenAI's wire formats.
    members: tuple[str, ...] = ()  # Those of `MEMBERS` that it takes.
    # What it demands of a turn with tool calls, and of the first call, if another vendor made them.
    turn_defaults: Json = field(default_factory=dict)
    call_defaults: Json = field(default_factory=dict)

    prompt_cache: PromptCache = PromptCache(is_known=False)
    own_server: OwnServer | None = None

    # Money.
    reasoning_allowance: int = 0
    low_detail_tokens: int = 3_000  # The most that an image with `detail: "low"` is billed as.
    cost_member: str | None = None  # The member of `usage` that says what the call cost.
    waives_refusals: bool = False  # It bills only some of the refusals that precede any output.
    cache_read_factor: Decimal = Decimal(1)  # On the input rate, if a `price` has no such rate.
    per_1000_calls: Mapping[str, int | Decimal] = field(default_factory=dict)  # Fees, in USD.

    errors: Mapping[str, Kind] = field(default_factory=dict)  # By error code or HTTP status.
    # The codes of errors that concern only the request, though their status would stop other calls.
    request_errors: tuple[str, ...] = ()


REGIONAL_SURCHARGE = Decimal("1.1")

# What holds for Claude wherever it is served.
CLAUDE = Vendor(
    prompt_cache=PromptCache(marks="cache_control"),
    tpm_counts="used",
    schema_mode="prompt",
    members=("cache_control",),
    low_detail_tokens=5_000,  # It has no such setting.
    cache_read_factor=Decimal("0.1"),
    per_1000_calls={"web_search": 10, "web_fetch": 0, "mcp_toolset": 0, "tool_search_tool": 0},
)
GEMINI = Vendor(
    prompt_cache=AUTOMATIC,
    tpm_counts="input",
    members=("extra_content",),
    call_defaults={
        "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
    },
)


def _cloud(others: Vendor, claude: Vendor = CLAUDE, **both: Any) -> Vendor:
    """A cloud that serves Claude on Messages, and other models on OpenAI's wire formats."""
    claude = replace(claude, lists_models=False, has_batches=False, **both)
    return replace(others, lists_models=False, claude=claude, **both)


VENDORS = {
    "openai": Vendor(
        hosts=("api.openai.com", "*.api.openai.com"),
        catalogue="openai",
        prompt_cache=PromptCache(marks="breakpoint", marks_from=(5, 6), seconds=1800),
        regional_hosts=("*.api.openai.com",),
        tpm_counts="larger",
        cap_name="max_completion_tokens",
        per_1000_calls={
            "web_search": 10,
            "file_search": Decimal("2.5"),
            "mcp": 0,
            "tool_search": 0,
        },
        request_errors=("resource_unavailable",),  # The flex tier has no room.
    ),
    "anthropic": replace(
        CLAUDE,
        hosts=("api.anthropic.com",),
        catalogue="anthropic",
        waives_refusals=True,
        errors={"enforced_spend_limit_reached": "quota", "billing_error": "quota"},
        request_errors=(
            "schema_compilation_rate_limit_exceeded",
            "compaction_unavailable",
            "organization_mcp_servers_disabled",
            "user_profile_billing_not_authorized",
            "user_profile_not_billable",
        ),
    ),
    "gemini": replace(
        GEMINI,
        hosts=("generativelanguage.googleapis.com",),
        catalogue="google",
        errors={"api_key_invalid": "auth"},
    ),
    "azure": _cloud(
        Vendor(
            prompt_cache=AUTOMATIC,
            cap_name="max_completion_tokens",
            request_errors=("resource_unavailable",),
        ),
        hosts=(
            "*.openai.azure.*",
            "*.ai.azure.*",
            "*.cognitiveservices.azure.*",
            "*.azure-api.net",
        ),
        catalogue="azure",
    ),
    "bedrock": _cloud(
        Vendor(prompt_cache=AUTOMATIC, cap_name="max_completion_tokens", has_batches=False),
        hosts=(
            "bedrock-*.api.aws",
            "bedrock-runtime*.amazonaws.com",
            "*.bedrock-*.vpce.amazonaws.com",
        ),
        catalogue="aws",  # A model's name tells whether it has the global price or the regional.
        tpm_counts="sum",
        takes_x_api_key=False,
        errors={
            "expiredtokenexception": "auth",
            "modelerrorexception": "server",
            "servicequotaexceededexception": "rate_limit",
        },
    ),
    "vertex": _cloud(
        replace(GEMINI, has_batches=False),
        hosts=("*aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com"),
        catalogue="google",
        regional_hosts=("*-aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com"),
        takes_x_api_key=False,
        errors={"api_key_invalid": "auth", "service_disabled": "auth", "billing_disabled": "quota"},
    ),
    "deepseek": Vendor(
        hosts=("api.deepseek.com",),
        catalogue="deepseek",
        prompt_cache=AUTOMATIC,
        schema_mode="json",
        members=("reasoning_content",),
        turn_defaults={"reasoning_content": ""},
    ),
    "groq": Vendor(
        hosts=("api.groq.com",),
        catalogue="groq",
        states_rpm=False,
        members=("reasoning",),
        errors={
            "498": "rate_limit",
            "json_validate_failed": "invalid_response",
            "tool_use_failed": "invalid_response",
        },
        request_errors=("498",),  # The flex tier has no room.
    ),
    "openrouter": Vendor(
        hosts=("openrouter.ai", "*.openrouter.ai"),
        catalogue="openrouter",
        members=("reasoning", "reasoning_details", "cache_control"),
        cost_member="cost",
        # Only for holds, since its reported cost includes the fees.
        per_1000_calls={"web_search": 50, "response-healing": 0, "context-compression": 0},
        errors={
            "in_flight_budget_exhausted": "rate_limit",
            "weight_exceeds_budget": "too_large",
            "openrouter_key_limit": "quota",
        },
    ),
    "xai": Vendor(
        hosts=("api.x.ai", "*.api.x.ai"),
        catalogue="x-ai",
        regional_hosts=("us.api.x.ai",),
        tpm_counts="used",
        members=("reasoning_content",),
        reasoning_allowance=16_384,  # Its cap leaves out reasoning.
    ),
    "vllm": Vendor(
        prompt_cache=IN_OWN_MEMORY,
        members=("reasoning", "reasoning_content"),
        own_server=OwnServer(
            gauges=("vllm:num_requests_running", "vllm:num_requests_waiting"),
            says_when_full=("engine is currently busy", "prefill token backlog limit"),
        ),
    ),
    "sglang": Vendor(
        prompt_cache=IN_OWN_MEMORY,
        members=("reasoning_content",),
        own_server=OwnServer(
            gauges=("sglang:num_running_reqs", "sglang:num_queue_reqs"),
            says_when_full=("request queue is full", "aborted by a higher priority request"),
        ),
    ),
    "llamacpp": Vendor(
        prompt_cache=IN_OWN_MEMORY,
        members=("reasoning_content",),
        own_server=OwnServer(
            gauges=("llamacpp:requests_processing", "llamacpp:requests_deferred"), lists_slots=True
        ),
    ),
    "ollama": Vendor(
        prompt_cache=IN_OWN_MEMORY,
        members=("reasoning",),
        own_server=OwnServer(
            says_when_full=("maximum pending requests exceeded",), cuts_prompts=True
        ),
    ),
}
# An unknown server may be a gateway to any of those.
VENDORS["generic"] = Vendor(
    members=MEMBERS,
    errors={code: kind for vendor in VENDORS.values() for code, kind in vendor.errors.items()},
    request_errors=tuple(code for vendor in VENDORS.values() for code in vendor.request_errors),
)
# The vendor that each cloud's credential belongs to.
CLOUDS = {"aws": "bedrock", "google": "vertex", "azure": "azure"}


def rules_of(vendor_name: str, kind: str) -> Vendor:
    """The row that applies to a provider of this vendor and this `kind`."""
    vendor = VENDORS[vendor_name]
    return vendor.claude if vendor.claude and kind == "anthropic" else vendor


def matches(host: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(host, pattern) for pattern in patterns)


def vendor_at(host: str) -> str | None:
    return next((name for name, vendor in VENDORS.items() if matches(host, vendor.hosts)), None)
