"""A provider that answers from a table."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, get_args

from pydantic_core import to_json

from sluiceway.calls.call import Call, Fault, Response, Tokens
from sluiceway.calls.recovery import COMPLAINT
from sluiceway.calls.tokens import estimate_input, estimate_texts
from sluiceway.errors import Kind
from sluiceway.providers.base import OnEvent
from sluiceway.schemas import Event, Json, Text


@dataclass(frozen=True)
class Asked:
    """One request to the fake model."""

    messages: list[Json]
    max_tokens: int
    params: Json
    schema: Json | None
    stream: bool
    schema_options: Json | None = None
    texts: list[Text] = field(default_factory=list)  # Of a request for embeddings.

    @property
    def prompt(self) -> str:
        """The last user message, not counting a complaint about a bad answer."""
        contents = [each["content"] for each in reversed(self.messages) if each["role"] == "user"]
        texts = [text if isinstance(text, str) else to_json(text).decode() for text in contents]
        return next((text for text in texts if not text.startswith(COMPLAINT)), "")


def check_answers(answers: Mapping[str, Any]) -> None:
    if not isinstance(answers, Mapping) or not all(isinstance(piece, str) for piece in answers):
        raise TypeError("fake takes a dict from pieces of prompts to answers")
    for piece, answer in answers.items():
        try:
            to_json(answer)
        except ValueError:
            raise TypeError(
                f'The answer to {piece!r} must be text, data or an error kind such as "timeout"'
            ) from None


class Scripted:
    def __init__(self, answers: Mapping[str, Any], requests: list[Asked]) -> None:
        self._answers, self._requests = answers, requests

    def prepare(self, call: Call) -> Json:
        return {each.name: getattr(call, each.name) for each in fields(Asked)}

    def ignored(self, call: Call) -> list[str]:
        return []

    async def send(self, body: Json, on_event: OnEvent) -> Response:
        self._requests.append(asked := Asked(**body))
        if asked.texts:
            return self._embed(asked)
        answer = self._answer_to(asked)
        if isinstance(answer, Fault):
            return Response("rejected", answer)
        on_event(Event("text", answer))
        tokens = Tokens(estimate_input(asked.messages, {}, None), len(answer.encode()) // 4 + 1)
        return Response("billed", text=answer, finish_reason="stop", tokens=tokens)

    async def close(self) -> None:
        pass

    def _embed(self, asked: Asked) -> Response:
        """Give each text the vector or error of the first such key in it, or else a made-up one."""
        from sluiceway.testing.simulator import vector_for  # It loads a web server.

        rules = {k: v for k, v in self._answers.items() if _is_vector(v) or v in get_args(Kind)}
        given_size = next((len(each) for each in rules.values() if _is_vector(each)), 1536)
        size, vectors = asked.params.get("dimensions", given_size), []
        for text in map(str, asked.texts):
            answer = next((each for piece, each in rules.items() if piece in text), None)
            if answer and not _is_vector(answer):
                return Response("rejected", _told_to_fail(answer))
            vectors.append(array("f", [*(answer or vector_for(text, size)), *[0] * size][:size]))
        tokens = Tokens(estimate_texts(asked.texts))
        return Response("billed", vectors=[each.tobytes() for each in vectors], tokens=tokens)

    def _answer_to(self, asked: Asked) -> str | Fault:
        prompt = asked.prompt
        for piece, answer in self._answers.items():
            if piece in prompt:
                if answer in get_args(Kind):
                    return _told_to_fail(answer)
                return answer if isinstance(answer, str) else to_json(answer).decode()
        return Fault(
            "bad_request", f"no key of the fake's answers is in the prompt {prompt[:200]!r}"
        )


def _told_to_fail(kind: Kind) -> Fault:
    return Fault(kind, "the fake was told to fail so", retry_after=0)


def _is_vector(answer: Any) -> bool:
    return isinstance(answer, list) and bool(answer) and set(map(type, answer)) <= {int, float}
