"""Canned answers, chosen by keyword. It never makes up text."""

from sluiceway.calls.call import Call, Fault, Response
from sluiceway.config.sections import ProviderSettings
from sluiceway.providers.base import OnEvent
from sluiceway.providers.lenient import text_of
from sluiceway.schemas import Event, Json


class Offline:
    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings

    def prepare(self, call: Call) -> Json:
        asked = [message for message in call.messages if message.get("role") == "user"]
        return {"prompt": text_of(asked[-1].get("content")) if asked else "", "stream": call.stream}

    def ignored(self, call: Call) -> list[str]:
        return []

    async def send(self, body: Json, on_event: OnEvent) -> Response:
        text = self._answer(body["prompt"].casefold())
        if text is None:
            fault = Fault("bad_request", "No offline rule matches, and there is no `default`")
            return Response("unsent", fault)
        if body["stream"]:
            on_event(Event("text", text))
        return Response("unsent", text=text, finish_reason="stop", model="offline")

    async def close(self) -> None:
        pass

    def _answer(self, prompt: str) -> str | None:
        for rule in self._settings.rules:
            if any(keyword.casefold() in prompt for keyword in rule.keywords):
                return rule.text
        return self._settings.default
