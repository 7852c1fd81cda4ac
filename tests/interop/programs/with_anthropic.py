"""Two turns with a tool loop, a stream and a typed answer in Anthropic's SDK."""

import json
import sys

import anthropic
from pydantic import BaseModel

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": CITY}]
api, usual = anthropic.Anthropic().messages, {"model": sys.argv[2], "max_tokens": 1000}
messages, cities, pieces = [], [], []


class Label(BaseModel):
    topic: str
    urgent: bool


def whole():
    return api.create(messages=messages, tools=TOOLS, **usual)


def streamed():
    with api.stream(messages=messages, tools=TOOLS, **usual) as stream:
        pieces.extend(stream.text_stream)
        return stream.get_final_message()


def turn(question, complete):
    messages.append({"role": "user", "content": question})
    while True:
        messages.append({"role": "assistant", "content": (blocks := complete().content)})
        if not (calls := [block for block in blocks if block.type == "tool_use"]):
            return "".join(block.text for block in blocks if block.type == "text")
        cities.extend(call.input["city"] for call in calls)
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain"} for c in calls]
        messages.append({"role": "user", "content": results})


answer = turn("Weather?", whole)
turn("Tomorrow?", streamed)
typed = api.parse(messages=[{"role": "user", "content": "Label"}], output_format=Label, **usual)
label = dict(typed.parsed_output)
print(json.dumps({"cities": cities, "answer": answer, "pieces": pieces, "label": label}))
