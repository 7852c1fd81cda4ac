"""The tokens that providers have counted for long prompts, so that a next turn's hold is tight.

Without a count, a hold allows a token for each byte, which is about four times too many. Each
reply says how many tokens its prompt had, and Redis keeps that under the prompt's name. A later
call that begins with the same prompt is held at that count, and by bytes only for what it adds.

The name is that of the body as it was sent, so it differs if anything differs that the provider
might write into the prompt. A count that Redis has lost only makes a hold larger.
"""

from hashlib import sha256
from typing import NamedTuple

from pydantic_core import to_json
from redis import RedisError

from sluiceway.calls.call import Call, Response
from sluiceway.calls.tokens import has_media, most_tokens
from sluiceway.queue.job import ClaimedJob
from sluiceway.redis.client import RedisClient
from sluiceway.requests import prefixes
from sluiceway.schemas import Json
from sluiceway.worker.routes import Model

KEEP_S = 6 * 3600
LOOK_BACK = 64  # A turn that adds more messages than this is held by its bytes.
DEFERRED = b'"defer_loading":true'  # Such a tool costs no tokens until a later message loads it.
# These members change from turn to turn, and are no part of the prompt.
NOT_IN_PROMPT = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "stream", "stream_options"),
    *("metadata", "client_metadata", "prompt_cache_key", "prompt_cache_options"),
)


class Prompt(NamedTuple):
    key: str  # For its count, once the provider has replied.
    tokens: int | None  # The most that it can have, if a prefix of it has been counted.


class Counts:
    def __init__(self, redis: RedisClient) -> None:
        self._redis = redis

    async def look_up(self, job: ClaimedJob, model: Model, body: Json) -> Prompt | None:
        """Name a call's prompt, and bound it by its longest counted prefix.

        Return None for a body whose count would say nothing about the next turn's.
        """
        member = "messages" if "messages" in body else "input"
        if not isinstance(messages := body.get(member), list) or _may_be_trimmed(body):
            return None
        others = {name: body[name] for name in body if name not in (member, *NOT_IN_PROMPT)}
        head = [model.name, model.settings.url, job.request.headers, _in_parts(others, "system")]
        text_type = "text" if member == "messages" else "input_text"
        turns = (_in_parts(each, "content", text_type) for each in messages)
        items, marks = prefixes.without_marks(map(to_json, [head, *turns]))
        keys = _keys(job.request.account, items)
        try:
            counts = await self._redis.call(("MGET", *keys))
        except RedisError:
            counts = []
        for added, count in enumerate(reversed(counts)):
            if count:
                known = len(messages) - added
                parts = zip(messages[:known], items[1:], strict=False)
                uncounted = [each for each, text in parts if _may_grow(each, text)]
                most = _most_added(model, uncounted + messages[known:], body)
                return Prompt(keys[-1], int(count) + most + sum(len(mark) for _, mark in marks))
        return Prompt(keys[-1], None)

    def record(self, job: ClaimedJob, prompt: Prompt, response: Response) -> None:
        """Keep a reply's count, unless it is so low that the provider may have left a part out."""
        if response.billing == "billed" and 2 * response.tokens.input >= job.input_estimate:
            self._redis.send(("SET", prompt.key, response.tokens.input, "EX", KEEP_S))


def _keys(account: str, items: list[bytes]) -> list[str]:
    """Name the prefixes that end with each of the last few items, shortest first."""
    hashed, keys = sha256(to_json(account)), []
    for index, item in enumerate(items, start=LOOK_BACK - len(items)):
        hashed.update(item)
        if index >= 0:
            keys.append(f"sluiceway:counted:{hashed.hexdigest()[:32]}")
    return keys


def _in_parts(holder: Json, name: str, text_type: str = "text") -> Json:
    """Write a string as one part of text, which is what it becomes on a turn that marks it."""
    text = holder.get(name)
    return holder | {name: [{"type": text_type, "text": text}]} if isinstance(text, str) else holder


def _most_added(model: Model, messages: list[Json], body: Json) -> int:
    """The most tokens in these messages, and in the tools that they may cause to be loaded."""
    tools = given if isinstance(given := body.get("tools"), list) else []
    deferred = [tool for tool in tools if DEFERRED in to_json(tool)]
    call = Call(messages, 0, {"tools": deferred} if deferred else {})
    prices = model.prices
    return most_tokens(call, {}, prices.low_detail_tokens, prices.context_window).input


def _may_grow(message: Json, text: bytes) -> bool:
    """Whether it has tools that are loaded on demand, or media whose address may serve more."""
    return DEFERRED in text or (b'"http' in text and has_media(message))


def _may_be_trimmed(body: Json) -> bool:
    """Whether the provider may drop a part of this prompt that it would read on a later turn."""
    given = body.get("context_management")
    edits = given.get("edits", []) if isinstance(given, dict) else given or []
    # Thinking is cleared from the oldest turn on, so what has been cleared stays cleared.
    return (
        not isinstance(edits, list)
        or not all(b'"type":"clear_thinking' in to_json(edit) for edit in edits)
        or body.get("truncation") == "auto"
        or bool(body.get("transforms"))
    )
