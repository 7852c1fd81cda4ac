"""OpenAI's embeddings API."""

import base64

from sluiceway.errors import InvalidRequest, JobFailed
from sluiceway.openai_format.common import without_nulls
from sluiceway.schemas import Json, Reply, unpack

ENCODINGS = ("float", "base64")
POSITIONS_NAMED = 20


def fields(body: Json) -> Json:
    """Our fields for a request's body, less `route`, which is the caller's to set."""
    params = without_nulls(body)
    params.pop("model", None)
    if params.pop("encoding_format", "float") not in ENCODINGS:
        raise InvalidRequest("encoding_format: must be float or base64")
    match params.pop("input", None):
        case str() | [int(), *_] as one:
            texts = [one]
        case [_, *_] as several:
            texts = list(several)
        case _:
            raise InvalidRequest("input: must be a text, an array of tokens, or a list of either")
    return {"texts": texts, "dimensions": params.pop("dimensions", None), "params": params}


def vectors(reply: Reply, encoding_format: str | None, lazily: bool = False) -> Json:
    """The reply's body. A text that the provider refused has no item in `data`.

    `lazily` makes `data` an iterator, since lists of floats take eight times the vectors' bytes.
    """
    rows = reply.embedding.rows() if reply.embedding else []
    as_base64 = encoding_format == "base64"
    data = (
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row).decode() if as_base64 else unpack(row),
        }
        for index, row in enumerate(rows)
        if row
    )
    usage = {"prompt_tokens": reply.input_tokens, "total_tokens": reply.input_tokens}
    return {
        "object": "list",
        "data": data if lazily else list(data),
        "model": reply.model,
        "usage": usage,
    }


def failure(reply: Reply) -> JobFailed | None:
    """The error for a reply that lacks some vectors.

    Such a reply must not pass for a success: clients pair `data` with their texts by order.
    """
    if not (refusals := reply.refusals()):
        return None
    first, positions = refusals[min(refusals)], sorted(refusals)
    named = ", ".join(f"input.{at}" for at in positions[:POSITIONS_NAMED])
    more = " and more" if positions[POSITIONS_NAMED:] else ""
    message = f"The provider refused {named}{more}: {first.message}"
    return JobFailed(message, first.kind, first.job_id, first.provider)
