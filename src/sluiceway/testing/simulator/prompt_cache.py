"""The vendors' prompt caches, as their guides and SDKs describe them.

An entry is written only at a mark, can be read only once the reply that wrote it has begun, and is
renewed by each read. Each API key has a cache of its own.
"""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from .model import Call, count_media, text_of
from .options import Options
from .steps import Usage
from .vendors import Json

MIN_TOKENS = 1024
_ANTHROPIC_LOOK_BACK = 20  # Blocks before a mark.
_LIFETIMES = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 12 * 3600}


class _Prefix(NamedTuple):
    name: bytes
    tokens: int
    ttl: str | None  # Set if the prefix ends at a mark.


@dataclass
class _Entry:
    seconds: float
    expires_at: float


class Lookup(NamedTuple):
    usage: Usage
    write: Callable[[], None]  # To call when the reply begins.


class PromptCache:
    def __init__(self) -> None:
        self._entries: dict[bytes, _Entry] = {}

    def look_up(
        self, call: Call, usage: Usage, key: str, is_messages: bool, options: Options
    ) -> Lookup:
        """Say how much of the input is read from the cache, and how much is written to it."""
        prefixes, now = _prefixes(call.body, key, is_messages, options), time.monotonic()
        marks = [i for i, each in enumerate(prefixes) if each.ttl and each.tokens >= MIN_TOKENS]
        reach = _ANTHROPIC_LOOK_BACK if is_messages else len(prefixes)
        in_reach = [
            each for i, each in enumerate(prefixes) if any(0 <= m - i < reach for m in marks)
        ]
        hits = [each for each in in_reach if self._is_alive(each, now)]
        written = [prefixes[index] for index in marks]

        def up_to(found: list[_Prefix]) -> int:
            return min(found[-1].tokens, usage.input_tokens) if found else 0

        def written_for(*ttls: str) -> int:
            return max(0, up_to([each for each in written if each.ttl in ttls]) - up_to(hits))

        def write() -> None:
            for prefix in written:
                seconds = _LIFETIMES[prefix.ttl or ""] * options.prompt_cache_lifetime
                self._entries[prefix.name] = _Entry(seconds, now + seconds)
            for entry in (self._entries[prefix.name] for prefix in hits):
                entry.expires_at = now + entry.seconds

        usage = replace(
            usage,
            cached_tokens=up_to(hits),
            cache_write_tokens=written_for(*_LIFETIMES),
            cache_write_1h_tokens=written_for("1h"),
            cache_write_12h_tokens=written_for("12h"),
        )
        return Lookup(usage, write)

    def _is_alive(self, prefix: _Prefix, now: float) -> bool:
        return prefix.name in self._entries and self._entries[prefix.name].expires_at > now


def _prefixes(body: Json, key: str, is_messages: bool, options: Options) -> list[_Prefix]:
    """Return the prefix that ends at each block, or none if the request cannot use a cache."""
    if is_messages:
        member, ttl, at_end = "cache_control", "5m", body.get("cache_control")
    elif options.vendor == "openai" and body["model"].startswith(("gpt-5.6", "gpt-6")):
        asked = body.get("prompt_cache_options") or {}
        member, ttl = "prompt_cache_breakpoint", asked.get("ttl", "30m")
        at_end = None if asked.get("mode") == "explicit" else {"ttl": ttl}
    else:
        return []
    blocks = _blocks(body)
    if not at_end and not any(member in block for _, block in blocks):
        return []
    hashed = hashlib.sha256(json.dumps([key, body["model"], body.get("thinking")]).encode())
    prefixes, size, media = [], 0, 0
    for index, (role, block) in enumerate(blocks, 1):
        mark = block.get(member) or (at_end if index == len(blocks) else None)
        hashed.update(json.dumps([role, block | {member: None}], sort_keys=True).encode())
        text = block.get("text") or text_of(block.get("content") or block.get("output"))
        size += len(text.encode(errors="replace"))
        media += count_media([block]).input_tokens
        tokens = (size + 3) // 4 + media
        prefixes.append(_Prefix(hashed.digest(), tokens, mark.get("ttl", ttl) if mark else None))
    return prefixes


def _blocks(body: Json) -> list[tuple[str | None, Json]]:
    """Return the request's blocks with their roles, in the order in which a prefix covers them."""
    given = body.get("messages") or body["input"]
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
    system = {"role": "system", "content": body.get("system") or body.get("instructions")}
    blocks: list[tuple[str | None, Json]] = [(None, tool) for tool in body.get("tools") or ()]
    for turn in [system, *turns]:
        content = turn.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        # A string and a list of one text part are the same prompt.
        parts = [part | {"type": "text"} if "text" in part else part for part in parts]
        blocks += [(turn.get("role"), part) for part in parts]
        if turn.keys() - {"role", "content", "type"}:
            blocks.append((turn.get("role"), turn | {"content": None}))
    return blocks
