"""Putting back the signatures and thinking that a client has dropped from the assistant's turns.

Some vendors refuse a tool loop whose earlier turns lack them, and most agent frameworks send back
only the members that OpenAI defines. So Redis notes which job made each turn, and the rest is read
from that job's reply.

The ids of a turn's tool calls are not enough to find it: some models number their calls, and so
give every end user the same ids. A turn is named by those ids and the whole conversation before it.
"""

import asyncio
from contextlib import suppress
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import to_json
from redis import RedisError

from sluiceway.openai_format import responses
from sluiceway.openai_format.common import vendor_members
from sluiceway.queue import finished
from sluiceway.queue.services import Services
from sluiceway.redis.client import Script
from sluiceway.requests.identity import digest
from sluiceway.schemas import Json, Reply

KEEP_S = 3600  # Since the turn was last sent back.
MAX_TURNS = 200
NOTHING = b""  # The note of a turn that has nothing to put back.

_READ = Script("sluiceway.redis", "get_and_renew")


class _Turn(NamedTuple):
    message: Json
    items: list[Json]  # The whole conversation, if the request is one of Responses.
    first_call: Json | None  # The turn's own among those items.

    def complete(self, members: Json, by_call: Json) -> None:
        """Add the vendor's members in place. What the caller sent stays as it is."""
        self.message.update(members | self.message)
        for call in self.message["tool_calls"]:
            call |= by_call.get(call["id"], {}) | call
        if self.first_call is not None:
            position = next(n for n, item in enumerate(self.items) if item is self.first_call)
            state = {"encrypted_content": responses.write_state(self.message)}
            self.items.insert(position, {"type": "reasoning", "summary": [], **state})


class Conversation:
    """The names of a request's turns with tool calls, and of the turn that will answer it."""

    def __init__(self, services: Services, fields: Json, items: list[Json] | None = None) -> None:
        """`fields` are in chat form. A request of Responses also gives its own `items`."""
        self._services, self._is_responses = services, items is not None
        params = fields["params"]
        whose = (fields["account"], fields.get("entity"), fields.get("user"))
        self._so_far = blake2b(to_json([*whose, *map(params.get, ("user", "safety_identifier"))]))
        self._unsigned: dict[str, _Turn] = {}  # By their keys in Redis.
        call_items = (item for item in items or () if item.get("type") in responses.CALL_TYPES)
        for message in fields.get("messages", ()):
            own_items = list(islice(call_items, len(message.get("tool_calls", ()))))
            if "tool_calls" in message and not _is_signed(message):
                turn = _Turn(message, items or [], own_items[0] if own_items else None)
                self._unsigned[self._key_of_next(message)] = turn
            self._so_far.update(to_json(_what_was_said(message)))

    async def restore(self) -> int:
        """Complete the request's messages in place, and return how many bytes that added."""
        turns, self._unsigned = list(self._unsigned.items())[-MAX_TURNS:], {}
        if not turns:
            return 0
        try:
            notes = await self._services.redis.call(_READ([key for key, _ in turns], KEEP_S))
        except RedisError:
            return 0
        found = [
            (turn, note.decode().partition(" ")[2])
            for (_, turn), note in zip(turns, notes, strict=True)
            if note
        ]
        return await asyncio.to_thread(self._complete, found) if found else 0

    async def note(self, reply: Reply) -> None:
        """Note which job made this turn, before the answer's end goes out and the next turn comes.

        If an identical conversation got the same ids with other reasoning, nothing tells the two
        turns apart, and neither is completed.
        """
        if not reply.tool_calls or (self._is_responses and reply.original is not None):
            return  # The Responses API itself takes a turn that has lost its reasoning.
        redis, key = self._services.redis, self._key_of_next(reply.message)
        members = vendor_members(reply.message)
        reasoning = f"{digest(members)} ".encode()
        note = reasoning + reply.job_id.encode() if any(members) else NOTHING
        with suppress(RedisError):
            replacing = redis.call(("GETSET", key, note))
            redis.send(("EXPIRE", key, KEEP_S))
            earlier = await replacing
            if note and earlier is not None and not earlier.startswith(reasoning):
                await redis.call(("SET", key, NOTHING, "EX", KEEP_S))

    def _complete(self, found: list[tuple[_Turn, str]]) -> int:
        replies, added = finished.read(self._services.db, {job_id for _, job_id in found}), 0
        for turn, job_id in found:
            if isinstance(reply := replies.get(job_id), Reply):  # Unless it has been erased.
                members, by_call = vendor_members(reply.message)
                turn.complete(members, by_call)
                added += len(to_json([members, by_call]))
        return added

    def _key_of_next(self, turn: Json) -> str:
        """The key of a turn that follows the messages so far. Clients rewrite calls' arguments."""
        named = self._so_far.copy()
        calls = [(call.get("id"), call[call["type"]].get("name")) for call in turn["tool_calls"]]
        named.update(to_json(calls))
        return f"sluiceway:turn:{named.hexdigest()[:32]}"


def _is_signed(turn: Json) -> bool:
    return "extra_content" in turn or any("extra_content" in call for call in turn["tool_calls"])


def _what_was_said(message: Json) -> Any:
    """A message less what clients change from one request to the next, such as cache marks."""
    content = message["content"] or []
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    calls = [(call.get("id"), call[call["type"]]) for call in message.get("tool_calls", ())]
    return (
        message.get("role"),
        message.get("name"),
        [part.get(part["type"]) for part in parts],
        calls,
    )
