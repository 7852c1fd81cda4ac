"""Two turns in instructor, where every answer is typed. The second is streamed."""

import json
import sys

import instructor
from pydantic import BaseModel


class Label(BaseModel):
    topic: str
    urgent: bool


client = instructor.from_provider("/".join(sys.argv[1:]))
messages = [{"role": "user", "content": "Label this"}]
first = client.create(response_model=Label, messages=list(messages))
messages.append({"role": "assistant", "content": first.model_dump_json()})
messages.append({"role": "user", "content": "And this"})
*_, second = client.create_partial(response_model=Label, messages=messages)
print(json.dumps([dict(first), dict(second)]))
