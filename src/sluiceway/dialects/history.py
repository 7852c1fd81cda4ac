"""What must change in a conversation's earlier turns before a provider gets them.

Those turns may have come from another provider of the route. Its reasoning means nothing to this
one, which would refuse the whole request for it. A conversation that has stayed with one provider
goes unchanged, apart from the suffix of its items' ids.
"""

import re
from collections.abc import Iterator
from typing import Any

from sluiceway.anthropic_format.state import is_ours
from sluiceway.config.sections import ProviderSettings
from sluiceway.dialects.table import OPENAIS_HOSTS
from sluiceway.openai_format.responses import STATE_PREFIX
from sluiceway.schemas import Dialect, Json

JOB_SUFFIX = re.compile(r"_sw([0-9a-f]{32})\Z")
REASONING_BLOCKS = ("reasoning", "thinking", "redacted_thinking", None)  # None: text or a call.
# By the type of an item: the hosted tool that made it.
HOSTED_ITEMS = {
    f"{name}_call": name
    for name in ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")
} | dict.fromkeys(("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"), "mcp")


def with_job(item_id: str, job_id: str) -> str:
    """An item's id with a suffix that names its job, so that an `item_reference` can find it."""
    return f"{item_id}_sw{job_id.replace('-', '')}"


def for_provider(dialect: Dialect, messages: list[Json], provider: ProviderSettings) -> list[Json]:
    if dialect == "messages":
        return list(_turns(messages, provider))
    return list(_items(messages, provider)) if dialect == "responses" else only_reasoning(messages)


def only_reasoning(messages: list[Json]) -> list[Json]:
    """Chat messages without hosted tools' blocks, which can name an address or a stored item."""
    return [
        each | {"extra_content": _own_blocks(each["extra_content"])}
        if "extra_content" in each
        else each
        for each in messages
    ]


def _own_blocks(kept: Any) -> Any:
    if isinstance(kept, dict):
        return {name: _own_blocks(value) for name, value in kept.items()}
    if isinstance(kept, list):
        return [b for b in kept if isinstance(b, dict) and b.get("type") in REASONING_BLOCKS]
    return kept


def _turns(turns: list[Json], provider: ProviderSettings) -> Iterator[Json]:
    for turn in turns:
        blocks = turn.get("content")
        if turn.get("role") != "assistant" or not isinstance(blocks, list):
            yield turn
            continue
        kept = [block for block in blocks if not _is_foreign_thinking(block, provider)]
        if len(kept) == len(blocks):
            yield turn
        elif kept:
            yield turn | {"content": kept}


def _is_foreign_thinking(block: Any, provider: ProviderSettings) -> bool:
    """Whether a block is reasoning that we translated, or that Anthropic would find unsigned."""
    match block:
        case {"type": "thinking"} if not block.get("signature"):
            return provider.is_claude
        case {"type": "thinking" | "redacted_thinking"}:
            return is_ours(block.get("signature") or block.get("data"))
    return False


def _items(items: list[Json], provider: ProviderSettings) -> Iterator[Json]:
    has_lost_reasoning = False  # In the turn so far.
    for item in items:
        kind = str(item.get("type"))
        if kind == "reasoning" and not _can_read(item, provider):
            has_lost_reasoning = True
            continue
        if kind in HOSTED_ITEMS and HOSTED_ITEMS[kind] not in provider.hosted_tools:
            continue  # The provider would look its results up by its id.
        has_lost_reasoning &= item.get("role") == "assistant" or kind.endswith("_call")
        if has_lost_reasoning and kind not in HOSTED_ITEMS:
            # An id ties an item to the reasoning before it, which the provider would then miss.
            yield {name: value for name, value in item.items() if name != "id"}
        elif isinstance(given := item.get("id"), str) and (suffix := JOB_SUFFIX.search(given)):
            yield item | {"id": given[: suffix.start()]}
        else:
            yield item


def _can_read(reasoning: Json, provider: ProviderSettings) -> bool:
    """Whether the item holds its own reasoning. A bare id names what the provider has stored."""
    if encrypted := reasoning.get("encrypted_content"):
        return not str(encrypted).startswith(STATE_PREFIX)
    return bool(reasoning.get("content")) and provider.vendor not in OPENAIS_HOSTS
