"""The controls and the books over HTTP, as JSON posted to `/control/NAME`."""

import json
from dataclasses import asdict
from typing import Any

from aiohttp import web
from pydantic import TypeAdapter

from .options import Options
from .provider import Provider
from .steps import Answer, Raw, Step

PREFIX = "/control/"


def to_json(value: Any) -> str:
    return json.dumps(value, default=asdict)


async def handle(provider: Provider, request: web.BaseRequest) -> web.Response:
    try:
        arguments = json.loads(await request.content.read() or "{}")
        result = _run(provider, request.path.removeprefix(PREFIX), arguments)
    except (ValueError, TypeError, LookupError) as error:
        return web.Response(status=400, text=str(error))
    return web.json_response(result, dumps=to_json)


def _run(provider: Provider, command: str, arguments: dict[str, Any]) -> object:
    match command:
        case "totals":
            return provider.books.totals
        case "requests":
            return provider.books.records
        case "configure":
            parsed = TypeAdapter(Options).validate_python(
                {
                    name: _step(value) if name in ("default", "outage") and value else value
                    for name, value in arguments.items()
                }
            )
            provider.configure({name: getattr(parsed, name) for name in arguments})
        case "script":
            provider.script.extend([_step(each) for each in arguments["steps"]])
        case "on":
            steps = [_step(each) for each in arguments["steps"]]
            provider.script.add_rule(arguments["piece"], steps)
        case "reset":
            provider.reset()
        case _:
            raise LookupError(f"No control is named {command!r}.")
    return None


def _step(value: Any) -> Step:
    step: Step = value
    if isinstance(value, dict):
        step = TypeAdapter(Raw if "status" in value else Answer).validate_python(value)
    return step
