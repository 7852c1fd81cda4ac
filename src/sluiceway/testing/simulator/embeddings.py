"""The embeddings API."""

import base64
import math
import random
import re
import zlib
from array import array
from collections import Counter
from dataclasses import replace
from functools import cache

from .model import Call, Completion, count_tokens
from .options import Options
from .steps import Answer, Usage, invalid
from .vendors import VENDORS, Json

_MAX_TOKENS_EACH, _MAX_TOKENS = 8192, 300_000
_NOISE = 0.2  # The length of the part of a vector that does not come from its words.


def read(body: Json, options: Options) -> Call:
    given = body["input"]
    if not given:
        raise invalid("'$.input' is invalid: it cannot be empty.", param="input")
    inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    # An array of tokens stands for a text of as many tokens.
    texts = [
        each if isinstance(each, str) else "".join(f"{token % 1000:03} " for token in each)
        for each in inputs
    ]
    if len(texts) > options.max_texts or not all(texts):
        message = f"'$.input' is invalid: give up to {options.max_texts} texts, none empty."
        raise invalid(message, param="input")
    sizes = [count_tokens(text) for text in texts]
    if max(sizes) > _MAX_TOKENS_EACH:
        raise invalid(
            f"This model's maximum context length is {_MAX_TOKENS_EACH} tokens, however you "
            f"requested {max(sizes)} tokens."
        )
    if sum(sizes) > _MAX_TOKENS:
        message = f"Requested {sum(sizes)} tokens, max {_MAX_TOKENS} tokens per request"
        raise invalid(message, code="max_tokens_per_request")
    dimensions = body.get("dimensions", options.dimensions)
    if not 1 <= dimensions <= options.dimensions:
        raise invalid(f"'dimensions' must be from 1 to {options.dimensions}.", param="dimensions")
    if body.get("encoding_format", "float") not in ("float", "base64"):
        raise invalid("'encoding_format' must be float or base64.", param="encoding_format")
    return Call({**body, "dimensions": dimensions, "stream": False}, texts, texts[0])


def complete(answer: Answer, call: Call, options: Options, rng: random.Random) -> Completion:
    usage = replace(answer.usage or options.usage or Usage(call.prompt_tokens, 0), output_tokens=0)
    return Completion(rng.randbytes(16).hex(), call, answer, VENDORS[options.vendor], usage)


def body(completion: Completion) -> Json:
    request = completion.call.body
    as_base64 = request.get("encoding_format") == "base64"
    vectors = (_vector(text, request["dimensions"]) for text in completion.call.texts)
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector).decode() if as_base64 else vector.tolist(),
        }
        for index, vector in enumerate(vectors)
    ]
    if completion.answer.damage == "odd_chunks":
        data.reverse()  # Allowed, since each vector has its index.
    reply: Json = {"object": "list", "data": data, "model": completion.model}
    tokens = completion.usage.input_tokens
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply | {"usage": usage} if completion.reports_usage else reply


def vector_for(text: str, dimensions: int = 1536) -> list[float]:
    """The vector that the simulator gives a text. Texts that share words are near each other."""
    return _vector(text, dimensions).tolist()


def _vector(text: str, dimensions: int) -> "array[float]":
    """A unit vector of float32: a few places set by the words, and noise in all the others.

    The noise makes it as hard to compress as a real one. It is copied from a table, so the work
    grows with the words and hardly with the dimensions.
    """
    encoded = text.encode(errors="replace")
    digest = zlib.crc32(encoded)
    vector = _noise(dimensions)[digest % dimensions :][:dimensions]
    words = re.findall(rb"[\w\x80-\xff]+", encoded[:1000].lower())
    weights = Counter(zlib.crc32(word) % dimensions for word in words)
    weights[digest // dimensions % dimensions] += 1
    noise_left = _NOISE**2 - sum(vector[place] ** 2 for place in weights)
    scale = math.sqrt(1 - noise_left) / math.hypot(*weights.values())
    for place, weight in weights.items():
        vector[place] = weight * scale
    return vector


@cache
def _noise(dimensions: int) -> "array[float]":
    """One random vector, twice over, so that a slice from anywhere has the same length."""
    rng = random.Random(dimensions)
    values = [rng.gauss(0, 1) for _ in range(dimensions)]
    scale = _NOISE / math.hypot(*values)
    return array("f", [value * scale for value in values] * 2)
