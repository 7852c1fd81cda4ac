"""Rearranging a conversation in chat form that one API takes, so that the others take it too.

Each step treats a message the same way whatever is appended later. So the earlier turns are sent
as they were sent before, which the provider's prompt cache and its signatures depend on.
"""

import re
from collections.abc import Iterator

from sluiceway.calls.call import INSTRUCTING_ROLES
from sluiceway.providers.hints import opaque
from sluiceway.providers.lenient import as_objects, as_text, text_of
from sluiceway.schemas import Json

MEDIA_PARTS = ("image_url", "file", "input_audio")
MEDIA_FOLLOWS = "(The result is attached to the next message.)"


def with_results_in_place(messages: list[Json], valid_id: re.Pattern[str] | None) -> list[Json]:
    """Put each tool result straight after the turn that called for it, with an id that is valid.

    Only the Responses API lets other messages come in between. A result with no call stays where
    it is, for the provider to judge. With no `valid_id`, every id is kept.
    """
    groups: list[list[Json]] = []  # A message, and then the results of its calls.
    open_calls: dict[str, list[tuple[list[Json], str]]] = {}  # By the id that the caller gave.
    used: set[str] = set()
    for message in messages:
        if message.get("role") == "tool" and (
            waiting := open_calls.get(as_text(message.get("tool_call_id")))
        ):
            group, call_id = waiting.pop(0)
            group.append(message | {"tool_call_id": call_id})
            continue
        groups.append(group := [message])
        calls = as_objects(message.get("tool_calls"))
        given = [as_text(call.get("id")) for call in calls]
        sent = [_unused_id(each, valid_id, used) for each in given] if valid_id else given
        open_calls |= {each: [] for each in given}
        for old, new in zip(given, sent, strict=True):
            open_calls[old].append((group, new))
        if sent != given:
            group[0] = _with_call_ids(message, sent)
    return [message for group in groups for message in group]


def _unused_id(given: str, valid_id: re.Pattern[str], used: set[str]) -> str:
    """Some models number their calls anew in each turn, and Anthropic refuses an id used twice."""
    call_id = given
    if not valid_id.fullmatch(given) or given in used:
        call_id = f"call_{opaque(f'{len(used)} {given}')}"
    used.add(call_id)
    return call_id


def _with_call_ids(turn: Json, ids: list[str]) -> Json:
    calls = as_objects(turn["tool_calls"])
    return turn | {"tool_calls": [c | {"id": id_} for c, id_ in zip(calls, ids, strict=True)]}


def with_media_after_results(messages: list[Json]) -> Iterator[Json]:
    """Move the images and files that tools returned to a user's message after the results.

    In Chat Completions a tool's result can hold only text.
    """
    moved: list[Json] = []
    for message in messages:
        parts = as_objects(message.get("content"))
        if message.get("role") != "tool":
            if moved:
                yield {"role": "user", "content": moved}
            moved = []
        elif media := [part for part in parts if part.get("type") in MEDIA_PARTS]:
            label = f"From the tool call {message.get('tool_call_id')}:"
            moved += [{"type": "text", "text": label}, *media]
            message = message | {"content": text_of(parts) or MEDIA_FOLLOWS}
        yield message
    if moved:
        yield {"role": "user", "content": moved}


def split_instructions(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """Return the opening system messages, and the rest, in which later ones are the user's.

    Moving a later one to the front would change the prefix of every turn.
    """
    is_other = (message.get("role") not in INSTRUCTING_ROLES for message in messages)
    start = next((index for index, found in enumerate(is_other) if found), len(messages))
    return messages[:start], [_as_users(message) for message in messages[start:]]


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """Join the opening system messages, and make later ones the user's.

    Agents send several, and the chat templates of many open models refuse any but the first.
    """
    instructions, rest = split_instructions(messages)
    if len(instructions) < 2:
        return [*instructions, *rest]
    texts = (text_of(part) for each in instructions for part in _parts(each))
    return [{"role": "system", "content": "\n\n".join(texts)}, *rest]


def _parts(message: Json) -> list[Json]:
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else as_objects(content)


def _as_users(message: Json) -> Json:
    if message.get("role") not in INSTRUCTING_ROLES:
        return message
    return message | {"role": "user", "content": [_tagged(part) for part in _parts(message)]}


def _tagged(part: Json) -> Json:
    text = as_text(part.get("text"))
    return part | {"text": f"<system>\n{text}\n</system>"} if text.strip() else part
