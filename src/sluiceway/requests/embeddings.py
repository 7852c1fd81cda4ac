"""The embeddings kind of job, and how it finds a text that the provider refuses.

A provider refuses a whole call over one text, and seldom says which. So after a refusal the job
goes through its texts in parts, from the first: the next part is half as long after a refusal, and
twice as long after a success. A text that is refused by itself is recorded and skipped. Refused
calls are free, and each text is paid for once.

A text whose vector is not finite numbers counts as refused too. It is an empty row in the response.
"""

from dataclasses import replace

from sluiceway.calls.call import Call, Fault, Response
from sluiceway.calls.recovery import RetryState
from sluiceway.calls.tokens import estimate_texts
from sluiceway.config.sections import ProviderSettings
from sluiceway.errors import Kind
from sluiceway.schemas import FrozenModel, Json, Request, Text, Vectors

MAY_BLAME_A_TEXT: frozenset[Kind] = frozenset({"too_large", "bad_request", "refusal"})
# If this many texts in a row are each a bad request before any succeeds, the request is at fault.
MAX_SUSPECTS = 8
# It is final, since a model that overflows on a text does so every time.
NOT_FINITE = Fault("invalid_response", "The vector is not finite numbers", is_final=True)


class _Parts(FrozenModel):
    """What a job has done so far. It is kept in the retry state, so it survives any wait."""

    size: int  # How many texts the next call takes.
    vectors: Vectors = Vectors(dimensions=0)
    input_tokens: int = 0
    cause: Kind | None = None  # Why the latest text was refused.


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
        so_far = parts.vectors
        if not fault or fault == NOT_FINITE:
            vectors = _pack(response.vectors or [b""] * sent, so_far)
            tokens = parts.input_tokens + response.tokens.input
            changes: Json = {"size": 2 * sent, "input_tokens": tokens}
        elif not _may_blame_a_text(fault, so_far):
            return None
        elif sent > 1:
            vectors, changes = so_far, {"size": sent // 2}
        else:
            refused = so_far.refused | {so_far.count: fault.message}
            vectors = so_far.model_copy(update={"refused": refused})
            changes = {"size": 1, "cause": fault.kind}
        if len(vectors.refused) == len(request.texts):  # Every text, so the job fails.
            return None
        parts = parts.model_copy(update=changes | {"vectors": vectors})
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
    return request.texts[parts.vectors.count : parts.vectors.count + parts.size]


def _may_blame_a_text(fault: Fault, so_far: Vectors) -> bool:
    if fault.kind != "bad_request" or so_far.float32:
        return fault.kind in MAY_BLAME_A_TEXT
    return "dimensions" not in fault.message and len(so_far.refused) < MAX_SUSPECTS


def _pack(rows: list[bytes], earlier: Vectors) -> Vectors:
    float32 = b"".join([earlier.float32, *rows])
    empty = {at: NOT_FINITE.message for at, row in enumerate(rows, earlier.count) if not row}
    dimensions = max(map(len, rows)) // 4 or earlier.dimensions
    return Vectors(dimensions=dimensions, float32=float32, refused=earlier.refused | empty)
