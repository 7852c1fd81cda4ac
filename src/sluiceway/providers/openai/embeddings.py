"""OpenAI's embeddings API."""

import binascii
import math
from array import array
from typing import Any

from sluiceway.calls.call import Call, Fault
from sluiceway.providers.lenient import as_object, as_objects
from sluiceway.providers.openai.chat import ChatStream
from sluiceway.providers.usage import read_usage
from sluiceway.providers.wire import ParsedReply, StreamParser, error_in
from sluiceway.requests.embeddings import NOT_FINITE
from sluiceway.schemas import Json

MAX_VECTOR_BYTES = 100_000  # In a reply: 4,096 numbers, from a server that ignores base64.
MALFORMED = Fault(
    "invalid_response", "The reply does not hold one vector of one size for each text"
)


class Embeddings:
    path = "embeddings"

    def __init__(self, model: str) -> None:
        self._model = model

    def request(self, call: Call) -> Json:
        # A provider's `params` can ask for "float", for a server that refuses base64.
        return {
            "encoding_format": "base64",
            **call.params,
            "model": self._model,
            "input": call.texts,
        }

    def left_out(self, params: Json) -> set[str]:
        return set()

    def takes_schema(self, schema: Json) -> bool:
        return False

    def schema_of(self, request: Json) -> None:
        return None

    def stream_parser(self) -> StreamParser:
        return ChatStream()  # We never ask for a stream. One that comes has no vectors.

    def read(self, reply: Json, request: Json) -> ParsedReply:
        """Take the vectors out of `reply`, so that the ledger gets it without them."""
        usage = as_object(reply.get("usage"))
        usage = {"prompt_tokens": usage.get("total_tokens"), **usage, "completion_tokens": 0}
        parsed = ParsedReply(tokens=read_usage(usage), error=error_in(reply))
        items = as_objects(reply.pop("data", None))
        # Gemini leaves out an index of 0.
        by_index = {
            str(item.get("index", n)): item.get("embedding") for n, item in enumerate(items)
        }
        vectors = [_packed(by_index.get(str(n))) for n in range(len(request["input"]))]
        size, wanted = len(vectors[0]) // 4, request.get("dimensions")
        if len(items) != len(vectors) or not size or {len(each) for each in vectors} != {size * 4}:
            parsed.fault = MALFORMED
        elif wanted and size != wanted:
            problem = f"The provider ignores `dimensions`: it gave {size:,} in place of {wanted}"
            parsed.fault = Fault("bad_request", problem)
        elif any(usable := [each if _is_finite(each) else b"" for each in vectors]):
            parsed.vectors = usable
        else:
            parsed.fault = NOT_FINITE
        return parsed


def _packed(vector: Any) -> bytes:
    """Turn base64 or a list of numbers into float32, and anything else into nothing."""
    try:
        if isinstance(vector, str):
            return binascii.a2b_base64(vector, strict_mode=True)
        if None in vector:  # JSON has no NaN, so many servers write null.
            vector = [math.nan] * len(vector)
        return array("f", vector).tobytes()
    except (ValueError, TypeError, OverflowError):
        return b""


def _is_finite(float32: bytes) -> bool:
    # NaN and the infinities end in one of two bytes. Looking for those is the quick test.
    last_bytes = float32[3::4]
    is_suspect = 0x7F in last_bytes or 0xFF in last_bytes
    return not is_suspect or all(map(math.isfinite, array("f", float32)))
