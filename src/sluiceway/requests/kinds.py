"""What differs between the kinds of job. Everything else in the pipeline is the same for all."""

from typing import Protocol

from sluiceway.calls.call import Call, Response
from sluiceway.calls.recovery import RetryState
from sluiceway.calls.tokens import estimate_input
from sluiceway.config.sections import ProviderSettings
from sluiceway.dialects.calls import for_provider
from sluiceway.requests.embeddings import Embeddings
from sluiceway.schemas import Json, KindName, Request


class JobKind(Protocol):
    """`messages` are the request's own, with any history and repair messages."""

    def canonical(self, request: Request) -> Json:
        """Return the fields that affect the answer. Their hash is stored: never change them."""

    def estimate(self, request: Request, messages: list[Json], state: RetryState) -> int:
        """Estimate the input tokens of the job's next call."""

    def call(
        self, request: Request, messages: list[Json], state: RetryState, provider: ProviderSettings
    ) -> Call:
        """Build the job's next call."""

    def advance(self, request: Request, state: RetryState, response: Response) -> RetryState | None:
        """Record a step of a job that is done in parts. None if this response is no such step."""

    def needs_more(self, request: Request, state: RetryState) -> bool:
        """Whether a job that is done in parts has any left."""

    def answer(self, state: RetryState, response: Response, provider: ProviderSettings) -> Json:
        """Return the fields of the reply that hold the answer, given the last response."""


class Chat:
    def canonical(self, request: Request) -> Json:
        return {
            "messages": request.messages,
            "schema": request.json_schema,
            "route": request.route,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "params": request.params,
            "prompt_version": request.prompt_version,
        }

    def estimate(self, request: Request, messages: list[Json], state: RetryState) -> int:
        return estimate_input(messages, request.params, request.json_schema)

    def call(
        self, request: Request, messages: list[Json], state: RetryState, provider: ProviderSettings
    ) -> Call:
        params = provider.params | request.params
        if request.temperature is not None:
            params["temperature"] = request.temperature
        cap, schema = provider.cap_for(request.max_tokens), request.json_schema
        call = Call(messages, cap, params, schema, request.stream, request.schema_options)
        return for_provider(call, request, provider)

    def advance(self, request: Request, state: RetryState, response: Response) -> None:
        return None

    def needs_more(self, request: Request, state: RetryState) -> bool:
        return False

    def answer(self, state: RetryState, response: Response, provider: ProviderSettings) -> Json:
        return {
            "text": response.text,
            "tool_calls": response.tool_calls,
            "message": response.members,
            "logprobs": response.logprobs,
            "annotations": response.annotations,
            "finish_reason": response.finish_reason,
            "model": response.model or provider.model,
            "original": response.original,
        }


_KINDS: dict[KindName, JobKind] = {"chat": Chat(), "embeddings": Embeddings()}


def kind_of(request: Request) -> JobKind:
    return _KINDS[request.kind]
