"""OpenAI's batch files, from their lines to the provider and back."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.operator import sluiceway

LOOSE = {
    "name": "mood",
    "description": "How it feels.",
    "strict": False,
    "schema": {"type": "object", "properties": {"mood": {"type": "string"}}},
}


@pytest.mark.in_process
def test_each_line_is_sent_as_written_and_answered_in_its_own_form(stack):
    stack.start()
    bodies = {
        "/v1/chat/completions": {
            "messages": [{"role": "user", "content": "One"}],
            "response_format": {"type": "json_schema", "json_schema": LOOSE},
        },
        "/v1/responses": {
            "input": "Two",
            "text": {"format": {"type": "json_schema", **LOOSE}},
            "metadata": {"page": "home"},
        },
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    (path := stack.folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    output = sluiceway("run", path, "--format", "openai").stdout
    first, second = (json.loads(line)["response"]["body"] for line in output.splitlines())

    assert [each.body["response_format"]["json_schema"] for each in stack.sim.requests] == [
        LOOSE
    ] * 2
    assert "mood" in json.loads(ChatCompletion.model_validate(first).choices[0].message.content)
    response = Response.model_validate(second)
    assert "mood" in json.loads(response.output_text) and response.metadata == {"page": "home"}
