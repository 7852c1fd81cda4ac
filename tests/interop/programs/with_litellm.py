"""Two turns with a tool loop, a stream and a typed answer in LiteLLM's SDK."""

import json
import sys

import litellm
from pydantic import BaseModel

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
model, messages, cities, pieces = "/".join(sys.argv[1:]), [], [], []


class Label(BaseModel):
    topic: str
    urgent: bool


def whole():
    return litellm.completion(model, messages, tools=TOOLS)


def streamed():
    chunks = list(litellm.completion(model, messages, tools=TOOLS, stream=True))
    pieces.extend(filter(None, (chunk.choices[0].delta.content for chunk in chunks)))
    return litellm.stream_chunk_builder(chunks)


def turn(question, complete):
    messages.append({"role": "user", "content": question})
    while True:
        messages.append(message := complete().choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            cities.append(json.loads(call.function.arguments)["city"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Rain"})


answer = turn("Weather?", whole)
turn("Tomorrow?", streamed)
typed = litellm.completion(model, [{"role": "user", "content": "Label"}], response_format=Label)
label = Label.model_validate_json(typed.choices[0].message.content)
print(json.dumps({"cities": cities, "answer": answer, "pieces": pieces, "label": dict(label)}))
