"""What another vendor needs back on the next turn, carried in the places that Messages has.

Clients return thinking blocks and tool calls' ids untouched, so those hold it. It is no secret.
"""

import base64
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from sluiceway.errors import InvalidRequest
from sluiceway.openai_format.common import PLAIN_MEMBERS
from sluiceway.schemas import Json

SIGNATURE = "sluiceway:"  # Of the thinking blocks that we write. A state follows it.
UNIQUE_ID = re.compile(r"[\w-]{20,}", re.ASCII)
WRAPPED_ID = re.compile(r"toolu_sw[0-9a-f]{12}_([\w-]*)", re.ASCII)


def is_ours(signature: Any) -> bool:
    return isinstance(signature, str) and signature.startswith(SIGNATURE)


def write_state(members: Json, by_call: Json) -> str:
    """Encode the vendor's members of a message, and those of each tool call by its id."""
    return SIGNATURE + base64.b64encode(to_json([members, by_call])).decode()


def read_state(name: str, state: str) -> tuple[Json, Json]:
    with suppress(ValueError):
        match from_json(base64.b64decode(state.removeprefix(SIGNATURE))):
            case [dict(members), dict(by_call)] if not members.keys() & PLAIN_MEMBERS:
                if all(isinstance(each, dict) for each in by_call.values()):
                    return members, by_call
    raise InvalidRequest(f"{name}.data: is damaged; send it back as it came")


def tool_use_id(call_id: str, job_id: str) -> str:
    """An id that Anthropic and its clients accept: plain, and unique in the whole conversation.

    Some models number their calls anew in each turn, as `find_order:0`.
    """
    if UNIQUE_ID.fullmatch(call_id):
        return call_id
    encoded = base64.urlsafe_b64encode(call_id.encode()).decode().rstrip("=")
    return f"toolu_sw{job_id.replace('-', '')[-12:]}_{encoded}"


def call_id(given: str) -> str:
    """Undo `tool_use_id`, so that a model sees the ids that it wrote."""
    if wrapped := WRAPPED_ID.fullmatch(given):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(wrapped[1] + "==").decode()
    return given
