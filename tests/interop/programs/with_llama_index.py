"""Two turns with a tool loop, a stream and a typed answer in LlamaIndex."""

import asyncio
import json
import os
import sys

from llama_index.core import PromptTemplate
from llama_index.core.agent.workflow import AgentStream, FunctionAgent
from llama_index.core.workflow import Context
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel

cities = []


class Label(BaseModel):
    topic: str
    urgent: bool


def weather(city: str) -> str:
    """Today's weather in a city."""
    cities.append(city)
    return "Rain"


async def main():
    llm = OpenAILike(
        model=sys.argv[2],
        api_base=os.environ["OPENAI_BASE_URL"],
        is_chat_model=True,
        is_function_calling_model=True,
    )
    agent = FunctionAgent(llm=llm, tools=[weather])
    context = Context(agent)
    answer = str(await agent.run("Weather?", ctx=context))
    events = (second := agent.run("Tomorrow?", ctx=context)).stream_events()
    pieces = [each.delta async for each in events if isinstance(each, AgentStream) and each.delta]
    await second
    label = await llm.astructured_predict(Label, PromptTemplate("Label this"))
    return {"cities": cities, "answer": answer, "pieces": pieces, "label": dict(label)}


print(json.dumps(asyncio.run(main())))
