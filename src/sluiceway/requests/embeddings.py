"""The embeddings kind of job, and how it finds the texts that its provider does not take.

A provider fails a whole call over one text, or over the number of texts, and seldom says which. So
after such a failure the job goes through its texts in parts, from the first. Failed calls are free,
and each text is paid for once.

After a success the next part is up to twice as long, but shorter than a part that was refused.
After a refusal it is half as long, or as long as the refusal says that a call may be. A text that
is refused by itself is recorded and skipped.

A server error may be a text's fault or the server's, so the job first retries as any job does.
After a second error the next part is a single text, since halving would fail many times in a row
and open the breaker. A text that fails by itself is skipped as a suspect. It is sent once more
after all the others have shown that the server works, and only then counts as refused.

A text whose vector is not finite numbers counts as refused too. It is an empty row in the response.
"""

import re
from dataclasses import replace

from sluiceway.calls.call import Call, Fault, Response
from sluiceway.calls.recovery import RetryState
from sluiceway.calls.tokens import estimate_texts
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import Kind
from sluiceway.schemas import FrozenModel, Json, Request, Text, Vectors

MAY_BLAME_A_TEXT: frozenset[Kind] = frozenset({"too_large", "bad_request", "refusal"})
# If this many texts in a row each fail by themselves, the request or the server is at fault.
MAX_SUSPECTS = 8
ABOUT_COUNT = re.compile(r"\b(batch|texts|inputs|items|instances|array)", re.IGNORECASE)
NUMBER = re.compile(r"(?<![\w.\[-])\d{1,4}(?![\w-]|[.,]\d| ?(?:token|char))")
# It is final, since a model that overflows on a text does so every time.
NOT_FINITE = Fault("invalid_response", "The vector is not finite numbers", is_final=True)


class _Parts(FrozenModel):
    """What a job has done so far. It is kept in the retry state, so it survives any wait."""

    size: int  # How many texts the next call takes.
    vectors: Vectors = Vectors(dimensions=0)
    input_tokens: int = 0
    cause: Kind | None = None  # Why the latest text was refused.
    too_many: int | None = None  # The size of a refused part, until a text is found to blame.
    suspects: tuple[int, ...] = ()  # The positions of the skipped texts to send once more.


class Embeddings:
    def canonical(self, request: Request) -> Json:
        return request.model_dump(include={"texts", "dimensions", "route", "params"})

    def estimate(self, request: Request, messages: list[Json], state: RetryState) -> int:
        return estimate_texts(_next_texts(request, state))

    def call(
        self, request: Request, messages: list[Json], state: RetryState, provider: ProviderSettings
    ) -> Call:
        own = {"dimensions": request.dimensions} if request.dimensions else {}
        return Call(
            [], 0, provider.params | request.params | own, texts=_next_texts(request, state)
        )

    def advance(self, request: Request, state: RetryState, response: Response) -> RetryState | None:
        fault = response.fault
        if not fault and not state.parts:  # The usual case: one call did it all.
            return None
        parts, sent = _parts(request, state), len(_next_texts(request, state))
        if fault and fault != NOT_FINITE and not _may_blame_a_text(fault, state, parts):
            return None
        if parts.vectors.count == len(request.texts):
            changes = _after_suspect(parts, response)
        elif not fault or fault == NOT_FINITE:
            changes = _after_success(parts, sent, response)
        else:
            changes = _after_failure(parts, sent, fault)
        tokens = parts.input_tokens + response.tokens.input
        parts = parts.model_copy(update=changes | {"input_tokens": tokens})
        if len(parts.vectors.refused) == len(request.texts):  # Every text, so the job fails.
            return None
        return replace(state, parts=parts.model_dump(mode="json"))

    def needs_more(self, request: Request, state: RetryState) -> bool:
        return bool(state.parts and _next_texts(request, state))

    def answer(self, state: RetryState, response: Response, provider: ProviderSettings) -> Json:
        # The configured name, since equal providers of a pool may each report another.
        fields: Json = {"text": "", "model": provider.model}
        if state.parts:
            parts = _Parts.model_validate(state.parts)
            vectors, cause = parts.vectors, parts.cause
            fields["input_tokens"] = parts.input_tokens
        else:
            vectors, cause = _pack(response.vectors, Vectors(dimensions=0)), None
        if vectors.refused:
            fields |= {"degraded": True, "cause": cause or NOT_FINITE.kind}
        return fields | {"embedding": vectors}


def _parts(request: Request, state: RetryState) -> _Parts:
    return _Parts.model_validate(state.parts or {"size": len(request.texts)})


def _next_texts(request: Request, state: RetryState) -> list[Text]:
    if not state.parts:
        return request.texts
    parts = _parts(request, state)
    ahead = request.texts[parts.vectors.count : parts.vectors.count + parts.size]
    return ahead or [request.texts[at] for at in parts.suspects[:1]]


def _may_blame_a_text(fault: Fault, state: RetryState, parts: _Parts) -> bool:
    so_far = parts.vectors
    if fault.kind == "server":
        latest = range(so_far.count - MAX_SUSPECTS, so_far.count)
        is_outage = fault.retry_after or all(at in parts.suspects for at in latest)
        return bool(state.failures) and not is_outage
    if fault.kind != "bad_request" or so_far.float32:
        return fault.kind in MAY_BLAME_A_TEXT
    return "dimensions" not in fault.message and len(so_far.refused) < MAX_SUSPECTS


def _after_success(parts: _Parts, sent: int, response: Response) -> Json:
    size = min(2 * sent, (sent + parts.too_many) // 2) if parts.too_many else 2 * sent
    return {"size": size, "vectors": _pack(response.vectors or [b""] * sent, parts.vectors)}


def _after_failure(parts: _Parts, sent: int, fault: Fault) -> Json:
    if sent == 1:
        at = parts.vectors.count
        refused = parts.vectors.refused | {at: fault.message}
        skipped = {"size": 1, "vectors": parts.vectors.model_copy(update={"refused": refused})}
        if fault.kind == "server":
            return skipped | {"suspects": (*parts.suspects, at)}
        return skipped | {"cause": fault.kind, "too_many": None}
    if fault.kind == "server":
        return {"size": 1}
    if limit := _stated_limit(fault.message, sent):
        return {"size": limit, "too_many": limit + 1}
    return {"size": sent // 2, "too_many": sent}


def _after_suspect(parts: _Parts, response: Response) -> Json:
    """Put the vector of the first suspect in its place, or leave that text refused."""
    at, suspects = parts.suspects[0], parts.suspects[1:]
    if response.fault:
        return {"suspects": suspects, "cause": response.fault.kind}
    rows = parts.vectors.rows()
    rows[at] = response.vectors[0]
    refused = {other: why for other, why in parts.vectors.refused.items() if other != at}
    changes = {"float32": b"".join(filter(None, rows)), "refused": refused}
    return {"suspects": suspects, "vectors": parts.vectors.model_copy(update=changes)}


def _stated_limit(message: str, sent: int) -> int | None:
    """Guess from a refusal how many texts a call may have. A wrong guess only adds calls."""
    numbers = map(int, NUMBER.findall(message)) if ABOUT_COUNT.search(message) else ()
    return max((number for number in numbers if number < sent), default=None)


def _pack(rows: list[bytes], earlier: Vectors) -> Vectors:
    float32 = b"".join([earlier.float32, *rows])
    empty = {at: NOT_FINITE.message for at, row in enumerate(rows, earlier.count) if not row}
    dimensions = max(map(len, rows)) // 4 or earlier.dimensions
    return Vectors(dimensions=dimensions, float32=float32, refused=earlier.refused | empty)
